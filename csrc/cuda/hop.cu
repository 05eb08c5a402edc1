// A hop for GPUs without Triton. It projects first, so that cuBLAS need not wait for the edges:
//
//   Z = X W^T                  Y = ReLU(softmax(scores, edges) Z)      out = X + Y
//   dX = grad + [dZ | dS] [W; a]                                       d[W; a] = [dZ | dS]^T X
//
// The host makes the products, and the two kernels here do the rest. They keep the scores in float32.
#include "span.cuh"

namespace {

constexpr int kHalves = Stage::kHalves, kShift = kHalves, kFactor = kHalves + 1;

// This warp's node in one update. With Sends it is the sender of the links in question, and else their receiver.
template <class T>
class Node {
 public:
  __device__ explicit Node(const Stage& stage)
      : count(stage.problem.nodes),
        self(warp() % count),
        width(stage.width()),
        first_(warp() - self),
        edges_(stage.problem.edges + first_ * count),
        table_(stage.table + first_ * (kHalves + 2)),
        group_(stage.problem.group_mask()),
        problem_(stage.problem) {}

  __device__ T* row(const void* matrix, int node, int stride) const {
    return static_cast<T*>(const_cast<void*>(matrix)) + (first_ + node) * stride;
  }

  __device__ float& table(int slot, int node) const { return table_[slot * count + node]; }

  // The update's bits between this node and another.
  template <bool Sends>
  __device__ unsigned cell(int other) const {
    return other < count ? edges_[Sends ? int64_t(other) * count + self : int64_t(self) * count + other] & group_ : 0;
  }

  template <bool Sends>
  __device__ bool has_links() const {
    unsigned bits = 0;
    for (int other = lane(); other < count; other += kWarp) bits |= cell<Sends>(other);
    return __ballot_sync(kAllLanes, bits != 0);
  }

  // Calls visit(relation, score, the LeakyReLU's slope) for each link of a cell.
  template <bool Sends, class Visit>
  __device__ void each_relation(unsigned bits, int other, Visit visit) const {
    for (int r = 0; r < problem_.relations; ++r) {
      if (!(bits >> problem_.bit(r) & 1)) continue;
      const float raw = table(2 * r, Sends ? other : self) + table(2 * r + 1, Sends ? self : other);
      const float slope = raw > 0 ? 1.f : problem_.slope;
      // Rounded here, or a fused multiply-add could make a score differ from itself as the largest.
      visit(r, __fmul_rn(raw, slope), slope);
    }
  }

  const int count, self, width;

