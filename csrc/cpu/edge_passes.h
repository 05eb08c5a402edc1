// The passes over edges from which graph_attention is built. Scalars of edges are (edges, heads), in the caller's order.
#pragma once

#include <type_traits>

#include "edge_terms.h"
#include "lanes.h"

// The rows of a matrix at one end of the edges.
struct End {
  Matrix matrix;
  const int32_t* node;

  const float* operator[](int64_t edge) const { return matrix[node[edge]]; }
};

// One vector's worth of a row. It lies within one head.
struct Slot {
  int32_t column, head;
  Lanes lanes;
};

struct Heads {
  Heads(int64_t count, int64_t dim) : count(count), dim(dim), width(count * dim) {
    slots.reserve(count * ((dim + kLanes - 1) / kLanes));
    for (int32_t h = 0; h < count; ++h)
      for (int64_t c = 0; c < dim; c += kLanes) slots.push_back({int32_t(h * dim + c), h, Lanes(dim - c)});
  }

  const int64_t count, dim, width;
  std::vector<Slot> slots;
};

template <class Body>
inline void with_flag(bool flag, Body body) {
  if (flag)
    body(std::true_type{});
  else
    body(std::false_type{});
}

// For `count` items, out[item, head] is the sum of product(read, item, column) over the head's vectors.
// read(row) loads that vector of a row. Items run in fours, so those up to the next multiple must be valid.
template <class Product>
inline void head_sums(const Heads& heads, int count, float* out, Product product) {
  const int64_t dim = heads.dim, total = heads.count, whole = dim / kLanes * kLanes;
  const Lanes tail(dim - whole);
  for (int b = 0; b < count; b += 4) {
    for (int64_t h = 0; h < total; ++h) {
      Vec sums[4] = {};
      const auto add = [&](auto read) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) sums[i] += product(read, b + i);
      };
      const int64_t last = h * dim + whole;
      for (int64_t c = h * dim; c < last; c += kLanes) add([c](const float* row) { return load<Vec>(row + c); });
      if (whole < dim) add([&](const float* row) { return tail.load(row + last); });
      const Quad four = sum_each(sums);
      for (int i = 0; i < 4; ++i)
        if (b + i < count) out[(b + i) * total + h] = four[i];
    }
  }
}

// For edges first..last, out[edge, head] = own . (other + term), or with `gatv2`, gatv2 . LeakyReLU(own + other + term).
inline void edge_products(const Heads& heads, End own, End other, const EdgeTerms& terms, const float* gatv2, float slope,
                          int64_t first, int64_t last, float* out) {
  const float *owns[kBatch], *others[kBatch], *added[kBatch];
  for (int64_t e = first; e < last; e += kBatch) {
    const int count = std::min<int64_t>(kBatch, last - e), padded = round_up(count, 4);
    const auto edge = [&](int b) { return e + std::min(b, count - 1); };
    for (int b = 0; b < padded; ++b) owns[b] = own[edge(b)], others[b] = other[edge(b)];
    if (terms) terms.look_up(padded, edge, added);
    with_flag(bool(terms), [&](auto has_terms) {
      if (gatv2)
        head_sums(heads, count, out + e * heads.count, [&](auto read, int b) {
          Vec z = read(owns[b]) + read(others[b]);
          if constexpr (has_terms) z += read(added[b]);
          return read(gatv2) * (z > 0.f ? z : z * slope);
        });
      else
        head_sums(heads, count, out + e * heads.count, [&](auto read, int b) {
          Vec z = read(others[b]);
          if constexpr (has_terms) z += read(added[b]);
          return read(owns[b]) * z;
        });
    });
  }
}

// out[node, head] combines `initial` with the scalars of the node's edges.
template <class Combine>
void reduce_scalars(const NodeTasks& tasks, const float* scalars, int64_t heads, float initial, float* out, int threads,
                    Combine combine) {
  with_head_pack(heads, [&](auto pack) {
    using Pack = decltype(pack);
    const auto visit = [=, order = tasks.grouping.order](int64_t, int64_t first, int64_t last, float* row, bool) {
      for (int64_t h = 0; h < heads; h += kFloats<Pack>) {
        Pack total = initial - Pack{};
        for (int64_t p = first; p < last; ++p) total = combine(total, load<Pack>(scalars + order[p] * heads + h));
        store(row + h, total);
      }
    };
    tasks.reduce(
        out, heads, threads, [&](int64_t, int64_t) { return visit; },
        [&](float* row, const float* more) {
          for (int64_t h = 0; h < heads; ++h) row[h] = combine(row[h], more[h]);
        });
  });
}

inline void sum_scalars(const NodeTasks& tasks, const float* scalars, int64_t heads, float* out, int threads) {
  reduce_scalars(tasks, scalars, heads, 0.f, out, threads, [](auto a, auto b) { return a + b; });
}

// What a batch of consecutive positions of a grouping reads.
struct Batch {
  const float *weights[kBatch], *rows[kBatch], *terms[kBatch];
};

// Calls body(std::integral_constant<int, N>, first slot) on runs of N slots that cover a row.
template <class Body>
inline void each_slot_run(const Heads& heads, Body body) {
  const Slot *slot = heads.slots.data(), *end = slot + heads.slots.size();
  for (; end - slot >= 4; slot += 4) body(std::integral_constant<int, 4>{}, slot);
  if (end - slot >= 2) body(std::integral_constant<int, 2>{}, slot), slot += 2;
  if (end - slot) body(std::integral_constant<int, 1>{}, slot);
}

