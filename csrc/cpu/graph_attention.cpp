// graph_attention, forward and backward. Each pass writes either edges or nodes, so none needs atomics.
#include <atomic>
#include <limits>

#include "edge_passes.h"
#include "pages.h"

namespace {

constexpr int64_t kNodeBlock = 16;  // Rows that are read twice while they are in the nearest cache.
constexpr float kModerate = 60;     // exp(-60) is a normal float, and 2^31 times exp(60) is finite.
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The "owner" of an edge is the end whose softmax it joins. Queries belong to owners, and keys to the other ends.
class Passes {
 public:
  Passes(const GraphAttention& a, int most_threads)
      : a(a),
        threads(useful_threads((a.senders.edges + a.receivers.nodes) * a.heads * std::max<int64_t>(a.value_dim, kLanes), most_threads)),
        edges(a.senders.edges),
        heads(a.heads),
        slope(a.slope),
        senders(a.senders),
        receivers(a.receivers),
        owners(a.by_sender ? senders : receivers),
        others(a.by_sender ? receivers : senders),
        key_heads(heads, a.key_dim),
        value_heads(heads, a.value_dim),
        key_terms(a, a.edge_key, key_heads.width, threads),
        value_terms(a, a.edge_value, value_heads.width, threads),
        query{a.query, owners.grouping.node},
        key{a.key, others.grouping.node},
        value{a.value, a.senders.node},
        grad_out{a.grad_out, a.receivers.node},
        query_score(query),
        key_score(key),
        per_owner(owners.grouping.nodes * heads),
        rescaled(a.seed || a.edge_scale),
        coefficients(rescaled ? edges * heads : 0) {
    if (a.score == kAdditive && a.score_weight) score_nodes();
    Attention drawn{};
    drawn.seed = a.seed, drawn.drop_threshold = a.drop_threshold, drawn.keep_scale = a.keep_scale;
    for (int64_t h = 0; h < heads && rescaled; ++h) dropouts.emplace_back(drawn, h);
  }

  void forward() {
    float* weights = a.weights;
    prefer_huge_pages(weights, edges * heads * sizeof(float));
    prefer_huge_pages(a.out, a.receivers.nodes * value_heads.width * sizeof(float));
    // Moderate scores, which nearly all are, need no shift by their node's largest. That saves two passes.
    std::atomic<bool> moderate{true};
    each_range(edges, threads, [&](int64_t first, int64_t last) {
      write_scores(first, last);
      if (!exponentiate(first, last)) moderate = false;
    });
    if (!moderate) {
      each_range(edges, threads, [&](int64_t first, int64_t last) { write_scores(first, last); });
      // A finite start leaves zeros, not NaN, where all of a node's scores are minus infinity.
      reduce_scalars(owners, weights, heads, std::numeric_limits<float>::lowest(), per_owner, threads,
                     [](auto most, auto score) { return score > most ? score : most; });
      each_range(edges, threads, [&](int64_t first, int64_t last) {
        update(weights, first, last, [](auto score, auto most, auto) { return score - most; });
        exponentiate(first, last);
      });
    }
    sum_scalars(owners, weights, heads, per_owner, threads);
    each_range(edges, threads, [&](int64_t first, int64_t last) {
      update(weights, first, last, [](auto power, auto total, auto) { return power / (total == 0.f ? 1.f : total); });
      if (rescaled) rescale(weights, a.edge_scale, coefficients, first, last);
    });
    weighted_sums(receivers, value_heads, message_weights(), a.value, &value_terms, a.out, false, threads);
  }

  void backward() {
    const Buffer<float> own_grads(a.grad_edge_bias ? 0 : edges * heads);
    float* grads = a.grad_edge_bias ? a.grad_edge_bias : own_grads;
    prefer_huge_pages(grads, edges * heads * sizeof(float));
    score_gradients(grads);

    if (a.grad_value)
      weighted_sums(senders, value_heads, message_weights(), a.grad_out, nullptr, a.grad_value,
                    is_written(a.grad_value, a.senders.nodes * value_heads.width), threads);
    if (a.score == kAdditive) {
      additive_gradients(grads);
    } else {
      // The bias lies outside the scale, so its gradient must stay as it is.
      const Buffer<float> copy(a.scale != 1 && a.grad_edge_bias ? edges * heads : 0);
      if (a.scale != 1) {
        float* scaled = a.grad_edge_bias ? copy : grads;
        each_range(edges, threads, [&, scale = float(a.scale)](int64_t first, int64_t last) {
          for (int64_t at = first * heads; at < last * heads; ++at) scaled[at] = grads[at] * scale;
        });
        grads = scaled;
      }
      vector_gradients(grads);
      if (key_terms && (a.grad_edge_key || a.grad_edge_attr)) key_term_gradients(grads);
    }
    if (value_terms && !shared_terms() && (a.grad_edge_value || a.grad_edge_attr))
      edge_term_gradients(a, value_terms, a.grad_edge_value, bool(key_terms), threads,
                          [&](int64_t first, int count, float* rows) { add_value_term_gradients(first, count, rows, false); });
  }