 private:
  const int64_t first_;
  const uint8_t* const edges_;
  float* const table_;
  const unsigned group_;
  const Problem& problem_;
};

// All lanes call use(lane, load(lane)) for each lane that is `linked`, in order. Several loads fly at once.
template <int Ahead, class Load, class Use>
__device__ void each_linked_lane(bool linked, Load load, Use use) {
  for (unsigned rest = __ballot_sync(kAllLanes, linked); rest;) {
    int lanes[Ahead];
    decltype(load(0)) loaded[Ahead];
#pragma unroll
    for (int k = 0; k < Ahead; ++k, rest &= rest - 1) {
      lanes[k] = __ffs(rest) - 1;
      if (rest) loaded[k] = load(lanes[k]);
    }
#pragma unroll
    for (int k = 0; k < Ahead; ++k)
      if (lanes[k] >= 0) use(lanes[k], loaded[k]);
  }
}

// out[i] += ReLU(sum over links (r, j) of softmax_i(score) Z[j]). Other warps read only Z, so this is in place.
template <class S, class T = typename S::Element>
__device__ void finish_update(const HopStep& step) {
  const Stage& stage = step.done;
  const Node<T> node(stage);
  if (!node.template has_links<false>()) return;
  float shift = -INFINITY;
  for (int other = lane(); other < node.count; other += kWarp)
    node.template each_relation<false>(node.template cell<false>(other), other,
                                       [&](int, float score, float) { shift = fmaxf(shift, score); });
  shift = warp_max(shift);

  const int dim = stage.problem.dim;
  T* const out = node.row(step.out, node.self, dim);
  float factor = 0;
  for (int first = 0; first < dim; first += kSpan) {
    const auto before = S::load(out, first, dim);
    float sums[kEach] = {}, total = 0;
    for (int start = 0; start < node.count; start += kWarp) {
      const unsigned bits = node.template cell<false>(start + lane());
      float mine = 0;
      node.template each_relation<false>(bits, start + lane(),
                                         [&](int, float score, float) { mine += expf(score - shift); });
      each_linked_lane<4>(
          bits,
          [&](int link) { return S::load(node.row(stage.projected, start + link, node.width), first, node.width); },
          [&](int link, const S& value) {
            const float weight = __shfl_sync(kAllLanes, mine, link);
            total += weight;
#pragma unroll
            for (int k = 0; k < kEach; ++k) sums[k] += weight * value[k];
          });
    }
    factor = 1 / total;
    // Not fmaxf, because a NaN must reach the loss.
    const auto activated = [&](int k) { return sums[k] <= 0 ? 0.f : sums[k] * factor; };
    S::of([&](int k) { return before[k] + activated(k); }).store(out, first, dim);
    if (stage.activated) S::of(activated).store(node.row(stage.activated, node.self, node.width), first, node.width);
  }
  if (lane() == 0) node.table(kShift, node.self) = shift, node.table(kFactor, node.self) = factor;
}

// Scores this node, and pads its row for cuBLAS. A lane reads back only what it wrote itself.
template <class S, class T = typename S::Element>
__device__ void prepare_update(const HopStep& step) {
  const Stage& stage = step.next;
  const Node<T> node(stage);
  const int dim = stage.problem.dim;
  const bool starts = !step.done.table;
  const T* const source = node.row(starts ? step.nodes : step.out, node.self, dim);
  // A row with no edge may hold NaN, which must not reach the weights' gradient.
  const bool used = !stage.activated || node.template has_links<false>() || node.template has_links<true>();
  for (int first = 0; first < dim; first += kSpan) {
    const auto row = S::load(source, first, dim);
    if (starts) row.store(node.row(step.out, node.self, dim), first, dim);
    (used ? row : S{}).store(node.row(stage.rows, node.self, node.width), first, node.width);
  }
  for (int r = 0; used && r < stage.problem.relations; ++r) {
    const T* const weight = static_cast<const T*>(step.score_weight) + int64_t(2 * r) * dim;
    float receiving = 0, sending = 0;
    for (int first = 0; first < dim; first += kSpan) {
      const auto row = S::load(source, first, dim);
      const auto left = S::load(weight, first, dim), right = S::load(weight + dim, first, dim);
      receiving += lane_sum([&](int k) { return row[k] * left[k]; });
      sending += lane_sum([&](int k) { return row[k] * right[k]; });
    }
    receiving = warp_sum(receiving), sending = warp_sum(sending);
    if (lane() == 0) node.table(2 * r, node.self) = receiving, node.table(2 * r + 1, node.self) = sending;
  }
}

// One row of the next update's [W; a].
template <class S, class T = typename S::Element>
__device__ void pad_weights(const HopStep& step, int64_t row) {
  const int dim = step.next.problem.dim, width = step.next.width();
  if (row >= width + kHalves) return;
  const bool scores = row >= width;
  const int64_t own = scores ? row - width : row;
  const bool exists = own < (scores ? 2 * step.next.problem.relations : dim);
  const T* const source = static_cast<const T*>(scores ? step.score_weight : step.proj_weight) + exists * own * dim;
  for (int first = 0; first < dim; first += kSpan)
    S::load(source, first, exists ? dim : 0).store(static_cast<T*>(step.next.weights) + row * width, first, width);
}

// A warp for each node, and then one for each row of the next update's weights.
template <class S, class T = typename S::Element>
__global__ void hop_step(const HopStep step, const int64_t nodes) {
  if (warp() >= nodes) {
    if (step.next.table) pad_weights<S>(step, warp() - nodes);
    return;
  }
  if (step.done.table) finish_update<S>(step);
  if (step.next.table) prepare_update<S>(step);
}

template <class S>
struct Link {
  S grad, activated, projected;  // The first two are the receiver's, and the last is the sender's.

