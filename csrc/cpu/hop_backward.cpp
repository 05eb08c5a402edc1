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

  // Before a round, each graph states its receivers. Their rows are then laid end to end in `pool`.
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
      : HopWorker(hop, threads), grads_(hop.problem()), grad_aggregated_(count_ * format_.stride) {}

  void count_rows(int index, std::vector<WeightGradients>& totals) {
    for (int u = 0; u < hop_.updates; ++u) {
      attentions_[u].graph.open(index);
      totals[u].set_rows(index, attentions_[u].graph.active);
    }
  }

  void run(int index, const Projections& weights, const std::vector<WeightGradients>& totals) {
    grads_.open(hop_.out, hop_.offset(0, index, 0));
    for (int u = hop_.updates; u--;) update(u, index, weights[u], totals[u]);
    grads_.close(hop_.grad_nodes);
  }

 private:
  void update(int u, int index, const Panels& weight, const WeightGradients& total) {
    GroupAttention& attention = attentions_[u];
    const Graph& graph = attention.graph;
    attention.open(index);
    nodes_.open(u ? hop_.states : hop_.nodes, hop_.offset(std::max(u - 1, 0), index, 0));
    nodes_.require(attention.live);
    grads_.require(attention.live);
    attention.score(nodes_);
    attention.aggregate(0, nodes_, dense_, total.aggregated(index));

    float* grad_projected = total.grad_projected(index);
    for (int slot = 0; slot < graph.active; ++slot) {
      const int i = graph.receivers[slot];
      const float* grad = grads_.row(i);
      const uint8_t* mask = hop_.relu_mask + hop_.offset(u, index, i);
      float* __restrict masked = grad_projected + slot * format_.stride;
      for (int c = 0, dim = format_.dim; c < dim; ++c)
        masked[c] = bit_cast<float>(select(mask[c], bit_cast<uint32_t>(grad[c]), 0));
    }
    project(graph.active, grad_projected, weight, grad_aggregated_);
    attention.backward(grad_aggregated_, nodes_, dense_, grads_, total.score_part(index));
    for (int n = 0; n < count_; ++n)
      if (attention.live[n]) format_.round(grads_.row(n));
  }

  ResidentRows grads_;
  Buffer<float> grad_aggregated_;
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
  Projections weights(hop);
  auto workers = one_a_thread<Worker>(std::min(threads, graphs), hop, threads);
  std::vector<WeightGradients> totals;
  totals.reserve(hop.updates);
  for (int u = 0; u < hop.updates; ++u) totals.emplace_back(hop.groups[u], round);

#pragma omp parallel num_threads(threads)
  {
    weights.pack(false);
    for (int first = 0; first < graphs; first += round) {
      const int last = std::min(first + round, graphs);
      for_each_graph(first, last, workers, [&](Worker& worker, int index) { worker.count_rows(index, totals); });
#pragma omp single
      {
        float* free = pool;
        for (WeightGradients& total : totals) total.lay_out(last - first, free);
      }
      for_each_graph(first, last, workers, [&](Worker& worker, int index) { worker.run(index, weights, totals); });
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
