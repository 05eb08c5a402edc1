// group_update, forward: aggregate first, then project only the rows that have edges.
#include "group.h"

namespace {

class Worker {
 public:
  explicit Worker(const Update& update)
      : update_(update),
        attention_(update),
        heard_(update.problem.nodes * attention_.format.stride),
        projected_(update.problem.nodes * attention_.format.stride) {}

  void run(int64_t index, int part, int parts, const Panels& weight) {
    attention_.open(index);
    const Graph& graph = attention_.graph;
    const RowFormat& format = attention_.format;
    const int first = share(graph.active, part, parts), last = share(graph.active, part + 1, parts);
    attention_.aggregate(first, last, heard_);
    multiply(last - first, format.width, format.dim, {heard_, format.stride, 1}, weight, projected_, format.stride);

    // Each receiver's part also copies the unchanged rows above it, and the last part those at the end.
    const int64_t base = index * update_.problem.nodes;
    int next = first ? graph.receivers[first - 1] + 1 : 0;
    for (int slot = first; slot < last; ++slot) {
      const int i = graph.receivers[slot];
      keep(base + next, i - next);
      finish(base + i, attention_.nodes + i * format.stride, projected_ + (slot - first) * format.stride);
      next = i + 1;
    }
    if (part == parts - 1) keep(base + next, update_.problem.nodes - next);
  }

 private:
  void keep(int64_t row, int64_t count) {
    const RowFormat& format = attention_.format;
    if (!count) return;
    format.copy(update_.out, update_.nodes, row * format.dim, count);
    if (update_.fired) std::memset(update_.fired + row * format.dim, 0, count * format.dim);
  }

  void finish(int64_t row, const float* node, float* __restrict projected) {
    const RowFormat& format = attention_.format;
    if (update_.fired) {
      uint8_t* __restrict fired = update_.fired + row * format.dim;
      for (int c = 0, dim = format.dim; c < dim; ++c) fired[c] = !(projected[c] <= 0);
    }
    for (int c = 0; c < format.width; c += kLanes) {
      const Vec z = vec(projected + c);
      vec(projected + c) = vec(node + c) + (z < 0.f ? Vec{} : z);  // This way round, NaN passes.
    }
    format.store(update_.out, row * format.dim, projected);
  }

  const Update& update_;
  GroupAttention attention_;
  Buffer<float> heard_, projected_;
};

}  // namespace

AMGN_EXPORT int amgn_update_forward(const Update* update, int threads) {
  return status_of([&] {
    const Problem& problem = update->problem;
    // With fewer graphs than threads, several threads share each graph's receivers.
    const int parts = std::clamp(threads / problem.graphs, 1, (problem.nodes + 15) / 16);
    const int64_t tasks = int64_t(problem.graphs) * parts;
    threads = std::min<int64_t>(threads, tasks);
    Panels weight(problem.dim, problem.dim);
    auto workers = one_a_thread<Worker>(threads, *update);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
      for (int p = 0; p < weight.count; ++p) weight.pack_transposed(p, update->proj_weight, problem.dim);
#pragma omp for schedule(dynamic) nowait
      for (int64_t task = 0; task < tasks; ++task)
        workers[thread_number()].run(task / parts, task % parts, parts, weight);
    }
  });
}
