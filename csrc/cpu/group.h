// The attention half of one update, for one graph at a time.
#pragma once

#include "dense.h"
#include "links.h"
#include "rows.h"

class GroupAttention {
 public:
  // Its matrix products are split among `parts` threads.
  GroupAttention(const Group& group, int parts)
      : graph(group.problem),
        live(group.problem.nodes),
        format_(kFloat32, group.problem.dim),
        parts_(parts),
        count_(group.problem.nodes),
        halves_(2 * group.problem.relations),
        pitch_(round_up(count_, kLanes)),
        score_weight_(halves_ * format_.stride),
        scores_(halves_ * pitch_),
        score_grads_(halves_ * pitch_),
        links_(group.problem, count_ * count_ / kDenseShare, false, false) {
    for (int h = 0; h < halves_; ++h)
      format_.load(score_weight_ + h * format_.stride, group.score_weight, int64_t(h) * format_.dim);
  }

  // Reads the edges, and finds the live nodes.
  void open(int64_t index) {
    graph.open(index);
    is_dense_ = graph.links * kDenseShare > graph.active * count_;
    graph.mark_linked(live);
    if (!is_dense_) links_.collect(graph);
  }

  // `nodes` has a row for each node, of which only the live ones are read.
  void score(const float* nodes) {
    clear(scores_, halves_ * pitch_);
    for (int n = 0; n < count_; ++n)
      for (int h = 0; h < halves_ && live[n]; ++h)
        scores_[h * pitch_ + n] = dot(nodes + n * format_.stride, score_weight_ + h * format_.stride, format_.width);
    if (!is_dense_) links_.softmax(scores(), [](int, int, int) { return 1.f; });
  }

  // One row of `out` for each slot from `first`, which is 0 or the end of the split below.
  void aggregate(int first, const float* nodes, DenseAttention& dense, float* out) {
    if (is_dense_) return dense.aggregate(graph, scores(), nodes, live, out, parts_);
    for (int slot = first; slot < graph.active; ++slot, out += format_.stride) aggregate_slot(slot, nodes, out);
  }

  Links::Split fewest_rows(int* senders, float sender_cost) {
    return is_dense_ ? Links::Split{0, 0} : links_.fewest_rows(senders, sender_cost);
  }

  // For a slot of that split: its weighted sum of `values`, which has a row for each node.
  void aggregate_slot(int slot, const float* values, float* out) const {
    links_.aggregate(slot, values, format_.stride, format_.width, out);
  }

  void aggregate_slot_backward(int slot, const float* grad_out, const float* values, float* grad_values) {
    links_.aggregate_backward(slot, grad_out, values, format_.stride, format_.width, grad_values);
  }

  // Follows `aggregate` from `first`, and `aggregate_slot_backward` for the slots before it.
  // Adds to the live rows of `grad_nodes`, and writes (2 R) rows of `grad_score_weight`.
  void backward(int first, const float* grad_aggregated, const float* nodes, DenseAttention& dense,
                float* grad_nodes, float* grad_score_weight) {
    const int64_t stride = format_.stride;
    clear(score_grads_, halves_ * pitch_);
    const ScoreGrads grads{score_grads_, score_grads_ + pitch_, 2 * pitch_};
    if (is_dense_) {
      dense.backward(graph, scores(), grad_aggregated, live, grad_nodes, grads, parts_);
    } else {
      for (int slot = first; slot < graph.active; ++slot, grad_aggregated += stride)
        aggregate_slot_backward(slot, grad_aggregated, nodes, grad_nodes);
      links_.softmax_backward(grads);
    }

    clear(grad_score_weight, halves_ * stride);
    for (int n = 0; n < count_; ++n)
      for (int h = 0; h < halves_ && live[n]; ++h)
        if (const float grad = score_grads_[h * pitch_ + n]) {
          add_scaled(grad_nodes + n * stride, grad, score_weight_ + h * stride, format_.width);
          add_scaled(grad_score_weight + h * stride, grad, nodes + n * stride, format_.width);
        }
  }

  Graph graph;
  Buffer<bool> live;  // The nodes at either end of a link.

 private:
  // Matrix products win once receivers have links from more than one node in this many.
  static constexpr int kDenseShare = 4;

  Scores scores() const { return {scores_, scores_ + pitch_, 2 * pitch_}; }

  const RowFormat format_;
  const int parts_, count_, halves_;
  const int64_t pitch_;
  bool is_dense_ = false;
  Buffer<float> score_weight_, scores_, score_grads_;
  Links links_;
};
