// AMGN's update over an edge list, in one call: graph_attention and a projection, on only the nodes that receive.
#include "edge_passes.h"
#include "pages.h"

namespace {

void require(int status) {
  if (status) throw std::bad_alloc();
}

// The group's edges, laid out in `saved_indices`. Slots number the nodes that receive.
struct GroupEdges {
  explicit GroupEdges(const EdgeUpdate& a) : count(a.saved_indices[0]), slots(a.saved_indices[1]) {
    int32_t* next = a.saved_indices + 2;
    for (int32_t** of_node : {&slot_of, &node_of, &starts}) *of_node = std::exchange(next, next + a.nodes + 1);
    for (int32_t** of_edge : {&sender, &receiver, &place, &slot}) *of_edge = std::exchange(next, next + a.edges);
    order = reinterpret_cast<Neighbor*>(next);
  }

  Grouping by_slot() const { return {slot, sender, starts, order, slots, count}; }

  // Fills them in. Returns whether every index was in range.
  bool list(const EdgeUpdate a, int threads) const {
    int64_t kept = 0, used = 0;
    bool valid = true;
    for (int64_t e = 0; e < a.edges; ++e) {
      const int64_t from = a.edge_index[e], to = a.edge_index[a.edges + e], type = a.edge_type[e];
      valid &= (uint64_t(from) < uint64_t(a.nodes)) & (uint64_t(to) < uint64_t(a.nodes)) & (type >= 0);
      const int32_t at = a.places[std::min<uint64_t>(type, a.types)];
      sender[kept] = from, receiver[kept] = to, place[kept] = at;
      kept += at >= 0;
    }
    if (!valid) return false;
    std::fill_n(slot_of, a.nodes, 0);
    for (int64_t e = 0; e < kept; ++e) slot_of[receiver[e]] = 1;
    for (int64_t n = 0; n < a.nodes; ++n) {
      const int32_t receives = slot_of[n];
      node_of[used] = n, slot_of[n] = (used + 1) * receives - 1;
      used += receives;
    }
    for (int64_t e = 0; e < kept; ++e) slot[e] = slot_of[receiver[e]];
    count = kept, slots = used;
    const Grouping grouping = by_slot();
    require(amgn_group_edges(&grouping, threads));
    return true;
  }

  int32_t &count, &slots;
  int32_t *slot_of, *node_of, *starts, *sender, *receiver, *place, *slot;
  Neighbor* order;
};

class EdgeListUpdate {
 public:
  EdgeListUpdate(const EdgeUpdate& a, const GroupEdges& edges, int most_threads)
      : a(a),
        edges(edges),
        threads(useful_threads((edges.count + a.nodes) * std::max<int64_t>(a.dim, kLanes), most_threads)),
        row(1, a.dim),
        x{a.x, a.dim},
        means(a.saved_rows),
        projected(a.saved_rows + a.nodes * a.dim) {
    attention.senders = {edges.sender, edges.slot, nullptr, nullptr, a.nodes, edges.count};
    attention.receivers = edges.by_slot();
    attention.heads = attention.key_dim = 1, attention.value_dim = a.dim;
    attention.score = kAdditive, attention.slope = a.slope, attention.scale = 1;
    attention.query = attention.key = {&kZero, 0}, attention.value = x;
    attention.edge_bias = a.saved_scalars, attention.weights = a.saved_scalars + a.edges, attention.out = means;
    projection = {{means, a.dim}, nullptr, edges.slots, a.dim, 1, {{a.dim, a.proj, nullptr, projected}}};
  }

  void forward() {
    const EdgeTerms none(attention, nullptr, a.dim, threads);
    each_range(edges.count, threads, [&](int64_t first, int64_t last) {
      // The weights are written later, so they can hold the senders' half until then.
      edge_products(row, {x, edges.receiver}, {half(0), edges.place}, none, nullptr, 0, first, last, a.saved_scalars);
      edge_products(row, {x, edges.sender}, {half(1), edges.place}, none, nullptr, 0, first, last, attention.weights);
      for (int64_t e = first; e < last; ++e) a.saved_scalars[e] += attention.weights[e];
    });
    if (edges.count) require(amgn_graph_attention_forward(&attention, threads)), require(amgn_project_forward(&projection, threads));
    prefer_huge_pages(a.out, a.nodes * a.dim * sizeof(float));
    each_row(a.nodes, [&](int64_t n, int64_t dim) {
      float* out = a.out + n * dim;
      if (edges.slot_of[n] < 0) return copy_bytes(out, x[n], dim * sizeof(float));
      const float *own = x[n], *change = projected + edges.slot_of[n] * dim;
      for (int64_t c = 0; c < dim; ++c) out[c] = own[c] + (change[c] < 0 ? 0 : change[c]);
    });
  }