 private:
  // The additive score's two halves, for each node. Queries are often the keys, so both are read together.
  void score_nodes() {
    const int64_t nodes[2] = {owners.grouping.nodes, others.grouping.nodes};
    node_scores.emplace((nodes[0] + nodes[1]) * heads);
    float* const outs[2] = {*node_scores, *node_scores + nodes[0] * heads};
    query_score.matrix = {outs[0], heads}, key_score.matrix = {outs[1], heads};
    each_range(std::max(nodes[0], nodes[1]), threads, [&](int64_t first, int64_t last) {
      for (; first < last; first += kNodeBlock)
        for (int side : {0, 1}) {
          const int count = std::min(kNodeBlock, nodes[side] - first);
          if (count <= 0) continue;
          const Matrix rows = side ? a.key : a.query;
          const float* weight = a.score_weight + side * key_heads.width;
          const auto item = [=](int b) {
            return [weight, row = rows[first + std::min(b, count - 1)]](auto read) { return read(row) * read(weight); };
          };
          head_sums(key_heads, count, outs[side] + first * heads, item, [](int) {});
        }
    });
  }

  // Calls visit(Pack{}, edge, head, offset into edges' scalars) on packs of heads.
  template <class Visit>
  void each_scalar(int64_t first, int64_t last, Visit visit) const {
    with_head_pack(heads, [&, heads = heads](auto pack) {
      for (int64_t h = 0; h < heads; h += kFloats<decltype(pack)>)
        for (int64_t e = first; e < last; ++e) visit(pack, e, h, e * heads + h);
    });
  }

  // Replaces each scalar by change(it, its owner's entry of `per_owner`, the edge's weight).
  template <class Change>
  void update(float* scalars, int64_t first, int64_t last, Change change) const {
    const End owner{{per_owner, heads}, owners.grouping.node};
    each_scalar(first, last, [=, weights = a.weights](auto pack, int64_t e, int64_t h, int64_t at) {
      using Pack = decltype(pack);
      store<Pack>(scalars + at, change(load<Pack>(scalars + at), load<Pack>(owner[e] + h), load<Pack>(weights + at)));
    });
  }

  // Calls visit(the additive score before its LeakyReLU, offset into edges' scalars).
  template <class Visit>
  void each_additive_score(int64_t first, int64_t last, Visit visit) const {
    each_scalar(first, last, [=, own = query_score, other = key_score, bias = a.edge_bias](auto pack, int64_t e, int64_t h, int64_t at) {
      using Pack = decltype(pack);
      const Pack score = load<Pack>(own[e] + h) + load<Pack>(other[e] + h);
      visit(bias ? score + load<Pack>(bias + at) : score, at);
    });
  }

  void write_scores(int64_t first, int64_t last) const {
    float* scores = a.weights;
    if (a.score == kAdditive) {
      each_additive_score(first, last, [scores, slope = slope](auto z, int64_t at) { store(scores + at, z > 0.f ? z : z * slope); });
    } else {
      edge_products(key_heads, query, key, key_terms, a.score_weight, slope, first, last, scores);
      const float scale = a.scale, *bias = a.edge_bias;
      if (scale != 1 || bias)
        for (int64_t at = first * heads; at < last * heads; ++at) scores[at] = scores[at] * scale + (bias ? bias[at] : 0.f);
    }
    for (int64_t e = first; e < std::min(last, a.replaced_loops); ++e)
      if (query.node[e] == key.node[e]) std::fill_n(scores + e * heads, heads, -kInfinity);
  }

