// relation_attention for GPUs without Triton.
#include "warp.cuh"

namespace {

constexpr int kColumnsALane = 10;  // So that the paper's 300 features take one walk over the links.

// One end of some links: node `self` of one head of one graph, as their receiver or their sender.
class Endpoint {
 public:
  __device__ Endpoint(const Attention& a, bool sends)
      : row(warp()),
        plane(row / a.problem.nodes),
        graph(plane / a.heads),
        head(plane % a.heads),
        self(row % a.problem.nodes),
        a_(a),
        sends_(sends) {}

  __device__ bool exists() const { return graph < a_.problem.graphs; }
  __device__ int receiver(int other) const { return sends_ ? other : self; }
  __device__ int sender(int other) const { return sends_ ? self : other; }

  __device__ bool linked(int r, int other) const {
    const Problem& p = a_.problem;
    return other < p.nodes && (p.edges_of(graph)[receiver(other) * p.nodes + sender(other)] >> p.bit(r) & 1);
  }

  __device__ int64_t score_index(int r, int node) const {
    return (plane * a_.problem.relations + r) * a_.problem.nodes + node;
  }

  __device__ float raw_score(int r, int other) const {
    return a_.receiver_score[score_index(r, receiver(other))] + a_.sender_score[score_index(r, sender(other))];
  }

  __device__ float slope(int r, int other) const { return raw_score(r, other) > 0 ? 1.f : a_.problem.slope; }
  // Rounded here, or a fused multiply-add could make a score differ from itself as the largest.
  __device__ float score(int r, int other) const { return __fmul_rn(raw_score(r, other), slope(r, other)); }

  enum Statistic { kLargest, kTotal, kMeanGrad };

  // Of the softmax that a link belongs to.
  __device__ float& statistic(Statistic which, int other) const {
    const int owner = a_.by_sender ? sender(other) : receiver(other);
    return a_.statistics[(int64_t(which) * a_.problem.graphs * a_.heads + plane) * a_.problem.nodes + owner];
  }

  __device__ float alpha(int r, int other) const {
    return expf(score(r, other) - statistic(kLargest, other)) / statistic(kTotal, other);
  }

  // Each lane calls visit(other) for its own share of relation r's links.
  template <class Visit>
  __device__ void split_links(int r, Visit visit) const {
    for (int other = lane(); other < a_.problem.nodes; other += kWarp)
      if (linked(r, other)) visit(other);
  }

  // All lanes call visit(other, alpha) together, for each of relation r's links.
  template <class Visit>
  __device__ void walk_links(int r, Visit visit) const {
    for (int first = 0; first < a_.problem.nodes; first += kWarp) {
      const bool found = linked(r, first + lane());
      const float mine = found ? alpha(r, first + lane()) : 0.f;
      for (unsigned rest = __ballot_sync(kAllLanes, found); rest; rest &= rest - 1) {
        const int source = __ffs(rest) - 1;
        visit(first + source, __shfl_sync(kAllLanes, mine, source));
      }
    }
  }

  const int64_t row, plane, graph;
  const int head, self;