  void backward() {
    if (!edges.count) return clear(a.grad_score, 2 * a.relations * a.dim), clear(a.grad_proj, a.dim * a.dim);
    const Buffer<float> rows(edges.slots * a.dim), grad_means(edges.slots * a.dim), grad_scores(edges.count);
    for (float* fresh : {&*rows, &*grad_means}) prefer_huge_pages(fresh, edges.slots * a.dim * sizeof(float));
    each_row(edges.slots, [&](int64_t s, int64_t dim) {
      const float *grad = a.out + edges.node_of[s] * dim, *change = projected + s * dim;
      float* passed = rows + s * dim;
      for (int64_t c = 0; c < dim; ++c) {
        const float value = grad[c];
        passed[c] = change[c] <= 0 ? 0 : value;
      }
    });
    projection.grad_x = grad_means, projection.layer[0].grad_out = {rows, a.dim}, projection.layer[0].grad_weight = a.grad_proj;
    require(amgn_project_backward(&projection, threads));
    attention.grad_out = {grad_means, a.dim}, attention.grad_edge_bias = grad_scores;
    require(amgn_graph_attention_backward(&attention, threads));

    const Buffer<int32_t> starts(a.nodes + 1);
    const Buffer<Neighbor> order(edges.count);
    const Grouping by_sender{edges.sender, edges.slot, starts, order, a.nodes, edges.count};
    require(amgn_group_edges(&by_sender, threads));
    weighted_sums(NodeTasks(by_sender), row, attention.weights, attention.grad_out, nullptr, a.out, true, threads);
    sum_halves(by_sender, order, 1, grad_scores, a.out, true);
    sum_halves(attention.receivers, order, 0, grad_scores, rows, false);
    each_row(edges.slots, [&](int64_t s, int64_t dim) {
      float* grad = a.out + edges.node_of[s] * dim;
      for (int64_t c = 0; c < dim; ++c) grad[c] += rows[s * dim + c];
    });
    score_weight_gradients(grad_scores);
  }

 private:
  static constexpr float kZero = 0;

  // The receivers' or the senders' row of each relation's score weights.
  Matrix half(int side) const { return {a.score + side * a.dim, 2 * a.dim}; }

  template <class Visit>
  void each_row(int64_t count, Visit visit) const {
    each_range(count, threads, [&](int64_t first, int64_t last) {
      for (int64_t n = first; n < last; ++n) visit(n, a.dim);
    });
  }

  // A node's gradient through its half of its edges' scores. `by_place` is scratch, and may be the grouping's order.
  void sum_halves(Grouping grouping, Neighbor* by_place, int side, const float* grad_scores, float* out, bool add) const {
    each_range(edges.count, threads, [&](int64_t first, int64_t last) {
      for (int64_t p = first; p < last; ++p) by_place[p] = {grouping.order[p].edge, edges.place[grouping.order[p].edge]};
    });
    grouping.order = by_place;
    weighted_sums(NodeTasks(grouping), row, grad_scores, half(side), nullptr, out, add, threads);
  }

  void score_weight_gradients(const float* grad_scores) const {
    const PartialSums sums(edges.count, 2 * a.relations, a.dim);
    sums.run(a.grad_score, threads, [&](int64_t first, int64_t last, float* table) {
      with_flag(row.whole, [&](auto whole) {
        for (int64_t e = first; e < last; ++e)
          for (int side : {0, 1}) {
            const int32_t* node = side ? edges.sender : edges.receiver;
            prefetch(x[node[std::min(e + kAhead, last - 1)]], std::min<int64_t>(a.dim, 128));
            const float *from = x[node[e]], grad = grad_scores[e];
            float* to = table + (2 * edges.place[e] + side) * sums.stride;
            each_slot_run<whole>(row, [&](auto run) {
              for (int s = 0; s < run.kSize; ++s) vec(to + run.column + s * kLanes) += grad * run.read(s, from);
            });
          }
      });
    });
  }

  const EdgeUpdate& a;
  const GroupEdges& edges;
  const int threads;
  const Heads row;
  const Matrix x;
  float *const means, *const projected;
  GraphAttention attention{};
  Projection projection;
};

}  // namespace

AMGN_EXPORT int amgn_edge_update_forward(EdgeUpdate* arguments, int threads) {
  return status_of([&] {
    const GroupEdges edges(*arguments);
    arguments->failed = !edges.list(*arguments, threads);
    if (!arguments->failed) EdgeListUpdate(*arguments, edges, threads).forward();
  });
}

AMGN_EXPORT int amgn_edge_update_backward(const EdgeUpdate* arguments, int threads) {
  return status_of([&] { EdgeListUpdate(*arguments, GroupEdges(*arguments), threads).backward(); });
}
