// hop_update, backward. Every sum has a fixed order, so the bits do not depend on the threads.
#include <numeric>

#include "hop.h"

namespace {

// A projection's gradient is summed in blocks of this many graphs, and of at most this many rows.
constexpr int kBlockGraphs = 4, kBlockRows = 256;
constexpr int64_t kRoundFloats = 1 << 24;

// The gradients of one update's weights, gathered over a round of graphs at a time.
class WeightGradients {
 public:
  WeightGradients(const Group& group, int round)
      : group_(group),
        format_(kFloat32, group.problem.dim),
        halves_(2 * group.problem.relations),
        round_(round),
        starts_(round + 1),
        score_parts_(round * halves_ * format_.stride),
        score_(halves_ * format_.stride),
        proj_(format_.dim * format_.stride) {
    clear(score_, halves_ * format_.stride);
  }

  // Before a round, each graph states how many rows it projects. These are then laid end to end in `pool`.
  void set_rows(int graph, int rows) { starts_[graph % round_ + 1] = rows; }
  void lay_out(int graphs, float*& pool) {
    std::partial_sum(starts_.begin(), starts_.begin() + graphs + 1, starts_.begin());
    for (float** rows : {&grad_projected_, &aggregated_})
      *rows = std::exchange(pool, pool + starts_[graphs] * format_.stride);
  }

  float* grad_projected(int graph) const { return grad_projected_ + starts_[graph % round_] * format_.stride; }
  float* aggregated(int graph) const { return aggregated_ + starts_[graph % round_] * format_.stride; }
  float* score_part(int graph) const { return score_parts_ + graph % round_ * halves_ * format_.stride; }

  // Adds the round first..last to one of `bands` of the projection's rows. The first band also takes the scores.
  void add_round(int first, int last, int band, int bands) {
    const int64_t stride = format_.stride;
    const int top = share(format_.dim, band, bands), height = share(format_.dim, band + 1, bands) - top;
    if (!first) clear(proj_ + top * stride, height * stride);
    for (int b = 0; b < last - first; b += kBlockGraphs)
      for (int64_t k = starts_[b], end = starts_[std::min(b + kBlockGraphs, last - first)]; k < end; k += kBlockRows)
        multiply(height, format_.width, std::min<int64_t>(kBlockRows, end - k),
                 {grad_projected_ + k * stride + top, 1, stride}, {aggregated_ + k * stride, kPanel, stride},
                 proj_ + top * stride, stride, true);
    for (int b = first; b < last && !band; ++b)
      for (int h = 0; h < halves_; ++h) add_scaled(score_ + h * stride, 1.f, score_part(b) + h * stride, format_.width);
    if (last < group_.problem.graphs) return;
    store(group_.grad_proj_weight, proj_, top, top + height);
    if (!band) store(group_.grad_score_weight, score_, 0, halves_);
  }

 private:
  void store(float* to, const float* from, int64_t first, int64_t last) const {
    for (int64_t row = first; row < last; ++row) format_.store(to, row * format_.dim, from + row * format_.stride);
  }

  const Group& group_;
  const RowFormat format_;
  const int halves_, round_;
  std::vector<int64_t> starts_;
  float *grad_projected_ = nullptr, *aggregated_ = nullptr;
  Buffer<float> score_parts_, score_, proj_;
};

class Worker : HopWorker {
 public:
  Worker(const Hop& hop, int threads)
      : HopWorker(hop, threads),
        grads_(hop.problem()),
        grad_aggregated_(count_ * format_.stride),
        by_sender_(count_ * format_.stride),
        senders_(count_) {}

  void count_rows(int index, std::vector<WeightGradients>& totals) {
    for (int u = 0; u < hop_.updates; ++u) {
      attentions_[u].open(index);
      const auto [split, senders] = attentions_[u].fewest_rows(senders_, kSenderCost);
      totals[u].set_rows(index, senders + attentions_[u].graph.active - split);
    }
  }

  void run(int index, const Projections& weights, const Projections& transposed,
           const std::vector<WeightGradients>& totals) {
    grads_.open(hop_.out, hop_.offset(0, index, 0));
    for (int u = hop_.updates; u--;) update(u, index, weights[u], transposed[u], totals[u]);
    grads_.close(hop_.grad_nodes);
  }

 private:
  // A sender's row is in three products here, and a receiver's in two.
  static constexpr float kSenderCost = 1.5f;

