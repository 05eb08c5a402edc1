// Several linear layers on the same rows, in one pass each way. The weights must be small enough to stay in cache.
#include "edge_tasks.h"
#include "gemm.h"
#include "lanes.h"
#include "pages.h"

namespace {

constexpr int kBlockRows = 8 * kTileRows;
constexpr int64_t kProductsPerThread = 1 << 20;

int64_t total_outputs(const Projection& a) {
  int64_t total = 0;
  for (int64_t k = 0; k < a.layers; ++k) total += a.layer[k].outputs;
  return total;
}

int useful_threads(const Projection& a, int threads) {
  // Moving a number costs about as much as 32 products.
  const int64_t work = a.rows * (a.inputs + 32) * total_outputs(a) / kProductsPerThread;
  // Each thread has its own sums for the weights, and together they should not outweigh the rows.
  const int64_t copies = a.rows / a.inputs + a.rows / total_outputs(a);
  return std::clamp<int64_t>(std::min({work, copies, a.rows / kTileRows}), 1, threads);
}

// to[row] = from[row] + bias, for the rows of a block. `bias` may be null.
void copy_rows(float* to, int64_t to_stride, Matrix from, const float* bias, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; ++row, to += to_stride)
    for (int64_t c = 0; c < width; c += kLanes) {
      const Lanes lanes(width - c);
      lanes.store(to + c, lanes.load(from[row] + c) + (bias ? lanes.load(bias + c) : Vec{}));
    }
}

// Calls visit(thread, first row, rows) on blocks. Each thread has one run of rows, so sums have a fixed order.
template <class Visit>
void each_block(int64_t rows, int threads, Visit visit) {
  run_tasks(threads, threads, [&](int64_t part) {
    for (int64_t first = share(rows, part, threads), last = share(rows, part + 1, threads); first < last; first += kBlockRows)
      visit(part, first, int(std::min<int64_t>(kBlockRows, last - first)));
  });
}

void forward(const Projection& a, int threads) {
  std::vector<Panels> weights;
  weights.reserve(a.layers);
  int64_t stride = 0;
  for (int64_t k = 0; k < a.layers; ++k) {
    weights.emplace_back(a.layer[k].outputs, a.inputs);
    stride = std::max(stride, stride_for(a.layer[k].outputs));
    prefer_huge_pages(a.layer[k].out, a.rows * a.layer[k].outputs * sizeof(float));
  }
  run_tasks(a.layers, threads, [&](int64_t k) {
    for (int p = 0; p < weights[k].count; ++p) weights[k].pack_transposed(p, a.layer[k].weight, a.inputs);
  });
  const Buffer<float> scratch(threads * kBlockRows * stride);
  each_block(a.rows, threads, [&](int64_t part, int64_t first, int rows) {
    float* sums = scratch + part * kBlockRows * stride;
    for (int64_t k = 0; k < a.layers; ++k) {
      const Linear& layer = a.layer[k];
      multiply(rows, round_up(layer.outputs, kLanes), a.inputs, {a.x[first], a.x.stride, 1}, weights[k], sums, stride);
      copy_rows(layer.out + first * layer.outputs, layer.outputs, {sums, stride}, layer.bias, rows, layer.outputs);
    }
  });
}

void backward(const Projection& a, int threads) {
  const int64_t width = round_up(a.inputs, kLanes), stride = stride_for(a.inputs), outputs = total_outputs(a);
  std::vector<Panels> weights;
  weights.reserve(a.layers);
  for (int64_t k = 0; k < a.layers && a.grad_x; ++k) {
    weights.emplace_back(a.inputs, a.layer[k].outputs);
    for (int p = 0; p < weights[k].count; ++p) weights[k].pack(p, a.layer[k].weight, a.inputs);
  }
  if (a.grad_x) prefer_huge_pages(a.grad_x, a.rows * a.inputs * sizeof(float));

  // Each thread has a block of rows, then its sums for the weights' gradients, and then those for the biases'.
  const int64_t weights_at = kBlockRows * stride, biases_at = weights_at + outputs * stride;
  const int64_t thread_floats = biases_at + round_up(outputs, 16);
  const Buffer<float> scratch(threads * thread_floats);
  if (!a.rows) clear(scratch, thread_floats);
  each_block(a.rows, threads, [&](int64_t part, int64_t first, int rows) {
    float* block = scratch + part * thread_floats;
    const bool started = first > share(a.rows, part, threads);
    if (!started) clear(block, weights_at), clear(block + biases_at, outputs);
    copy_rows(block, stride, {a.x[first], a.x.stride}, nullptr, rows, a.inputs);
    for (int64_t k = 0, at = 0; k < a.layers; at += a.layer[k++].outputs) {
      const Linear& layer = a.layer[k];
      for (int64_t c = 0; c < layer.outputs && layer.grad_bias; c += kLanes) {
        const Lanes lanes(layer.outputs - c);
        Vec total{};
        for (int row = 0; row < rows; ++row) total += lanes.load(layer.grad_out[first + row] + c);
        lanes.store(block + biases_at + at + c, total + lanes.load(block + biases_at + at + c));
      }
      if (layer.grad_weight)
        multiply(layer.outputs, width, rows, {layer.grad_out[first], 1, layer.grad_out.stride}, {block, kPanel, stride},
                 block + weights_at + at * stride, stride, started);
    }
    if (!a.grad_x) return;
    for (int64_t k = 0; k < a.layers; ++k) {
      const Matrix grad = a.layer[k].grad_out;
      multiply(rows, width, a.layer[k].outputs, {grad[first], grad.stride, 1}, weights[k], block, stride, k > 0);
    }
    copy_rows(a.grad_x + first * a.inputs, a.inputs, {block, stride}, nullptr, rows, a.inputs);
  });

  for (int64_t k = 0, at = 0; k < a.layers; at += a.layer[k++].outputs) {
    const Linear& layer = a.layer[k];
    float *weight_sums = scratch + weights_at + at * stride, *bias_sums = scratch + biases_at + at;
    for (int part = 1; part < threads; ++part) {
      for (int64_t row = 0; row < layer.outputs && layer.grad_weight; ++row)
        add_scaled(weight_sums + row * stride, 1.f, weight_sums + part * thread_floats + row * stride, width);
      for (int64_t c = 0; c < layer.outputs; ++c) bias_sums[c] += bias_sums[part * thread_floats + c];
    }
    if (layer.grad_weight) copy_rows(layer.grad_weight, a.inputs, {weight_sums, stride}, nullptr, layer.outputs, a.inputs);
    if (layer.grad_bias) std::copy_n(bias_sums, layer.outputs, layer.grad_bias);
  }
}

}  // namespace

AMGN_EXPORT int amgn_project_forward(const Projection* arguments, int threads) {
  return status_of([&] { forward(*arguments, useful_threads(*arguments, threads)); });
}

AMGN_EXPORT int amgn_project_backward(const Projection* arguments, int threads) {
  return status_of([&] { backward(*arguments, useful_threads(*arguments, threads)); });
}
