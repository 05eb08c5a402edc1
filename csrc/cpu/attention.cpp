// relation_attention, forward and backward. A task is some heads of one graph.
#include "links.h"
#include "rows.h"

namespace {

class Worker {
 public:
  Worker(const Attention& a, bool backward)
      : a_(a),
        format_(a.problem.dtype, a.problem.dim),
        count_(a.problem.nodes),
        value_rows_(a.value_planes * count_),
        graph_(a.problem),
        links_(a.problem, int64_t(count_) * count_ * a.problem.relations, a.by_sender, a.value_planes > 1),
        used_(value_rows_),
        values_(value_rows_ * format_.stride),
        grad_values_(backward ? value_rows_ * format_.stride : 0),
        aggregated_((backward ? count_ : 1) * format_.stride) {}

  void open(int64_t graph) {
    graph_.open(graph);
    links_.collect(graph_);
    std::fill_n(+used_, value_rows_, false);
    for (const Link& link : links_) used_[link.value] = true;
  }

  void forward(int64_t b, int h) {
    attend(b, h);
    for (int i = 0, slot = 0; i < count_; ++i) {
      const int64_t offset = a_.out.offset(b, h, 0, i);
      if (slot < graph_.active && graph_.receivers[slot] == i) {
        links_.aggregate(slot++, values_, format_.stride, format_.width, aggregated_);
        format_.store(a_.out.data, offset, aggregated_);
      } else {
        format_.zero(a_.out.data, offset);
      }
    }
  }

  void backward(int64_t b, int h) {
    attend(b, h);
    const int64_t stride = format_.stride, at = scores_at(b, h);
    for (int slot = 0; slot < graph_.active; ++slot)
      format_.load(aggregated_ + slot * stride, a_.out.data, a_.out.offset(b, h, 0, graph_.receivers[slot]));
    for (int row = 0; row < value_rows_; ++row)
      if (used_[row]) clear(grad_values_ + row * stride, format_.width);
    const ScoreGrads grads{a_.grad_receiver_score + at, a_.grad_sender_score + at, count_};
    clear(grads.receiver, a_.problem.relations * count_);
    clear(grads.sender, a_.problem.relations * count_);
    for (int slot = 0; slot < graph_.active; ++slot)
      links_.aggregate_backward(slot, aggregated_ + slot * stride, values_, stride, format_.width, grad_values_);
    links_.softmax_backward(grads);
    each_value(a_.grad_values, b, h, [&](int row, int64_t offset) {
      if (used_[row])
        format_.store(a_.grad_values.data, offset, grad_values_ + row * stride);
      else
        format_.zero(a_.grad_values.data, offset);
    });
  }

 private:
  int64_t scores_at(int64_t b, int h) const { return (b * a_.heads + h) * a_.problem.relations * count_; }

  template <class Visit>
  void each_value(const Rows& rows, int64_t b, int h, Visit visit) const {
    for (int n = 0; n < count_; ++n)
      for (int r = 0; r < a_.value_planes; ++r) visit(r * count_ + n, rows.offset(b, h, r, n));
  }

  void attend(int64_t b, int h) {
    each_value(a_.values, b, h, [&](int row, int64_t offset) {
      if (used_[row]) format_.load(values_ + row * format_.stride, a_.values.data, offset);
    });
    const int64_t at = scores_at(b, h);
    links_.softmax({a_.receiver_score + at, a_.sender_score + at, count_}, Dropout(a_, b * a_.heads + h));
  }

  const Attention& a_;
  const RowFormat format_;
  const int count_, value_rows_;
  Graph graph_;
  Links links_;
  Buffer<bool> used_;
  Buffer<float> values_, grad_values_, aggregated_;
};

int run(const Attention& a, int threads, bool backward) {
  return status_of([&] {
    const int parts = std::clamp(threads / a.problem.graphs, 1, a.heads);
    const int64_t tasks = int64_t(a.problem.graphs) * parts;
    threads = std::min<int64_t>(threads, tasks);
    auto workers = one_a_thread<Worker>(threads, a, backward);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t task = 0; task < tasks; ++task) {
      Worker& worker = workers[thread_number()];
      const int64_t b = task / parts, part = task % parts;
      worker.open(b);
      for (int h = share(a.heads, part, parts); h < share(a.heads, part + 1, parts); ++h)
        backward ? worker.backward(b, h) : worker.forward(b, h);
    }
  });
}

}  // namespace

AMGN_EXPORT int amgn_attention_forward(const Attention* a, int threads) { return run(*a, threads, false); }
AMGN_EXPORT int amgn_attention_backward(const Attention* a, int threads) { return run(*a, threads, true); }
