// group_update, backward. Every sum has a fixed order, so the bits do not depend on the threads.
#include "group.h"
#include "pages.h"

namespace {

constexpr int64_t kRoundRows = 4096;  // Receivers gathered before they are added to the projection's gradient.
constexpr int kDepthBlock = 128;      // Rows of that sum which stay in cache together.

class Worker {
 public:
  explicit Worker(const Update& update)
      : attention(update),
        update_(update),
        grad_heard_(update.problem.nodes * attention.format.stride),
        grad_nodes_(update.problem.nodes * attention.format.stride) {}

  // Writes the graph's rows of `heard`, `grad_projected` and `grad_score_weight`, and its nodes' gradient.
  void run(int64_t index, const Panels& weight, float* heard, float* grad_projected, float* grad_score_weight) {
    attention.open(index);
    const Graph& graph = attention.graph;
    const RowFormat& format = attention.format;
    const int count = update_.problem.nodes, dim = format.dim;
    const int64_t base = index * count, stride = format.stride;
    attention.aggregate(0, graph.active, heard);

    for (int n = 0; n < count; ++n)
      if (attention.live[n]) format.load(grad_nodes_ + n * stride, update_.out, (base + n) * dim);
    for (int slot = 0; slot < graph.active; ++slot) {
      const int i = graph.receivers[slot];
      const float* grad = grad_nodes_ + i * stride;
      const uint8_t* fired = update_.fired + (base + i) * dim;
      float* __restrict masked = grad_projected + slot * stride;
      for (int c = 0; c < dim; ++c) masked[c] = bit_cast<float>(select(fired[c], bit_cast<uint32_t>(grad[c]), 0));
    }
    multiply(graph.active, format.width, dim, {grad_projected, stride, 1}, weight, grad_heard_, stride);
    attention.backward(grad_heard_, grad_nodes_, grad_score_weight);

    for (int n = 0; n < count;) {
      int end = n;
      while (end < count && !attention.live[end]) ++end;
      if (end > n) format.copy(update_.grad_nodes, update_.out, (base + n) * dim, end - n);
      if (end < count) format.store(update_.grad_nodes, (base + end) * dim, grad_nodes_ + end * stride);
      n = end + 1;
    }
  }

  GroupAttention attention;

 private:
  const Update& update_;
  Buffer<float> grad_heard_, grad_nodes_;
};

void backward(const Update& update, int threads) {
  const int graphs = update.problem.graphs, dim = update.problem.dim, halves = 2 * update.problem.relations;
  const RowFormat format(kFloat32, dim);
  const int64_t stride = format.stride;
  const int busy = std::min(threads, graphs);
  auto workers = one_a_thread<Worker>(busy, update);
  prefer_huge_pages(update.grad_nodes, update.problem.node_bytes());
  Panels weight(dim, dim);

  std::vector<int64_t> starts(graphs + 1);  // The receivers before each graph.
#pragma omp parallel num_threads(busy)
  {
#pragma omp for schedule(dynamic, 2) nowait
    for (int p = 0; p < weight.count; ++p) weight.pack(p, update.proj_weight, dim);
#pragma omp for nowait
    for (int b = 0; b < graphs; ++b) {
      Graph& graph = workers[thread_number()].attention.graph;
      graph.open(b);
      starts[b + 1] = graph.active;
    }
  }
  for (int b = 0; b < graphs; ++b) starts[b + 1] += starts[b];

  const int64_t capacity = std::min(starts[graphs], std::max<int64_t>(kRoundRows, update.problem.nodes));
  Buffer<float> heard(capacity * stride), grad_projected(capacity * stride);
  Buffer<float> grad_score(int64_t(graphs) * halves * stride), grad_proj(dim * stride);
  clear(grad_proj, dim * stride);
  const int bands = std::min(std::max(threads, dim / 160), (dim + kTileRows - 1) / kTileRows);

  for (int first = 0, last = 0; first < graphs; first = last) {
    while (last < graphs && starts[last + 1] - starts[first] <= capacity) ++last;
#pragma omp parallel for num_threads(busy) schedule(dynamic)
    for (int b = first; b < last; ++b) {
      const int64_t at = (starts[b] - starts[first]) * stride;
      workers[thread_number()].run(b, weight, heard + at, grad_projected + at, grad_score + b * stride * halves);
    }
    const int rows = starts[last] - starts[first];
#pragma omp parallel for num_threads(threads)
    for (int band = 0; band < bands; ++band) {
      const int top = share(dim, band, bands), height = share(dim, band + 1, bands) - top;
      for (int k = 0; k < rows; k += kDepthBlock)
        multiply(height, format.width, std::min(kDepthBlock, rows - k),
                 {grad_projected + k * stride + top, 1, stride}, {heard + k * stride, kPanel, stride},
                 grad_proj + top * stride, stride, true);
    }
  }

  for (int row = 0; row < dim; ++row)
    format.store(update.grad_proj_weight, int64_t(row) * dim, grad_proj + row * stride);
  for (int h = 0; h < halves; ++h) {
    float* total = grad_score + h * stride;
    for (int b = 1; b < graphs; ++b) add_scaled(total, 1.f, total + b * stride * halves, format.width);
    format.store(update.grad_score_weight, int64_t(h) * dim, total);
  }
}

}  // namespace

AMGN_EXPORT int amgn_update_backward(const Update* update, int threads) {
  return status_of([&] { backward(*update, threads); });
}
