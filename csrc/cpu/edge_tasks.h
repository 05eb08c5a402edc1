// Sharing edges out among threads. Tasks depend on the graph alone, so no result depends on the thread count.
#pragma once

#include <utility>

#include "../graph_abi.h"
#include "runtime.h"

constexpr int64_t kTaskEdges = 512;
constexpr int kBatch = 48;  // The edges whose rows are looked up, or computed, together.

// Fewer floats to read than this for each thread are not worth waking it for.
inline int useful_threads(int64_t floats, int threads) { return std::clamp<int64_t>(floats >> 16, 1, threads); }

template <class Task>
void run_tasks(int64_t tasks, int threads, Task task) {
  if (threads < 2 || tasks < 2) {
    for (int64_t t = 0; t < tasks; ++t) task(t);
    return;
  }
  // Neighbouring tasks mostly read the same nodes, so a thread takes a run of them.
  [[maybe_unused]] const int64_t run = std::max<int64_t>(1, tasks / (4 * threads));
#pragma omp parallel for num_threads(threads) schedule(dynamic, run)
  for (int64_t t = 0; t < tasks; ++t) task(t);
}

// Calls visit(first, last) on ranges that cover 0..count.
template <class Visit>
void each_range(int64_t count, int threads, Visit visit) {
  run_tasks((count + kTaskEdges - 1) / kTaskEdges, threads,
            [&](int64_t t) { visit(t * kTaskEdges, std::min(count, (t + 1) * kTaskEdges)); });
}

// A grouping cut into tasks of like size. Only a node with more edges than a task is split.
class NodeTasks {
 public:
  explicit NodeTasks(const Grouping& grouping)
      : grouping(grouping), count(grouping.starts ? (grouping.edges + grouping.nodes) / kTaskEdges + 1 : 0) {
    const int32_t* starts = grouping.starts;
    cuts_.reserve(count + 1);
    for (int64_t t = 0, node = 0; t < count; ++t) {
      const int64_t cost = t * kTaskEdges;  // A node costs as much as an edge.
      for (int64_t step = kTaskEdges; step; step /= 2)
        if (node + step <= grouping.nodes && starts[node + step] + node + step <= cost) node += step;
      const bool split = node < grouping.nodes && starts[node + 1] - starts[node] > kTaskEdges && cost - node > starts[node];
      cuts_.push_back({node, split ? cost - node : starts[node], split ? continued_++ : -1});
    }
    cuts_.push_back({grouping.nodes, grouping.edges, -1});
  }

  // Reduces each node's edges into its row of `out`.
  //   start(task, last position) returns visit(node, first position, last position, row, continued).
  //   A `continued` piece of a split node gets a spare row, and merge(row, spare) then joins those in order.
  //   With several `planes`, `out` is (planes, nodes, width), and each plane has `count` tasks of its own.
  template <class Start, class Merge>
  void reduce(float* out, int64_t width, int threads, Start start, Merge merge, int64_t planes = 1) const {
    const Buffer<float> spares(planes * continued_ * width);
    const int32_t* starts = grouping.starts;
    run_tasks(planes * count, threads, [&](int64_t t) {
      const Cut from = cuts_[t % count], to = cuts_[t % count + 1];
      float *rows = out + t / count * grouping.nodes * width, *spare = spares + t / count * continued_ * width;
      auto visit = start(t, to.position);
      int64_t position = from.position;
      for (int64_t node = from.node, last = to.node + (to.spare >= 0); node < last; ++node) {
        const bool continued = node == from.node && from.spare >= 0;
        const int64_t end = std::min<int64_t>(starts[node + 1], to.position);
        visit(node, position, end, continued ? spare + from.spare * width : rows + node * width, continued);
        position = end;
      }
    });
    for (int64_t plane = 0; plane < planes && continued_; ++plane)
      for (const Cut& cut : cuts_)
        if (cut.spare >= 0)
          merge(out + (plane * grouping.nodes + cut.node) * width, spares + (plane * continued_ + cut.spare) * width);
  }

  const Grouping& grouping;
  const int64_t count;

 private:
  struct Cut {
    int64_t node, position, spare;
  };
  std::vector<Cut> cuts_;
  int64_t continued_ = 0;
};
