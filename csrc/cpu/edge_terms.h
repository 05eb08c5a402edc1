// The vectors that edges add to keys or to values. They are made for one batch of edges at a time.
#pragma once

#include <optional>

#include "edge_tasks.h"
#include "gemm.h"
#include "rows.h"

class EdgeTerms {
 public:
  // `table` may be null, and then the edges add nothing.
  EdgeTerms(const GraphAttention& a, const void* table, int64_t width, int threads)
      : table(table), format(Dtype(a.edge_dtype), width), a_(a) {
    if (!table) return;
    if (a.edge_attr) {
      panels_.emplace(width, a.table_rows);
      for (int p = 0; p < panels_->count; ++p) panels_->pack(p, static_cast<const float*>(table), width);
    }
    if (a.edge_attr || a.edge_dtype != kFloat32) scratch_.emplace(threads * thread_floats());
  }

  explicit operator bool() const { return table; }

  // Points rows[b] at the term of edge(b), until this thread's next call.
  template <class Edge>
  void look_up(int count, Edge edge, const float** rows) const {
    if (!scratch_) {
      for (int b = 0; b < count; ++b)
        rows[b] = static_cast<const float*>(table) + (a_.edge_type ? a_.edge_type[edge(b)] : edge(b)) * int64_t(format.dim);
      return;
    }
    float* made = *scratch_ + thread_number() * thread_floats();
    for (int b = 0; b < count; ++b) rows[b] = made + b * format.stride;
    if (!a_.edge_attr) {
      for (int b = 0; b < count; ++b) format.load(made + b * format.stride, table, edge(b) * int64_t(format.dim));
      return;
    }
    const int64_t depth = a_.table_rows;
    float* features = made + kBatch * format.stride;
    for (int b = 0; b < count; ++b) std::copy_n(a_.edge_attr + edge(b) * depth, depth, features + b * depth);
    multiply(count, format.width, depth, {features, depth, 1}, *panels_, made, format.stride);
  }

  const void* const table;
  const RowFormat format;

 private:
  int64_t thread_floats() const { return kBatch * (format.stride + (a_.edge_attr ? round_up(a_.table_rows, 16) : 0)); }

  const GraphAttention& a_;
  std::optional<Panels> panels_;
  std::optional<Buffer<float>> scratch_;
};

// A sum over `count` items that is the same for any number of threads: each part adds into its own rows.
class PartialSums {
 public:
  PartialSums(int64_t count, int64_t rows, int64_t width)
      : parts(std::clamp<int64_t>(count / std::max(kTaskEdges, 8 * rows), 1, 64)),
        stride(stride_for(width)),
        count_(count),
        rows_(rows),
        width_(width),
        sums_(parts * rows * stride) {}

  // Calls add(first item, last item, the part's rows) for each part, and writes the (rows, width) total.
  template <class Add>
  void run(float* total, int threads, Add add) const {
    run_tasks(parts, threads, [&](int64_t part) {
      float* own = sums_ + part * rows_ * stride;
      clear(own, rows_ * stride);
      add(share(count_, part, parts), share(count_, part + 1, parts), own);
    });
    if (!total) return;
    for (int64_t row = 0; row < rows_; ++row) {
      float* first = sums_ + row * stride;
      for (int64_t part = 1; part < parts; ++part) add_scaled(first, 1.f, first + part * rows_ * stride, width_);
      std::copy_n(first, width_, total + row * width_);
    }
  }

  const int64_t parts, stride;

 private:
  const int64_t count_, rows_, width_;
  const Buffer<float> sums_;
};

// Turns the gradient of each edge's term into those of its table and of edge_attr.
//   make(first edge, count, rows) writes the terms' gradients, `terms.format.stride` apart.
template <class Make>
void edge_term_gradients(const GraphAttention& a, const EdgeTerms& terms, void* grad_table, bool add_to_attr,
                         int threads, Make make) {
  const RowFormat& format = terms.format;
  const int64_t depth = a.table_rows, attr_stride = a.grad_edge_attr ? round_up(depth, 16) : 0;
  const int64_t thread_floats = kBatch * (format.stride + attr_stride);
  const Buffer<float> scratch(threads * thread_floats);
  clear(scratch, threads * thread_floats);
  std::optional<Panels> transposed;
  if (a.grad_edge_attr) {
    transposed.emplace(depth, format.dim);
    for (int p = 0; p < transposed->count; ++p)
      transposed->pack_transposed(p, static_cast<const float*>(terms.table), format.dim);
  }

  const bool shared_rows = a.edge_type || a.edge_attr;
  const PartialSums sums(a.senders.edges, shared_rows && grad_table ? depth : 0, format.dim);
  sums.run(static_cast<float*>(grad_table), threads, [&](int64_t first, int64_t last, float* table) {
    float* rows = scratch + thread_number() * thread_floats;
    for (int64_t e = first; e < last; e += kBatch) {
      const int count = std::min<int64_t>(kBatch, last - e);
      make(e, count, rows);
      if (a.edge_type) {
        for (int b = 0; b < count; ++b)
          add_scaled(table + a.edge_type[e + b] * sums.stride, 1.f, rows + b * format.stride, format.width);
      } else if (!a.edge_attr) {
        for (int b = 0; b < count; ++b) format.store(grad_table, (e + b) * format.dim, rows + b * format.stride);
      } else if (grad_table) {
        multiply(depth, format.width, count, {a.edge_attr + e * depth, 1, depth}, {rows, kPanel, format.stride}, table,
                 sums.stride, true);
      }
      if (!transposed) continue;
      float* features = rows + kBatch * format.stride;
      multiply(count, round_up(depth, kLanes), format.dim, {rows, format.stride, 1}, *transposed, features, attr_stride);
      for (int b = 0; b < count; ++b) {
        float* to = a.grad_edge_attr + (e + b) * depth;
        for (int64_t d = 0; d < depth; ++d) to[d] = features[b * attr_stride + d] + (add_to_attr ? to[d] : 0.f);
      }
    }
  });
}
