// What a hop's forward and backward passes share. A thread takes one graph through all the updates.
#pragma once

#include "group.h"
#include "pages.h"

// One graph's rows in float32. Those that an update needs are loaded once, and stay in cache.
class ResidentRows {
 public:
  explicit ResidentRows(const Problem& problem)
      : format_(problem.dtype, problem.dim), count_(problem.nodes), data_(count_ * format_.stride), loaded_(count_) {}

  // The graph starts `offset` elements into `source`.
  void open(const void* source, int64_t offset) {
    source_ = source, offset_ = offset;
    std::fill_n(+loaded_, count_, false);
  }

  void require(const bool* wanted) {
    for (int n = 0; n < count_; ++n)
      if (wanted[n] && !std::exchange(loaded_[n], true)) format_.load(row(n), source_, offset_of(n));
  }

  // Rows that were never loaded go straight from the source to `target`.
  void close(void* target) const {
    for (int n = 0, end; n < count_; n = end + 1) {
      for (end = n; end < count_ && !loaded_[end];) ++end;
      if (end > n) format_.copy(target, source_, offset_of(n), end - n);
      if (end < count_) format_.store(target, offset_of(end), row(end));
    }
  }

  float* row(int n) const { return data_ + n * format_.stride; }
  operator float*() const { return data_; }

 private:
  int64_t offset_of(int n) const { return offset_ + int64_t(n) * format_.dim; }

  const RowFormat format_;
  const int count_;
  Buffer<float> data_;
  Buffer<bool> loaded_;
  const void* source_ = nullptr;
  int64_t offset_ = 0;
};

class HopWorker {
 protected:
  HopWorker(const Hop& hop, int threads)
      : hop_(hop),
        format_(hop.problem().dtype, hop.problem().dim),
        count_(hop.problem().nodes),
        parts_(threads / hop.problem().graphs),
        nodes_(hop.problem()),
        dense_(hop.problem()) {
    attentions_.reserve(hop.updates);
    for (int u = 0; u < hop.updates; ++u) attentions_.emplace_back(hop.groups[u], parts_);
  }

  // `rows` rows of `from`, times a packed projection.
  void project(int rows, const float* from, const Panels& weight, float* to) const {
    multiply_in_parts(parts_, rows, format_.width, format_.dim, {from, format_.stride, 1}, weight, to, format_.stride);
  }

  const Hop& hop_;
  const RowFormat format_;
  const int count_, parts_;
  ResidentRows nodes_;
  DenseAttention dense_;
  std::vector<GroupAttention> attentions_;
};

// Each update's projection, in panels.
class Projections {
 public:
  explicit Projections(const Hop& hop)
      : hop_(hop), weights_(one_a_thread<Panels>(hop.updates, hop.problem().dim, hop.problem().dim)) {}

  // All threads of a parallel region call this together.
  void pack(bool transposed) {
    const int panels = weights_[0].count, dim = hop_.problem().dim;
#pragma omp for schedule(dynamic, 2)
    for (int task = 0; task < hop_.updates * panels; ++task) {
      Panels& weight = weights_[task / panels];
      const float* matrix = hop_.groups[task / panels].proj_weight;
      transposed ? weight.pack_transposed(task % panels, matrix, dim) : weight.pack(task % panels, matrix, dim);
    }
  }

  const Panels& operator[](int update) const { return weights_[update]; }

 private:
  const Hop& hop_;
  std::vector<Panels> weights_;
};

// Calls visit(worker, graph) for the graphs first..last. All threads of a parallel region call this together.
// There is a worker for each thread or, with fewer graphs than threads, for each graph.
template <class Worker, class Visit>
void for_each_graph(int first, int last, std::vector<Worker>& workers, Visit visit) {
  const bool one_each = int(workers.size()) >= last - first;
#pragma omp for schedule(dynamic)
  for (int index = first; index < last; ++index) visit(workers[one_each ? index - first : thread_number()], index);
}