// Walks a grouping in batches. piece(task, node, batch, first, last, row, add) sums those of the batch's edges
// into a row of `out`, which it overwrites unless `add` is set.
template <class Piece>
void reduce_rows(const NodeTasks& tasks, const Heads& heads, const float* weights, End other, const EdgeTerms* terms,
                 float* out, bool add_to_out, int threads, Piece piece) {
  const int32_t* order = tasks.grouping.order;
  const auto start = [&](int64_t task, int64_t task_end) {
    return [&, task, task_end, batch = Batch(), loaded = int64_t(0), loaded_end = int64_t(0)](
               int64_t node, int64_t first, int64_t last, float* row, bool continued) mutable {
      bool add = add_to_out && !continued;
      if (first == last && !add) clear(row, heads.width);
      for (; first < last; first = std::min(last, loaded_end), add = true) {
        if (first >= loaded_end) {
          loaded = first, loaded_end = std::min(first + kBatch, task_end);
          const int count = loaded_end - loaded;
          const auto edge = [&](int b) { return int64_t(order[loaded + b]); };
          for (int b = 0; b < count; ++b) batch.weights[b] = weights + edge(b) * heads.count, batch.rows[b] = other[edge(b)];
          if (terms) terms->look_up(count, edge, batch.terms);
        }
        piece(task, node, batch, int(first - loaded), int(std::min(last, loaded_end) - loaded), row, add);
      }
    };
  };
  tasks.reduce(out, heads.width, threads, start, [&](float* row, const float* more) {
    for (int64_t c = 0; c < heads.width; ++c) row[c] += more[c];
  });
}

inline void finish(const Slot& slot, Vec sum, float* row, bool add) {
  slot.lanes.store(row + slot.column, add ? sum + slot.lanes.load(row + slot.column) : sum);
}

// out[node] is the sum of weights[edge] * (other[edge] + term) over the node's edges. `terms` may be null.
inline void weighted_sums(const NodeTasks& tasks, const Heads& heads, const float* weights, End other,
                          const EdgeTerms* terms, float* out, bool add_to_out, int threads) {
  if (terms && !*terms) terms = nullptr;
  with_flag(terms, [&](auto has_terms) {
    const auto piece = [&](int64_t, int64_t, const Batch& batch, int first, int last, float* row, bool add) {
      each_slot_run(heads, [&](auto size, const Slot* slots) {
        Vec sums[size] = {};
        for (int b = first; b < last; ++b) {
#pragma GCC unroll 4
          for (int s = 0; s < size.value; ++s) {
            Vec x = slots[s].lanes.load(batch.rows[b] + slots[s].column);
            if constexpr (has_terms) x += slots[s].lanes.load(batch.terms[b] + slots[s].column);
            sums[s] += batch.weights[b][slots[s].head] * x;
          }
        }
#pragma GCC unroll 4
        for (int s = 0; s < size.value; ++s) finish(slots[s], sums[s], row, add);
      });
    };
    reduce_rows(tasks, heads, weights, other, terms, out, add_to_out, threads, piece);
  });
}

// GATv2's gradient at one end. With z = own + other + term, out[node] is the sum of
// grads[edge] * score_weight * LeakyReLU'(z), and `grad_score_weight`, if given, that of grads[edge] * LeakyReLU(z).
inline void gatv2_sums(const NodeTasks& tasks, const Heads& heads, const float* grads, Matrix own, End other,
                       const EdgeTerms& terms, const float* score_weight, float slope, float* out, bool add_to_out,
                       float* grad_score_weight, int threads) {
  const int64_t stride = round_up(heads.width, 16);
  std::vector<float> partial(grad_score_weight ? tasks.count * stride : 0);
  with_flag(bool(terms), [&](auto has_terms) {
    const auto piece = [&](int64_t task, int64_t node, const Batch& batch, int first, int last, float* row, bool add) {
      each_slot_run(heads, [&](auto size, const Slot* slots) {
        Vec sums[size] = {}, activations[size] = {}, owns[size];
#pragma GCC unroll 4
        for (int s = 0; s < size.value; ++s) owns[s] = slots[s].lanes.load(own[node] + slots[s].column);
        for (int b = first; b < last; ++b) {
#pragma GCC unroll 4
          for (int s = 0; s < size.value; ++s) {
            Vec z = owns[s] + slots[s].lanes.load(batch.rows[b] + slots[s].column);
            if constexpr (has_terms) z += slots[s].lanes.load(batch.terms[b] + slots[s].column);
            const Vec grad = splat(batch.weights[b][slots[s].head]), passed = z > 0.f ? grad : grad * slope;
            sums[s] += passed;
            activations[s] += passed * z;
          }
        }
#pragma GCC unroll 4
        for (int s = 0; s < size.value; ++s) {
          finish(slots[s], sums[s] * slots[s].lanes.load(score_weight + slots[s].column), row, add);
          if (grad_score_weight) finish(slots[s], activations[s], partial.data() + task * stride, true);
        }
      });
    };
    reduce_rows(tasks, heads, grads, other, has_terms ? &terms : nullptr, out, add_to_out, threads, piece);
  });
  if (!grad_score_weight) return;
  clear(grad_score_weight, heads.width);
  for (int64_t task = 0; task < tasks.count; ++task)
    for (int64_t c = 0; c < heads.width; ++c) grad_score_weight[c] += partial[task * stride + c];
}
