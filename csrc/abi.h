// The C ABI of the CPU and CUDA libraries. The folders of amgn_kernels/ops mirror these structs.
#pragma once

#include <cstdint>

#define AMGN_EXPORT extern "C" __attribute__((visibility("default")))
#ifdef __CUDACC__
#define AMGN_INLINE __host__ __device__ inline
#else
#define AMGN_INLINE inline
#endif

enum Dtype : int32_t { kFloat32, kFloat16, kBfloat16 };

// What both ops take.
struct Problem {
  const uint8_t* edges;  // (B, N, N)
  int32_t graphs, nodes, dim;
  int32_t relations;
  int32_t packed_relations;  // Three bits each: the bit of the edge mask that holds it.
  Dtype dtype;
  float slope;

  AMGN_INLINE int bit(int relation) const { return packed_relations >> 3 * relation & 7; }
  AMGN_INLINE const uint8_t* edges_of(int64_t graph) const { return edges + graph * nodes * nodes; }
  AMGN_INLINE int64_t node_bytes() const { return int64_t(graphs) * nodes * dim * (dtype == kFloat32 ? 4 : 2); }
  AMGN_INLINE unsigned group_mask() const {
    unsigned mask = 0;
    for (int r = 0; r < relations; ++r) mask |= 1u << bit(r);
    return mask;
  }
};

// One update of a hop. The weights and their gradients are contiguous float32.
struct Group {
  Problem problem;
  const float* score_weight;  // (R, 2, D)
  const float* proj_weight;   // (D, D)
  float *grad_score_weight, *grad_proj_weight;
};

// G updates of the same graphs, in turn, for the C++ backend. All tensors are contiguous.
struct Hop {
  const Group* groups;
  int32_t updates;
  const void* nodes;  // (B, N, D)
  void* out;          // (B, N, D): the result, or going backward its gradient
  // What the backward pass needs. Both are null for inference, and only rows with an edge are written.
  uint8_t* relu_mask;  // (G, B, N, D): the units that were positive
  void* states;        // (G - 1, B, N, D): the input of each update after the first
  void* grad_nodes;

  AMGN_INLINE const Problem& problem() const { return groups->problem; }
  // The offset of a node in (G, B, N, D). Each update's plane is padded to a multiple of 16 elements.
  AMGN_INLINE int64_t offset(int64_t update, int64_t graph, int64_t node) const {
    const int64_t size = int64_t(problem().nodes) * problem().dim, plane = (problem().graphs * size + 15) / 16 * 16;
    return update * plane + graph * size + node * problem().dim;
  }
};

// What the CUDA backend keeps of one update. Its rows have width() elements, and end in zeros.
struct Stage {
  static constexpr int kHalves = 16;  // A score as a receiver and as a sender, for up to 8 relations.

  Problem problem;
  void* rows;       // (B N, width): the update's input. In training, a row with no edge is zeros.
  void* projected;  // (B N, width): those rows times the projection
  void* activated;  // (B N, width): what the update adds to each receiver. Null for inference.
  void* weights;    // (width + kHalves, width): the projection, and below it the score weights
  float* table;     // (B, kHalves + 2, N): the scores, then each softmax's shift and normalising factor

  AMGN_INLINE int width() const { return (problem.dim + 7) / 8 * 8; }
};

// One launch of a hop's forward pass, which finishes one update and prepares the next.
struct HopStep {
  Stage done, next;                        // At either end of the hop, one of them is all zeros.
  const void *score_weight, *proj_weight;  // Of `next`, contiguous and in the nodes' dtype.
  const void* nodes;                       // (B N, D): the hop's input, which the first step copies
  void* out;                               // (B N, D): the nodes as they are updated
};

// One update's backward pass, up to its matrix products.
struct HopGradient {
  Stage stage;
  const void* grad;  // (B N, grad_width): the gradient of the update's result
  int32_t grad_width;
  void* padded_grad;  // (B N, width): where to copy that, or null
  void* out;          // (B N, width + kHalves): the gradients of `projected` and of the scores
};

// Rows of D contiguous elements. Strides count elements.
struct Rows {
  void* data;
  int64_t graph, head, relation, node;

  AMGN_INLINE int64_t offset(int64_t b, int64_t h, int64_t r, int64_t n) const {
    return b * graph + h * head + r * relation + n * node;
  }
};

struct Attention {
  Problem problem;
  int32_t heads;
  int32_t value_planes;  // 1, or R when each relation has its own values.
  int32_t by_sender;
  uint32_t drop_threshold;
  float keep_scale;
  const int64_t* seed;                         // Null without dropout.
  const float *receiver_score, *sender_score;  // (B, H, R, N)
  Rows values;
  Rows out;  // The result, or going backward its gradient.
  Rows grad_values;
  float *grad_receiver_score, *grad_sender_score;
  float* statistics;  // (3, B, H, N) scratch, for CUDA only.
};

// The factor on one link's weight. It matches reference.dropout_mask bit for bit.
class Dropout {
 public:
  AMGN_INLINE Dropout(const Attention& a, int64_t plane)
      : stream_(a.seed ? mix(mix(uint32_t(plane)) + uint32_t(*a.seed)) : 0),
        threshold_(a.drop_threshold),
        scale_(a.keep_scale) {}

  AMGN_INLINE float operator()(uint32_t relation, uint32_t receiver, uint32_t sender) const {
    if (!threshold_) return scale_;
    return mix(mix(((receiver << 16) + sender) * 8 + relation) ^ stream_) >> 8 >= threshold_ ? scale_ : 0.f;
  }

 private:
  AMGN_INLINE static uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x21F0AAADu;
    x = (x ^ x >> 15) * 0x735A2D97u;
    return x ^ x >> 15;
  }

  uint32_t stream_, threshold_;
  float scale_;
};