  // Before the ReLU. A NaN passes.
  __device__ float passed(int k) const { return activated[k] <= 0 ? 0.f : grad[k]; }
};

// The gradient of a link's score is alpha slope dY[i] . (Z[j] - Y[i]), so neither end waits for the other.
// Adds those of this node's links to lane 2 r + Sends of `score_grad`. A sender also writes dZ = sum of alpha dY[i].
template <class S, bool Sends, class T>
__device__ void walk_back(const HopGradient& g, const Node<T>& node, int first, T* out, float& score_grad) {
  const auto load = [&](Link<S> link, int from, bool receiver) {
    if (receiver) {
      link.grad = S::load(node.row(g.grad, from, g.grad_width), first, g.grad_width);
      link.activated = S::load(node.row(g.stage.activated, from, node.width), first, node.width);
    } else {
      link.projected = S::load(node.row(g.stage.projected, from, node.width), first, node.width);
    }
    return link;
  };
  float sums[kEach] = {};
  if (node.template has_links<Sends>()) {
    const Link<S> own = load({}, node.self, !Sends);
    for (int start = 0; start < node.count; start += kWarp) {
      const int other = start + lane(), receiver = Sends ? other : node.self;
      const unsigned bits = node.template cell<Sends>(other);
      if (!__ballot_sync(kAllLanes, bits != 0)) continue;
      const float shift = bits ? node.table(kShift, receiver) : 0.f, factor = bits ? node.table(kFactor, receiver) : 0.f;
      float alpha = 0, pull = 0;
      if (Sends)
        node.template each_relation<Sends>(bits, other,
                                           [&](int, float score, float) { alpha += expf(score - shift) * factor; });
      each_linked_lane<2>(
          bits, [&](int link) { return load(own, start + link, Sends); },
          [&](int link, const Link<S>& rows) {
            const float product =
                warp_sum(lane_sum([&](int k) { return rows.passed(k) * (rows.projected[k] - rows.activated[k]); }));
            if (lane() == link) pull = product;
            if (!Sends) return;
            const float weight = __shfl_sync(kAllLanes, alpha, link);
#pragma unroll
            for (int k = 0; k < kEach; ++k) sums[k] += weight * rows.passed(k);
          });
      for (int r = 0; r < g.stage.problem.relations; ++r) {
        float part = 0;
        node.template each_relation<Sends>(bits & 1u << g.stage.problem.bit(r), other, [&](int, float score, float slope) {
          part = expf(score - shift) * factor * slope * pull;
        });
        part = warp_sum(part);
        if (lane() == 2 * r + Sends) score_grad += part;
      }
    }
  }
  if (Sends) S::of([&](int k) { return sums[k]; }).store(out, first, node.width);
}

// Each node gathers its own row of [dZ | dS], so nothing is added atomically.
template <class S, class T = typename S::Element>
__global__ void hop_gradient(const HopGradient g, const int64_t nodes) {
  if (warp() >= nodes) return;
  const Node<T> node(g.stage);
  T* const out = node.row(g.out, node.self, node.width + kHalves);
  float score_grad = 0;
  for (int first = 0; first < node.width; first += kSpan) {
    if (g.padded_grad)
      S::load(node.row(g.grad, node.self, g.grad_width), first, g.grad_width)
          .store(node.row(g.padded_grad, node.self, node.width), first, node.width);
    walk_back<S, false>(g, node, first, out, score_grad);
    walk_back<S, true>(g, node, first, out, score_grad);
  }
  if (lane() < kHalves) out[node.width + lane()] = T(score_grad);
}

}  // namespace

// These return a cudaError_t. They run on the calling thread's current device.
AMGN_EXPORT int amgn_hop_step(const HopStep* step, cudaStream_t stream) {
  const Problem& problem = (step->next.table ? step->next : step->done).problem;
  const int64_t nodes = int64_t(problem.graphs) * problem.nodes;
  const int64_t warps = nodes + (step->next.table ? step->next.width() + kHalves : 0);
  return with_span(problem,
                   [&](auto span) { return launch(hop_step<decltype(span)>, warps, stream, *step, nodes); });
}

AMGN_EXPORT int amgn_hop_gradient(const HopGradient* gradient, cudaStream_t stream) {
  const Problem& problem = gradient->stage.problem;
  const int64_t nodes = int64_t(problem.graphs) * problem.nodes;
  return with_span(problem, [&](auto span) {
    return launch(hop_gradient<decltype(span)>, nodes, stream, *gradient, nodes);
  });
}