  void update(int u, int index, const Panels& weight, const Panels& transposed, const WeightGradients& total) {
    GroupAttention& attention = attentions_[u];
    const Graph& graph = attention.graph;
    const int64_t stride = format_.stride, row_bytes = format_.width * sizeof(float);
    attention.open(index);
    nodes_.open(u ? hop_.states : hop_.nodes, hop_.offset(std::max(u - 1, 0), index, 0));
    nodes_.require(attention.live);
    grads_.require(attention.live);
    attention.score(nodes_);

    // As in the forward pass, the projection takes the first slots' senders, and the other slots' sums.
    const auto [split, senders] = attention.fewest_rows(senders_, kSenderCost);
    float *inputs = total.aggregated(index), *grad_projected = total.grad_projected(index);
    for (int s = 0; s < senders; ++s) copy_bytes(inputs + s * stride, nodes_.row(senders_[s]), row_bytes);
    attention.aggregate(split, nodes_, dense_, inputs + senders * stride);

    project(senders, inputs, transposed, grad_projected);
    float* grad_by_sender = grad_aggregated_;
    for (int s = 0; s < senders; ++s) {
      copy_bytes(by_sender_ + senders_[s] * stride, grad_projected + s * stride, row_bytes);
      clear(grad_by_sender + senders_[s] * stride, format_.width);
    }
    for (int slot = 0; slot < graph.active; ++slot) {
      float* grad = grad_projected + (slot < split ? 0 : senders + slot - split) * stride;
      relu_backward(u, index, graph.receivers[slot], grad);
      if (slot < split) attention.aggregate_slot_backward(slot, grad, by_sender_, grad_by_sender);
    }
    for (int s = 0; s < senders; ++s)
      copy_bytes(grad_projected + s * stride, grad_by_sender + senders_[s] * stride, row_bytes);

    project(senders + graph.active - split, grad_projected, weight, grad_aggregated_);
    for (int s = 0; s < senders; ++s)
      add_scaled(grads_.row(senders_[s]), 1.f, grad_aggregated_ + s * stride, format_.width);
    attention.backward(split, grad_aggregated_ + senders * stride, nodes_, dense_, grads_, total.score_part(index));
    for (int n = 0; n < count_; ++n)
      if (attention.live[n]) format_.round(grads_.row(n));
  }

  void relu_backward(int u, int index, int node, float* __restrict out) const {
    const float* grad = grads_.row(node);
    const uint8_t* mask = hop_.relu_mask + hop_.offset(u, index, node);
    vec(out + format_.width - kLanes) = Vec{};
    for (int c = 0, dim = format_.dim; c < dim; ++c)
      out[c] = bit_cast<float>(select(mask[c], bit_cast<uint32_t>(grad[c]), 0));
  }

  ResidentRows grads_;
  Buffer<float> grad_aggregated_, by_sender_;
  Buffer<int> senders_;
};

void backward(const Hop& hop, int threads) {
  const int graphs = hop.problem().graphs, dim = hop.problem().dim;
  // A round has eight graphs for each thread, or as few as one where they are large.
  const int64_t graph_floats = 2 * hop.updates * stride_for(dim) * hop.problem().nodes;
  const int64_t blocks = std::clamp<int64_t>(kRoundFloats / (kBlockGraphs * graph_floats),
                                             (threads + kBlockGraphs - 1) / kBlockGraphs, 2 * threads);
  const int round = std::min<int64_t>(graphs, kBlockGraphs * blocks);
  Buffer<float> pool(round * graph_floats);
  prefer_huge_pages(pool, round * graph_floats * sizeof(float));
  const int bands = std::min(std::max(threads, dim / 160), (dim + kTileRows - 1) / kTileRows);
  prefer_huge_pages(hop.grad_nodes, hop.problem().node_bytes());
  Projections weights(hop), transposed(hop);
  auto workers = one_a_thread<Worker>(std::min(threads, graphs), hop, threads);
  std::vector<WeightGradients> totals;
  totals.reserve(hop.updates);
  for (int u = 0; u < hop.updates; ++u) totals.emplace_back(hop.groups[u], round);

#pragma omp parallel num_threads(threads)
  {
    weights.pack(false);
    transposed.pack(true);
    for (int first = 0; first < graphs; first += round) {
      const int last = std::min(first + round, graphs);
      for_each_graph(first, last, workers, [&](Worker& worker, int index) { worker.count_rows(index, totals); });
#pragma omp single
      {
        float* free = pool;
        for (WeightGradients& total : totals) total.lay_out(last - first, free);
      }
      for_each_graph(first, last, workers,
                     [&](Worker& worker, int index) { worker.run(index, weights, transposed, totals); });
#pragma omp for schedule(dynamic)
      for (int task = 0; task < hop.updates * bands; ++task)
        totals[task / bands].add_round(first, last, task % bands, bands);
    }
  }
}

}  // namespace

AMGN_EXPORT int amgn_hop_backward(const Hop* hop, int threads) {
  return status_of([&] { backward(*hop, threads); });
}
