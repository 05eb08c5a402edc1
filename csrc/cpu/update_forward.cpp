// group_update, forward. It projects as few rows as it can: what the receivers hear, or else their senders.
#include "group.h"
#include "pages.h"

namespace {

class Worker {
 public:
  explicit Worker(const Update& update)
      : update_(update),
        attention_(update),
        heard_(update.problem.nodes * attention_.format.stride),
        projected_(update.problem.nodes * attention_.format.stride),
        projected_senders_(update.problem.nodes * attention_.format.stride),
        senders_(update.problem.nodes) {}

  void run(int64_t index, int part, int parts, const Panels& weight) {
    attention_.open(index);
    const Graph& graph = attention_.graph;
    const RowFormat& format = attention_.format;
    const int first = share(graph.active, part, parts), last = share(graph.active, part + 1, parts);
    const int64_t stride = format.stride, row_bytes = format.width * sizeof(float);

    // Slots before `split` sum projected senders. The others are projected after they have summed.
    const Links::Split shared = attention_.fewest_rows(senders_);
    const int split = std::clamp(shared.slots, first, last), senders = split > first ? shared.senders : 0;
    for (int s = 0; s < senders; ++s)
      copy_bytes(heard_ + s * stride, attention_.nodes + senders_[s] * stride, row_bytes);
    attention_.aggregate(split, last, heard_ + senders * stride);
    multiply(senders + last - split, format.width, format.dim, {heard_, stride, 1}, weight, projected_, stride);
    for (int s = 0; s < senders; ++s)
      copy_bytes(projected_senders_ + senders_[s] * stride, projected_ + s * stride, row_bytes);

    // Each receiver's part also copies the unchanged rows above it, and the last part those at the end.
    const int64_t base = index * update_.problem.nodes;
    int next = first ? graph.receivers[first - 1] + 1 : 0;
    for (int slot = first; slot < last; ++slot) {
      const int i = graph.receivers[slot];
      keep(base + next, i - next);
      if (slot < split) attention_.aggregate_values(slot, projected_senders_, heard_);
      float* projected = slot < split ? +heard_ : projected_ + (senders + slot - split) * stride;
      finish(base + i, attention_.nodes + i * stride, projected);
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
  Buffer<float> heard_, projected_, projected_senders_;
  Buffer<int> senders_;
};

}  // namespace

AMGN_EXPORT int amgn_update_forward(const Update* update, int threads) {
  return status_of([&] {
    const Problem& problem = update->problem;
    // With fewer graphs than threads, several threads share each graph's receivers.
    const int parts = std::clamp(threads / problem.graphs, 1, (problem.nodes + 15) / 16);
    const int64_t tasks = int64_t(problem.graphs) * parts;
    threads = std::min<int64_t>(threads, tasks);
    prefer_huge_pages(update->out, problem.node_bytes());
    Panels weight(problem.dim, problem.dim);
    auto workers = one_a_thread<Worker>(threads, *update);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic, 2)
      for (int p = 0; p < weight.count; ++p) weight.pack_transposed(p, update->proj_weight, problem.dim);
#pragma omp for schedule(dynamic) nowait
      for (int64_t task = 0; task < tasks; ++task)
        workers[thread_number()].run(task / parts, task % parts, parts, weight);
    }
  });
}
