// A warp takes one node, and walks its links in a fixed order. No kernel needs atomics or shared memory.
#pragma once

#include "../abi.h"

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

__device__ inline int lane() { return threadIdx.x % kWarp; }

__device__ inline float warp_sum(float x) {
  for (int step = kWarp / 2; step; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

__device__ inline float warp_max(float x) {
  for (int step = kWarp / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

// One end of some links: node `self` of one head of one graph, as their receiver or their sender.
class Endpoint {
 public:
  __device__ Endpoint(const Attention& a, bool sends)
      : row((int64_t(blockIdx.x) * blockDim.x + threadIdx.x) / kWarp),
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