  // Replaces scores by their exponentials. Returns whether each was moderate, or was minus infinity.
  bool exponentiate(int64_t first, int64_t last) const {
    Vec largest{};
    for (float *at = a.weights + first * heads, *end = a.weights + last * heads; at < end; at += kLanes) {
      const Lanes lanes(end - at);
      const Vec scores = lanes.load(at), size = scores == -kInfinity ? Vec{} : scores < 0.f ? -scores : scores;
      largest = size > largest ? size : largest;
      lanes.store(at, exp_nonpositive(scores));  // It is as exact up to 88.
    }
    for (int lane = 0; lane < kLanes; ++lane)
      if (largest[lane] > kModerate) return false;
    return true;
  }

  // Applies dropout and any `scale`.
  void rescale(const float* from, const float* scale, float* to, int64_t first, int64_t last) const {
    float factors[kTaskEdges];
    for (int64_t h = 0; h < heads; ++h) {
      const Dropout dropout = dropouts[h];
      for (int64_t e = first; e < last; ++e) factors[e - first] = dropout(e, 0, 0);
      if (scale)
        for (int64_t e = first; e < last; ++e) factors[e - first] *= scale[e * heads + h];
      for (int64_t e = first; e < last; ++e) to[e * heads + h] = from[e * heads + h] * factors[e - first];
    }
  }

  const float* message_weights() const { return rescaled ? coefficients : a.weights; }

  // The gradient of the scores, and for additive ones that of the sum inside the LeakyReLU.
  void score_gradients(float* grads) {
    each_range(edges, threads, [&](int64_t first, int64_t last) {
      edge_products(value_heads, grad_out, value, value_terms, nullptr, 0, first, last, grads);
      if (a.grad_edge_scale) rescale(grads, a.weights, a.grad_edge_scale, first, last);
      if (rescaled) rescale(grads, a.edge_scale, grads, first, last), rescale(a.weights, a.edge_scale, coefficients, first, last);
      const float *direct = a.grad_weights, *weights = a.weights;
      for (int64_t at = first * heads; at < last * heads; ++at) grads[at] = (grads[at] + (direct ? direct[at] : 0.f)) * weights[at];
    });
    sum_scalars(owners, grads, heads, per_owner, threads);
    each_range(edges, threads, [&](int64_t first, int64_t last) {
      update(grads, first, last, [](auto grad, auto total, auto weight) { return grad - weight * total; });
      if (a.score == kAdditive)
        each_additive_score(first, last, [grads, slope = slope](auto z, int64_t at) {
          const auto grad = load<decltype(z)>(grads + at);
          store(grads + at, z > 0.f ? grad : grad * slope);
        });
    });
  }

  // Whether an earlier pass has written this gradient, so that the next must add to it.
  bool is_written(float* grad, int64_t floats) {
    if (std::count(written.begin(), written.end(), grad)) return true;
    written.push_back(grad);
    prefer_huge_pages(grad, floats * sizeof(float));
    return false;
  }

  void additive_gradients(const float* grads) {
    const int64_t nodes[2] = {owners.grouping.nodes, others.grouping.nodes}, width = key_heads.width;
    float* const targets[2] = {a.grad_query, a.grad_key};
    const Buffer<float> sums[2] = {Buffer<float>(nodes[0] * heads), Buffer<float>(nodes[1] * heads)};
    bool add[2];
    for (int side : {0, 1}) {
      add[side] = targets[side] && is_written(targets[side], nodes[side] * width);
      if (!targets[side] && !a.grad_score_weight) continue;
      sum_scalars(side ? others : owners, grads, heads, sums[side], threads);
      for (int64_t at = 0; at < nodes[side] * heads && !a.score_weight; ++at)
        targets[side][at] = sums[side][at] + (add[side] ? targets[side][at] : 0.f);
    }
    if (!a.score_weight) return;
    const PartialSums halves(std::max(nodes[0], nodes[1]), 2, width);
    halves.run(a.grad_score_weight, threads, [&](int64_t first, int64_t last, float* partial) {
      for (; first < last; first += kNodeBlock)
        for (int side : {0, 1}) {
          if (!targets[side] && !a.grad_score_weight) continue;
          const int64_t end = std::min({first + kNodeBlock, last, nodes[side]});
          spread_half(side, first, end, sums[side], targets[side], add[side], partial + side * halves.stride);
        }
    });
  }

