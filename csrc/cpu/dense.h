// The group update's attention as matrix products, for graphs too full for a list of links.
#pragma once

#include <cmath>

#include "gemm.h"
#include "graph.h"

// One of these serves all the updates of a hop.
class DenseAttention {
 public:
  explicit DenseAttention(const Problem& problem)
      : problem_(problem),
        width_(round_up(problem.dim, kLanes)),
        stride_(stride_for(problem.dim)),
        columns_(round_up(problem.nodes, kLanes)),
        pitch_(stride_for(problem.nodes)),
        cells_(columns_),
        alpha_(8 * pitch_),
        values_(problem.nodes * stride_),
        weights_(problem.nodes * pitch_),
        grad_weights_(problem.nodes * pitch_),
        transposed_(problem.nodes, problem.dim) {}

  // Writes a row of `out` for each receiver.
  void aggregate(const Graph& graph, Scores scores, const float* nodes, const bool* live, float* out, int parts) {
    // A zero weight would not stop a NaN, so rows with no edge are left out of the product.
    for (int n = 0; n < problem_.nodes; ++n)
      if (live[n])
        copy_bytes(values_ + n * stride_, nodes + n * stride_, width_ * sizeof(float));
      else
        clear(values_ + n * stride_, width_);
    for (int slot = 0; slot < graph.active; ++slot) {
      const float scale = exponentiate(graph, slot, scores);
      for (int j = 0; j < columns_; j += kLanes) {
        Vec total{};
        for (int r = 0; r < graph.problem.relations; ++r) total += vec(alpha_ + r * pitch_ + j);
        vec(weights_ + slot * pitch_ + j) = total * scale;
      }
    }
    multiply_in_parts(parts, graph.active, width_, problem_.nodes, {weights_, pitch_, 1},
                      {values_, kPanel, stride_}, out, stride_);
  }

  // Follows `aggregate`. Adds to `grads`, and to the live rows of `grad_nodes`.
  void backward(const Graph& graph, Scores scores, const float* grad_aggregated, const bool* live,
                float* grad_nodes, ScoreGrads grads, int parts) {
    for (int p = 0; p < transposed_.count; ++p) transposed_.pack_transposed(p, values_, stride_);
    multiply_in_parts(parts, graph.active, columns_, problem_.dim, {grad_aggregated, stride_, 1}, transposed_,
                      grad_weights_, pitch_);
    float* grad_values = values_;
    multiply_in_parts(parts, problem_.nodes, width_, graph.active, {weights_, 1, pitch_},
                      {grad_aggregated, kPanel, stride_}, grad_values, stride_);
    for (int n = 0; n < problem_.nodes; ++n)
      if (live[n]) add_scaled(grad_nodes + n * stride_, 1.f, grad_values + n * stride_, width_);
    for (int slot = 0; slot < graph.active; ++slot) {
      const int i = graph.receivers[slot];
      const float* grad_row = grad_weights_ + slot * pitch_;
      const float mean = dot(weights_ + slot * pitch_, grad_row, columns_);
      const float scale = exponentiate(graph, slot, scores);
      for (int r = 0; r < graph.problem.relations; ++r) {
        Vec total{};
        for (int j = 0; j < columns_; j += kLanes) {
          const Vec grad = vec(alpha_ + r * pitch_ + j) * scale * (vec(grad_row + j) - mean);
          const Vec sloped = raw_score(scores, r, i, j) > 0.f ? grad : grad * problem_.slope;
          vec(grads.sender + r * grads.stride + j) += sloped;
          total += sloped;
        }
        grads.receiver[r * grads.stride + i] += sum(total);
      }
    }
  }

 private:
  static Vec raw_score(Scores scores, int r, int i, int j) {
    return scores.receiver[r * scores.stride + i] + vec(scores.sender + r * scores.stride + j);
  }

  // Fills alpha_ with one receiver's softmax numerators, and returns the factor that normalises them.
  float exponentiate(const Graph& graph, int slot, Scores scores) {
    const int i = graph.receivers[slot];
    std::fill(std::copy_n(graph.row(i), problem_.nodes, +cells_), cells_ + columns_, 0);
    Vec largest = splat(-INFINITY);
    for (int r = 0; r < graph.problem.relations; ++r)
      for (int j = 0; j < columns_; j += kLanes) {
        const Vec raw = raw_score(scores, r, i, j);
        const IntVec linked = *reinterpret_cast<const IntVec*>(cells_ + j) & (1 << graph.problem.bit(r));
        const Vec score = linked != 0 ? (raw > 0.f ? raw : raw * problem_.slope) : splat(-INFINITY);
        largest = score > largest ? score : largest;
        vec(alpha_ + r * pitch_ + j) = score;
      }
    float shift = largest[0];
    for (int lane = 1; lane < kLanes; ++lane) shift = std::max(shift, +largest[lane]);
    Vec total{};
    for (int r = 0; r < graph.problem.relations; ++r)
      for (int j = 0; j < columns_; j += kLanes) {
        Vec& alpha = vec(alpha_ + r * pitch_ + j);
        total += alpha = exp_nonpositive(alpha - shift);
      }
    return 1 / sum(total);
  }

  const Problem& problem_;
  const int width_;
  const int64_t stride_;
  const int columns_;
  const int64_t pitch_;
  Buffer<int32_t> cells_;
  Buffer<float> alpha_, values_, weights_, grad_weights_;
  Panels transposed_;
};