 private:
  const Attention& a_;
  const bool sends_;
};

template <class T>
__device__ T* row_of(const Rows& rows, const Endpoint& at, int relation, int node) {
  return static_cast<T*>(rows.data) + rows.offset(at.graph, at.head, relation, node);
}

__global__ void softmax_statistics(const Attention a) {
  const Endpoint at(a, a.by_sender);
  if (!at.exists()) return;
  float largest = -INFINITY, total = 0;
  for (int r = 0; r < a.problem.relations; ++r)
    at.split_links(r, [&](int other) { largest = fmaxf(largest, at.score(r, other)); });
  largest = warp_max(largest);
  for (int r = 0; r < a.problem.relations; ++r)
    at.split_links(r, [&](int other) { total += expf(at.score(r, other) - largest); });
  total = warp_sum(total);
  if (lane() == 0) {
    at.statistic(Endpoint::kLargest, at.self) = largest;
    at.statistic(Endpoint::kTotal, at.self) = total;
  }
}

// Going forward, a receiver sums its senders' values. Going backward, a sender sums its receivers' gradients.
template <class T, bool Backward>
__global__ void weighted_sum(const Attention a) {
  const Endpoint at(a, Backward);
  if (!at.exists()) return;
  const Dropout keep(a, at.plane);
  const int dim = a.problem.dim, sums_a_node = Backward ? a.value_planes : 1;
  const int relations_a_sum = a.problem.relations / sums_a_node;
  for (int plane = 0; plane < sums_a_node; ++plane)
    for (int first = 0; first < dim; first += kWarp * kColumnsALane) {
      float sums[kColumnsALane] = {};
      for (int r = plane * relations_a_sum; r < (plane + 1) * relations_a_sum; ++r)
        at.walk_links(r, [&](int other, float alpha) {
          const float weight = alpha * keep(r, at.receiver(other), at.sender(other));
          const T* from = row_of<T>(Backward ? a.out : a.values, at, r, other);
          for (int k = 0, c = first + lane(); k < kColumnsALane; ++k, c += kWarp)
            if (c < dim) sums[k] += weight * float(from[c]);
        });
      T* to = row_of<T>(Backward ? a.grad_values : a.out, at, plane, at.self);
      for (int k = 0, c = first + lane(); k < kColumnsALane; ++k, c += kWarp)
        if (c < dim) to[c] = T(sums[k]);
    }
}

// Runs first at the end that owns each softmax, which also finds that softmax's mean gradient.
template <class T, bool Owner>
__global__ void score_gradients(const Attention a) {
  const bool sends = Owner == bool(a.by_sender);
  const Endpoint at(a, sends);
  if (!at.exists()) return;
  const Dropout keep(a, at.plane);
  float mean = 0, grad = 0, sloped = 0;  // Lane r holds relation r's `grad` and `sloped`.
  for (int r = 0; r < a.problem.relations; ++r)
    at.walk_links(r, [&](int other, float alpha) {
      const T* upstream = row_of<T>(a.out, at, r, at.receiver(other));
      const T* value = row_of<T>(a.values, at, r, at.sender(other));
      float product = 0;
      for (int c = lane(); c < a.problem.dim; c += kWarp) product += float(upstream[c]) * float(value[c]);
      product = warp_sum(product) * keep(r, at.receiver(other), at.sender(other));
      mean += alpha * product;
      if (lane() != r) return;
      const float weight = alpha * at.slope(r, other);
      grad += weight * (Owner ? product : product - at.statistic(Endpoint::kMeanGrad, other));
      sloped += weight;
    });
  if (Owner && lane() == 0) at.statistic(Endpoint::kMeanGrad, at.self) = mean;
  float* out = sends ? a.grad_sender_score : a.grad_receiver_score;
  if (lane() < a.problem.relations) out[at.score_index(lane(), at.self)] = Owner ? grad - mean * sloped : grad;
}

using Kernel = void (*)(Attention);

// Each launch is checked; the first failure ends the sequence.
template <int Count>
cudaError_t in_turn(const Kernel (&kernels)[Count], const Attention& a, cudaStream_t stream) {
  const int64_t warps = int64_t(a.problem.graphs) * a.heads * a.problem.nodes;
  for (Kernel kernel : kernels)
    if (cudaError_t error = launch(kernel, warps, stream, a)) return error;
  return cudaSuccess;
}

cudaError_t run(const Attention& a, bool backward, cudaStream_t stream) {
  return with_type(a.problem.dtype, [&](auto element) {
    using T = decltype(element);
    if (!backward) return in_turn({softmax_statistics, weighted_sum<T, false>}, a, stream);
    return in_turn({softmax_statistics, weighted_sum<T, true>, score_gradients<T, true>, score_gradients<T, false>}, a,
                   stream);
  });
}

}  // namespace

// These return a cudaError_t. They run on the calling thread's current device.
AMGN_EXPORT int amgn_attention_forward(const Attention* a, cudaStream_t stream) { return run(*a, false, stream); }
AMGN_EXPORT int amgn_attention_backward(const Attention* a, cudaStream_t stream) { return run(*a, true, stream); }

// Whether the driver can load these kernels on the current device.
AMGN_EXPORT int amgn_probe() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, softmax_statistics);
}

AMGN_EXPORT const char* amgn_error_text(int error) { return cudaGetErrorString(cudaError_t(error)); }