  // From the gradients of some nodes' halves of the additive score, those of their rows and of that half's weight.
  void spread_half(int side, int64_t first, int64_t last, const float* grads, float* grad_rows, bool add,
                   float* grad_weight) const {
    const Matrix rows = side ? a.key : a.query;
    const int64_t width = key_heads.width, heads = this->heads;
    with_flag(key_heads.whole, [&](auto whole) {
      for (const Slot& slot : key_heads.slots) {
        const Vec weight = slot.read<whole>(a.score_weight + side * width);
        Vec total{};
        for (int64_t n = first; n < last; ++n) {
          const Vec grad = slot.spread<whole>(grads + n * heads);
          total += grad * slot.read<whole>(rows[n]);
          if (grad_rows) slot.write<whole>(grad_rows + n * width, grad * weight, add);
        }
        vec(grad_weight + slot.column) += total;
      }
    });
  }

  void vector_gradients(const float* grads) {
    const int64_t query_floats = owners.grouping.nodes * key_heads.width;
    // GATv2's weight gets its gradient in the queries' pass, which must then run even if they need none.
    const Buffer<float> unwanted(a.grad_score_weight && !a.grad_query ? query_floats : 0);
    if (a.grad_query || a.grad_score_weight) {
      float* out = a.grad_query ? a.grad_query : unwanted;
      const bool add = is_written(out, query_floats);
      if (a.score == kDot)
        weighted_sums(owners, key_heads, grads, a.key, &key_terms, out, add, threads);
      else
        gatv2_sums(owners, key_heads, grads, a.query, a.key, key_terms, a.score_weight, slope, out, add, a.grad_score_weight, threads);
    }
    if (!a.grad_key) return;
    const bool add = is_written(a.grad_key, others.grouping.nodes * key_heads.width);
    if (a.score == kDot)
      weighted_sums(others, key_heads, grads, a.query, nullptr, a.grad_key, add, threads);
    else
      gatv2_sums(others, key_heads, grads, a.key, a.query, key_terms, a.score_weight, slope, a.grad_key, add, nullptr, threads);
  }

  bool shared_terms() const {
    return a.edge_key == a.edge_value && a.grad_edge_key == a.grad_edge_value && a.key_dim == a.value_dim;
  }

  void key_term_gradients(const float* grads) const {
    edge_term_gradients(a, key_terms, a.grad_edge_key, false, threads, [&](int64_t first, int count, float* rows) {
      const float* terms[kBatch];
      if (a.score == kGatv2) key_terms.look_up(count, [&](int b) { return first + b; }, terms);
      for (const Slot& slot : key_heads.slots) {
        for (int b = 0; b < count; ++b) {
          const int64_t e = first + b;
          Vec slopes = slot.read(query[e]);
          if (a.score == kGatv2) {
            const Vec weight = slot.read(a.score_weight);
            slopes = slopes + slot.read(key[e]) + slot.read(terms[b]) > 0.f ? weight : weight * slope;
          }
          vec(rows + b * key_terms.format.stride + slot.column) = slot.spread(grads + e * heads) * slopes;
        }
      }
      if (shared_terms()) add_value_term_gradients(first, count, rows, true);
    });
  }

  void add_value_term_gradients(int64_t first, int count, float* rows, bool add) const {
    const float* weights = message_weights() + first * heads;
    for (const Slot& slot : value_heads.slots)
      for (int b = 0; b < count; ++b) {
        Vec& sum = vec(rows + b * value_terms.format.stride + slot.column);
        sum = slot.spread(weights + b * heads) * slot.read(grad_out[first + b]) + (add ? sum : Vec{});
      }
  }

  const GraphAttention& a;
  const int threads;
  const int64_t edges, heads;
  const float slope;
  const NodeTasks senders, receivers;
  const NodeTasks &owners, &others;
  const Heads key_heads, value_heads;
  const EdgeTerms key_terms, value_terms;
  const End query, key, value, grad_out;
  End query_score, key_score;
  std::optional<Buffer<float>> node_scores;
  const Buffer<float> per_owner;  // (owners, heads): the latest maximum or sum
  const bool rescaled;
  const Buffer<float> coefficients;  // (edges, heads): the weights after dropout and edge_scale
  std::vector<Dropout> dropouts;
  std::vector<float*> written;
};

}  // namespace

AMGN_EXPORT int amgn_graph_attention_forward(const GraphAttention* arguments, int threads) {
  return status_of([&] { Passes(*arguments, threads).forward(); });
}

AMGN_EXPORT int amgn_graph_attention_backward(const GraphAttention* arguments, int threads) {
  return status_of([&] { Passes(*arguments, threads).backward(); });
}
