// The attention half of the group update, for one graph at a time.
#pragma once

#include "dense.h"
#include "links.h"
#include "rows.h"

class GroupAttention {
 public:
  explicit GroupAttention(const Update& update)
      : format(update.problem.dtype, update.problem.dim),
        graph(update.problem),
        nodes(update.problem.nodes * format.stride),
        live(update.problem.nodes),
        update_(update),
        count_(update.problem.nodes),
        halves_(2 * update.problem.relations),
        pitch_(round_up(count_, kLanes)),
        score_weight_(halves_ * format.stride),
        scores_(halves_ * pitch_),
        score_grads_(halves_ * pitch_),
        links_(update.problem, count_ * count_ / kDenseShare, false, false),
        dense_(update.problem) {
    const RowFormat weights(kFloat32, format.dim);
    for (int h = 0; h < halves_; ++h)
      weights.load(score_weight_ + h * format.stride, update.score_weight, int64_t(h) * format.dim);
    clear(scores_, halves_ * pitch_);
  }

  // Loads and scores the nodes that are at either end of a link.
  void open(int64_t index) {
    graph.open(index);
    is_dense_ = graph.links * kDenseShare > graph.active * count_;
    std::fill_n(+live, count_, is_dense_);
    if (!is_dense_) {
      links_.collect(graph);
      for (const Link& link : links_) live[link.receiver] = live[link.sender] = true;
    }
    for (int n = 0; n < count_; ++n) {
      if (!live[n]) continue;
      float* node = nodes + n * format.stride;
      format.load(node, update_.nodes, (index * count_ + n) * format.dim);
      for (int h = 0; h < halves_; ++h)
        scores_[h * pitch_ + n] = dot(node, score_weight_ + h * format.stride, format.width);
    }
    if (!is_dense_) links_.softmax(scores(), [](int, int, int) { return 1.f; });
  }

  // One row of `out` for each of the slots first..last.
  void aggregate(int first, int last, float* out) {
    if (is_dense_) return dense_.aggregate(graph, scores(), first, last, nodes, format.stride, format.width, out);
    for (int slot = first; slot < last; ++slot, out += format.stride)
      links_.aggregate(slot, nodes, format.stride, format.width, out);
  }

  Links::Split fewest_rows(int* senders) { return is_dense_ ? Links::Split{0, 0} : links_.fewest_rows(senders); }

  // For a slot of that split: its weighted sum of `values`, which has a row for each node.
  void aggregate_values(int slot, const float* values, float* out) const {
    links_.aggregate(slot, values, format.stride, format.width, out);
  }

  // Adds to the live rows of `grad_nodes`, and writes this graph's (2 R) rows of `grad_score_weight`.
  void backward(const float* grad_heard, float* grad_nodes, float* grad_score_weight) {
    const int64_t stride = format.stride;
    clear(score_grads_, halves_ * pitch_);
    const ScoreGrads grads{score_grads_, score_grads_ + pitch_, 2 * pitch_};
    if (is_dense_)
      dense_.backward(graph, scores(), grad_heard, nodes, stride, format.width, grad_nodes, grads);
    else
      links_.backward(grad_heard, nodes, stride, format.width, grad_nodes, grads);

    clear(grad_score_weight, halves_ * stride);
    for (int n = 0; n < count_; ++n)
      for (int h = 0; h < halves_ && live[n]; ++h)
        if (const float grad = score_grads_[h * pitch_ + n]) {
          add_scaled(grad_nodes + n * stride, grad, score_weight_ + h * stride, format.width);
          add_scaled(grad_score_weight + h * stride, grad, nodes + n * stride, format.width);
        }
  }

  const RowFormat format;
  Graph graph;
  Buffer<float> nodes;
  Buffer<bool> live;

 private:
  // Matrix products win once receivers hear more than one node in this many.
  static constexpr int kDenseShare = 4;

  Scores scores() const { return {scores_, scores_ + pitch_, 2 * pitch_}; }

  const Update& update_;
  const int count_, halves_;
  const int64_t pitch_;
  bool is_dense_ = false;
  Buffer<float> score_weight_, scores_, score_grads_;
  Links links_;
  DenseAttention dense_;
};
