// The passes over edges from which graph_attention is built. Scalars of edges are (edges, heads), in the caller's order.
#pragma once

#include <type_traits>

#include "edge_terms.h"
#include "lanes.h"

constexpr int kAhead = 12;  // Rows are scattered, so each is prefetched this many edges before its use.

inline void prefetch(const float* row, int64_t floats) {
  for (int64_t c = 0; c < floats; c += 16) __builtin_prefetch(row + c);
}

// The rows of a matrix at one end of the edges.
struct End {
  Matrix matrix;
  const int32_t* node;

  const float* operator[](int64_t edge) const { return matrix[node[edge]]; }
};

// One vector's worth of a row. With `Whole`, it is known to be full and to lie within one head.
struct Slot {
  template <bool Whole = false>
  Vec read(const float* row) const {
    return Whole ? load<Vec>(row + column) : lanes.load(row + column);
  }

  template <bool Whole = false>
  void write(float* row, Vec value, bool add) const {
    if (add) value += read<Whole>(row);
    Whole ? store(row + column, value) : lanes.store(row + column, value);
  }

  // Each lane's entry of one scalar for each head.
  template <bool Whole = false>
  Vec spread(const float* scalars) const {
    return Whole ? splat(scalars[head]) : head_lanes.pick(scalars + head, head_of_lane);
  }

  IntVec head_of_lane;  // Counted from `head`.
  int32_t column, head;
  Lanes lanes, head_lanes;
};

struct Heads {
  Heads(int64_t count, int64_t dim) : count(count), dim(dim), width(count * dim), whole(dim % kLanes == 0) {
    slots.reserve((width + kLanes - 1) / kLanes);
    for (int32_t column = 0, head = 0; column < width; column += kLanes) {
      while ((head + 1) * dim <= column) ++head;
      Slot slot{{}, column, head, Lanes(width - column), Lanes(count - head)};
      for (int lane = 1, later = 0; lane < kLanes && column + lane < width && !whole; ++lane)
        slot.head_of_lane[lane] = later += (head + later + 1) * dim == column + lane;
      slots.push_back(slot);
    }
  }

  const int64_t count, dim, width;
  const bool whole;
  std::vector<Slot> slots;
};

template <class Body>
inline void with_flag(bool flag, Body body) {
  if (flag)
    body(std::true_type{});
  else
    body(std::false_type{});
}

template <class Body>
inline void with_flags(bool first, bool second, Body body) {
  with_flag(first, [&](auto a) { with_flag(second, [&](auto b) { body(a, b); }); });
}

// For `count` items, out[item, head] is the sum of a product over the head's vectors. item(b) returns
// product(read), where read(row) loads one vector of a row. Items may run in fours, so those up to the next
// multiple must be valid. look_ahead(b) is called once for each item.
template <class Item, class LookAhead>
__attribute__((flatten, noinline)) void head_sums(const Heads& heads, int count, float* out, Item item, LookAhead look_ahead) {
  const int64_t dim = heads.dim, total = heads.count, whole = dim / kLanes * kLanes;
  const Lanes tail(dim - whole);
  // Four sums at once, which step through items or through heads.
  const auto four_sums = [&](int first, int item_step, int64_t column, int64_t column_step) {
    const auto p0 = item(first), p1 = item(first + item_step);
    const auto p2 = item(first + 2 * item_step), p3 = item(first + 3 * item_step);
    Vec sums[4] = {Vec{}, Vec{}, Vec{}, Vec{}};
    const auto add = [&](int64_t c, auto load_at) {
      const auto reader = [&](int i) { return [=](const float* row) { return load_at(row + c + i * column_step); }; };
      sums[0] += p0(reader(0)), sums[1] += p1(reader(1)), sums[2] += p2(reader(2)), sums[3] += p3(reader(3));
    };
    for (int64_t c = column; c < column + whole; c += kLanes) add(c, [](const float* at) { return load<Vec>(at); });
    if (whole < dim) add(column + whole, [&](const float* at) { return tail.load(at); });
    return sum_each(sums);
  };
  if (total % 4 == 0) {
    for (int b = 0; b < count; ++b) {
      look_ahead(b);
      for (int64_t h = 0; h < total; h += 4) store(out + b * total + h, four_sums(b, 0, h * dim, dim));
    }
    return;
  }
  for (int b = 0; b < count; b += 4) {
    for (int i = 0; i < 4; ++i) look_ahead(b + i);
    for (int64_t h = 0; h < total; ++h) {
      const Quad four = four_sums(b, 1, h * dim, 0);
      if (total == 1 && b + 4 <= count)
        store(out + b, four);
      else
        for (int i = 0; i < 4; ++i)
          if (b + i < count) out[(b + i) * total + h] = four[i];
    }
  }
}

