// hop_update, forward. It projects as few rows as it can: the receivers' aggregates, or else their senders.
#include "hop.h"

namespace {

class Worker : HopWorker {
 public:
  Worker(const Hop& hop, int threads)
      : HopWorker(hop, threads),
        aggregated_(count_ * format_.stride),
        projected_(count_ * format_.stride),
        senders_(count_) {}

  void run(int64_t index, const Projections& weights) {
    nodes_.open(hop_.nodes, hop_.offset(0, index, 0));
    for (int u = 0; u < hop_.updates; ++u) update(u, index, weights[u]);
    nodes_.close(hop_.out);
  }

 private:
  void update(int u, int64_t index, const Panels& weight) {
    GroupAttention& attention = attentions_[u];
    const Graph& graph = attention.graph;
    const int64_t stride = format_.stride, row_bytes = format_.width * sizeof(float);
    attention.open(index);
    nodes_.require(attention.live);
    attention.score(nodes_);
    if (hop_.relu_mask && u)
      for (int n = 0; n < count_; ++n)
        if (attention.live[n]) format_.store(hop_.states, hop_.offset(u - 1, index, n), nodes_.row(n));

    // The first slots sum projected senders. The others are projected after they have summed.
    const auto [split, senders] = attention.fewest_rows(senders_, 1);
    for (int s = 0; s < senders; ++s) copy_bytes(aggregated_ + s * stride, nodes_.row(senders_[s]), row_bytes);
    attention.aggregate(split, nodes_, dense_, aggregated_ + senders * stride);
    project(senders + graph.active - split, aggregated_, weight, projected_);
    float* by_sender = aggregated_;
    for (int s = 0; s < senders; ++s) copy_bytes(by_sender + senders_[s] * stride, projected_ + s * stride, row_bytes);

    for (int slot = 0; slot < graph.active; ++slot) {
      float* projected = projected_;  // The first sender's row, which is free by now.
      if (slot < split)
        attention.aggregate_slot(slot, by_sender, projected);
      else
        projected += (senders + slot - split) * stride;
      const int i = graph.receivers[slot];
      add_relu(nodes_.row(i), projected, hop_.relu_mask ? hop_.relu_mask + hop_.offset(u, index, i) : nullptr);
    }
  }

  void add_relu(float* node, const float* __restrict projected, uint8_t* __restrict mask) const {
    if (mask)
      for (int c = 0, dim = format_.dim; c < dim; ++c) mask[c] = !(projected[c] <= 0);
    for (int c = 0, width = format_.width; c < width; c += kLanes) {
      const Vec z = vec(projected + c);
      vec(node + c) += z < 0.f ? Vec{} : z;  // This way round, NaN passes.
    }
    format_.round(node);
  }

  Buffer<float> aggregated_, projected_;
  Buffer<int> senders_;
};

}  // namespace

AMGN_EXPORT int amgn_hop_forward(const Hop* hop, int threads) {
  return status_of([&] {
    const int graphs = hop->problem().graphs;
    prefer_huge_pages(hop->out, hop->problem().node_bytes());
    if (hop->relu_mask) {
      prefer_huge_pages(hop->relu_mask, hop->offset(hop->updates, 0, 0));
      prefer_huge_pages(hop->states, (hop->updates - 1) * hop->problem().node_bytes());
    }
    Projections weights(*hop);
    auto workers = one_a_thread<Worker>(std::min(threads, graphs), *hop, threads);
#pragma omp parallel num_threads(threads)
    {
      weights.pack(true);
      for_each_graph(0, graphs, workers, [&](Worker& worker, int index) { worker.run(index, weights); });
    }
  });
}
