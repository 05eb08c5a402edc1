// Attention over a list of links, one for each set bit. Both ops use it.
#pragma once

#include <cmath>
#include <utility>

#include "graph.h"

struct Link {
  uint16_t receiver, sender, relation;
  uint16_t value;  // The scratch row that it carries.
};

class Links {
 public:
  Links(const Problem& problem, int64_t capacity, bool by_sender, bool values_per_relation)
      : problem_(problem),
        owner_(by_sender ? &Link::sender : &Link::receiver),
        plane_(values_per_relation ? problem.nodes : 0),
        links_(capacity),
        starts_(problem.nodes + 1),
        alpha_(round_up(capacity, kLanes)),
        slope_(capacity),
        weight_(capacity),
        grad_(capacity),
        per_owner_(problem.nodes) {
    for (int r = 0; r < problem.relations; ++r) relation_of_[problem.bit(r)] = r;
  }

  void collect(const Graph& graph) {
    int count = 0;
    for (int slot = 0; slot < graph.active; ++slot) {
      const uint16_t i = graph.receivers[slot];
      starts_[slot] = count;
      graph.each_link(i, [&](uint16_t j, int bit) {
        const uint16_t r = relation_of_[bit];
        links_[count++] = {i, j, r, uint16_t(r * plane_ + j)};
      });
    }
    starts_[active_ = graph.active] = count_ = count;
  }

  const Link* begin() const { return links_; }
  const Link* end() const { return links_ + count_; }

  struct Split {
    int slots, senders;
  };

  // The leading slots that outnumber their distinct senders by the most, where a sender counts `sender_cost`
  // times, with those senders in `senders`. In AMGN's es group, forty entities receive from a dozen sentences.
  Split fewest_rows(int* senders, float sender_cost) {
    float* seen = per_owner_;
    clear(seen, problem_.nodes);
    Split best{0, 0};
    for (int slot = 0, count = 0; slot < active_; ++slot) {
      for (int e = starts_[slot]; e < starts_[slot + 1]; ++e)
        if (!std::exchange(seen[links_[e].sender], 1.f)) senders[count++] = links_[e].sender;
      if (slot + 1 - best.slots > sender_cost * (count - best.senders)) best = {slot + 1, count};
    }
    return best;
  }

  // keep(relation, receiver, sender) is dropout's factor.
  template <class Keep>
  void softmax(Scores scores, Keep keep) {
    float* largest = per_owner_;
    std::fill_n(largest, problem_.nodes, -INFINITY);
    const float slopes[2] = {problem_.slope, 1.f};
    for (int e = 0; e < count_; ++e) {
      const Link& link = links_[e];
      const int64_t at = link.relation * scores.stride;
      const float score = scores.receiver[at + link.receiver] + scores.sender[at + link.sender];
      alpha_[e] = score * (slope_[e] = slopes[score > 0]);
      largest[link.*owner_] = std::max(largest[link.*owner_], alpha_[e]);
    }
    for (int e = 0; e < count_; ++e) alpha_[e] -= largest[links_[e].*owner_];
    clear(alpha_ + count_, round_up(count_, kLanes) - count_);
    for (int e = 0; e < count_; e += kLanes) vec(alpha_ + e) = exp_nonpositive(vec(alpha_ + e));
    const float* total = sum_by_owner(alpha_);
    for (int e = 0; e < count_; ++e) {
      const Link& link = links_[e];
      alpha_[e] /= total[link.*owner_];
      weight_[e] = alpha_[e] * keep(link.relation, link.receiver, link.sender);
    }
  }

  // The weighted sum for the receiver in `slot`.
  void aggregate(int slot, const float* values, int64_t stride, int width, float* out) const {
    int c = 0;
    for (; c + 8 * kLanes <= width; c += 8 * kLanes) aggregate_columns<8>(slot, values + c, stride, out + c);
    for (; c + 2 * kLanes <= width; c += 2 * kLanes) aggregate_columns<2>(slot, values + c, stride, out + c);
    if (c < width) aggregate_columns<1>(slot, values + c, stride, out + c);
  }

  // The backward pass of `aggregate`. Adds to `grad_values`.
  void aggregate_backward(int slot, const float* grad_out, const float* values, int64_t stride, int width,
                          float* grad_values) {
    for (int e = starts_[slot]; e < starts_[slot + 1]; ++e) {
      const int64_t row = links_[e].value * stride;
      grad_[e] = weight_[e] * dot(grad_out, values + row, width);
      add_scaled(grad_values + row, weight_[e], grad_out, width);
    }
  }

  // Follows `aggregate_backward` for every slot. Adds to `grads`.
  void softmax_backward(ScoreGrads grads) {
    const float* mean = sum_by_owner(grad_);
    for (int e = 0; e < count_; ++e) {
      const Link& link = links_[e];
      const float grad = (grad_[e] - alpha_[e] * mean[link.*owner_]) * slope_[e];
      grads.receiver[link.relation * grads.stride + link.receiver] += grad;
      grads.sender[link.relation * grads.stride + link.sender] += grad;
    }
  }

 private:
  const float* sum_by_owner(const float* per_link) {
    clear(per_owner_, problem_.nodes);
    for (int e = 0; e < count_; ++e) per_owner_[links_[e].*owner_] += per_link[e];
    return per_owner_;
  }

  template <int Vectors>
  void aggregate_columns(int slot, const float* values, int64_t stride, float* out) const {
    Vec sums[Vectors] = {};
    for (int e = starts_[slot]; e < starts_[slot + 1]; ++e) {
      const float* row = values + links_[e].value * stride;
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) sums[v] += weight_[e] * vec(row + v * kLanes);
    }
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) vec(out + v * kLanes) = sums[v];
  }

  const Problem& problem_;
  uint16_t Link::* const owner_;  // The end whose weights sum to one.
  const int plane_;
  uint8_t relation_of_[8] = {};
  int count_ = 0, active_ = 0;
  Buffer<Link> links_;
  Buffer<int> starts_;
  Buffer<float> alpha_, slope_, weight_, grad_, per_owner_;
};