// For edges first..last, out[edge, head] = own . (other + term), or with `gatv2`, gatv2 . LeakyReLU(own + other + term).
inline void edge_products(const Heads& heads, End own, End other, const EdgeTerms& terms, const float* gatv2, float slope,
                          int64_t first, int64_t last, float* out) {
  const float *owns[kBatch + kAhead], *others[kBatch + kAhead], *added[kBatch];
  const int64_t fetched = std::min<int64_t>(heads.width, 128);  // The processor fetches the rest of a long row.
  for (int64_t e = first; e < last; e += kBatch) {
    const int count = std::min<int64_t>(kBatch, last - e), padded = round_up(count, 4);
    const auto edge = [&](int b) { return std::min(e + b, last - 1); };
    for (int b = 0; b < padded + kAhead; ++b) owns[b] = own[edge(b)], others[b] = other[edge(b)];
    if (terms) terms.look_up(padded, edge, added);
    with_flags(bool(terms), gatv2, [&](auto has_terms, auto is_gatv2) {
      const auto item = [&, gatv2, slope](int b) {
        return [=, own = owns[b], other = others[b], term = has_terms ? added[b] : nullptr](auto read) {
          Vec z = read(other);
          if constexpr (has_terms) z += read(term);
          if constexpr (!is_gatv2) return read(own) * z;
          z += read(own);
          return read(gatv2) * (z > 0.f ? z : z * slope);
        };
      };
      head_sums(heads, count, out + e * heads.count, item, [&, fetched](int b) {
        prefetch(owns[b + kAhead], fetched), prefetch(others[b + kAhead], fetched);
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
        for (int64_t p = first; p < last; ++p) total = combine(total, load<Pack>(scalars + order[p].edge * heads + h));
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
  Batch() {}  // Leaves the pointers unset.

  const float *weights[kBatch + kAhead], *rows[kBatch + kAhead], *terms[kBatch];
};

// Consecutive slots, whose sums stay in registers. With `Whole`, their columns are known to be a vector apart.
template <int Size, bool Whole>
struct SlotRun {
  static constexpr int kSize = Size;

  Vec read(int s, const float* row) const { return Whole ? load<Vec>(row + column + s * kLanes) : slots[s].read(row); }
  Vec spread(int s, const float* scalars) const { return slots[s].template spread<Whole>(scalars); }

  void write(int s, float* row, Vec value, bool add) const {
    if (add) value += read(s, row);
    Whole ? store(row + column + s * kLanes, value) : slots[s].write(row, value, false);
  }

  void look_ahead(const Batch& batch, int b) const {
    prefetch(batch.rows[b + kAhead] + column, Size * kLanes);
    __builtin_prefetch(batch.weights[b + kAhead]);
  }

  const Slot* slots;
  int64_t column = slots->column;
};

// Calls body(SlotRun) on runs that cover a row. `Long` ones suit a body that keeps one vector for each slot.
template <bool Whole, bool Long = false, class Body>
inline void each_slot_run(const Heads& heads, Body body) {
  const Slot *slot = heads.slots.data(), *end = slot + heads.slots.size();
  if constexpr (Long)
    for (; end - slot >= 8; slot += 8) body(SlotRun<8, Whole>{slot});
  for (; end - slot >= 4; slot += 4) body(SlotRun<4, Whole>{slot});
  if (end - slot >= 2) body(SlotRun<2, Whole>{slot}), slot += 2;
  if (end - slot) body(SlotRun<1, Whole>{slot});
}

// Walks a grouping in batches. piece(task, node, batch, first, last, row, add) sums those of the batch's edges
// into a row of `out`, which it overwrites unless `add` is set.
template <class Piece>
void reduce_rows(const NodeTasks& tasks, const Heads& heads, const float* weights, Matrix other, const EdgeTerms* terms,
                 float* out, bool add_to_out, int threads, Piece piece) {
  const Neighbor* order = tasks.grouping.order;
  const int64_t edges = tasks.grouping.edges;
  const auto start = [&](int64_t task, int64_t task_end) {
    return [&, task, task_end, batch = Batch(), loaded = int64_t(0), loaded_end = int64_t(0)](
               int64_t node, int64_t first, int64_t last, float* row, bool continued) mutable {
      bool add = add_to_out && !continued;
      if (first == last && !add) clear(row, heads.width);
      for (; first < last; first = std::min(last, loaded_end), add = true) {
        if (first >= loaded_end) {
          loaded = first, loaded_end = std::min(first + kBatch, task_end);
          const int count = loaded_end - loaded;
          const Neighbor* next = order + loaded;
          const int known = std::min<int64_t>(count + kAhead, edges - loaded);
          for (int b = 0; b < known; ++b) batch.weights[b] = weights + next[b].edge * heads.count, batch.rows[b] = other[next[b].node];
          for (int b = known; b < count + kAhead; ++b) batch.weights[b] = weights, batch.rows[b] = other.data;
          if (terms) terms->look_up(count, [&](int b) { return int64_t(next[b].edge); }, batch.terms);
        }
        piece(task, node, batch, int(first - loaded), int(std::min(last, loaded_end) - loaded), row, add);
      }
    };
  };
  tasks.reduce(out, heads.width, threads, start, [&](float* row, const float* more) {
    for (int64_t c = 0; c < heads.width; ++c) row[c] += more[c];
  });
}

// out[node] is the sum of weights[edge] * (other[its other end] + term) over the node's edges. `terms` may be null.
inline void weighted_sums(const NodeTasks& tasks, const Heads& heads, const float* weights, Matrix other,
                          const EdgeTerms* terms, float* out, bool add_to_out, int threads) {
  if (terms && !*terms) terms = nullptr;
  with_flags(terms, heads.whole, [&](auto has_terms, auto whole) {
    const auto piece = [&](int64_t, int64_t, const Batch& batch, int first, int last, float* row, bool add) {
      each_slot_run<whole>(heads, [&](auto run) {
        Vec sums[run.kSize] = {};
        for (int b = first; b < last; ++b) {
          run.look_ahead(batch, b);
#pragma GCC unroll 4
          for (int s = 0; s < run.kSize; ++s) {
            Vec x = run.read(s, batch.rows[b]);
            if constexpr (has_terms) x += run.read(s, batch.terms[b]);
            sums[s] += run.spread(s, batch.weights[b]) * x;
          }
        }
#pragma GCC unroll 4
        for (int s = 0; s < run.kSize; ++s) run.write(s, row, sums[s], add);
      });
    };
    reduce_rows(tasks, heads, weights, other, terms, out, add_to_out, threads, piece);
  });
}

// GATv2's gradient at one end. With z = own + other + term, out[node] is the sum of
// grads[edge] * score_weight * LeakyReLU'(z), and `grad_score_weight`, if given, that of grads[edge] * LeakyReLU(z).
inline void gatv2_sums(const NodeTasks& tasks, const Heads& heads, const float* grads, Matrix own, Matrix other,
                       const EdgeTerms& terms, const float* score_weight, float slope, float* out, bool add_to_out,
                       float* grad_score_weight, int threads) {
  const int64_t stride = round_up(heads.width, 16) + 16;  // The gap keeps two threads off one cache line.
  const Buffer<float> partial(grad_score_weight ? tasks.count * stride : 0);
  if (grad_score_weight) clear(partial, tasks.count * stride);
  with_flags(bool(terms), heads.whole, [&](auto has_terms, auto whole) {
    const auto piece = [&, slope](int64_t task, int64_t node, const Batch& batch, int first, int last, float* row, bool add) {
      each_slot_run<whole>(heads, [&](auto run) {
        Vec sums[run.kSize] = {}, activations[run.kSize] = {}, owns[run.kSize];
#pragma GCC unroll 4
        for (int s = 0; s < run.kSize; ++s) owns[s] = run.read(s, own[node]);
        for (int b = first; b < last; ++b) {
          run.look_ahead(batch, b);
#pragma GCC unroll 4
          for (int s = 0; s < run.kSize; ++s) {
            Vec z = owns[s] + run.read(s, batch.rows[b]);
            if constexpr (has_terms) z += run.read(s, batch.terms[b]);
            const Vec passed = run.spread(s, batch.weights[b]) * (z > 0.f ? splat(1) : splat(slope));
            sums[s] += passed;
            activations[s] += passed * z;
          }
        }
#pragma GCC unroll 4
        for (int s = 0; s < run.kSize; ++s) {
          run.write(s, row, sums[s] * run.read(s, score_weight), add);
          if (grad_score_weight) vec(partial + task * stride + run.column + s * kLanes) += activations[s];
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
