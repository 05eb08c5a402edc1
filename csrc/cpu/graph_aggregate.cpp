// graph_aggregate. Its result and each of its gradients are one pass, which gathers and so needs no atomics.
#include <limits>

#include "edge_passes.h"
#include "pages.h"

namespace {

enum Message { kAlone, kTimes, kPlus };

template <class Body>
void with_message(Message message, Body body) {
  if (message == kAlone) body(std::integral_constant<Message, kAlone>{});
  if (message == kTimes) body(std::integral_constant<Message, kTimes>{});
  if (message == kPlus) body(std::integral_constant<Message, kPlus>{});
}

template <class Read>
inline Vec compose(Message message, Read read, const float* first, const float* second) {
  return message == kAlone ? read(first) : message == kTimes ? read(first) * read(second) : read(first) + read(second);
}

constexpr auto kAdd = [](auto total, auto term) { return total + term; };
constexpr auto kLarger = [](auto most, auto term) { return (term > most) | (term != term) ? term : most; };

// All that a pass needs of an edge. These are put in the grouping's order once, and every plane reads them in turn.
struct Link {
  int32_t first, second, receiver;
  float weight;
};

class Pass {
 public:
  Pass(const GraphAggregate& a, int most_threads)
      : a(a),
        threads(useful_threads((a.edges + a.own.nodes) * a.planes * std::max<int64_t>(a.width, kLanes), most_threads)),
        row(1, a.width),
        message(!a.relation.data ? kAlone : a.multiply ? kTimes : kPlus),
        extreme(a.reduce == kMax || a.reduce == kMin) {}

  void run() const {
    if (a.part == kGradWeight) return weight_gradients();
    if (a.part == kOut) return reduce_messages(message, a.value, a.sender, a.relation, a.type);
    if (extreme) return sum_over_winners();
    // The gradient of one factor is a sum of messages too: of the other factor, times the result's gradient.
    const bool of_value = a.part == kGradValue;
    reduce_messages(message == kTimes ? kTimes : kAlone, a.grad_out, a.receiver, of_value ? a.relation : a.value,
                    of_value ? a.type : a.sender);
  }

 private:
  float share_of_mean(int64_t edge) const {
    if (a.reduce != kMean) return 1;
    const int32_t* start = a.receiver_starts + a.receiver[edge];
    return 1.f / (start[1] - start[0]);
  }

  float weight(int64_t edge) const { return a.edge_weight ? a.edge_weight[edge] : 1.f; }

  Buffer<Link> list_links(const int32_t* first, const int32_t* second, float sign) const {
    Buffer<Link> links(a.edges + kAhead);
    prefer_huge_pages(links, a.edges * sizeof(Link));
    each_range(a.edges, threads, [&](int64_t from, int64_t to) {
      for (int64_t p = from; p < to; ++p) {
        const int64_t e = a.own.order[p].edge;
        links[p] = {first[e], second ? second[e] : 0, extreme ? a.receiver[e] : 0, sign * weight(e) * share_of_mean(e)};
      }
    });
    std::fill_n(links + a.edges, kAhead, Link{});
    return links;
  }

  // Each row of the result combines its links' terms, and is then multiplied by `sign`. A row with none is zero.
  //   terms_of(plane) returns term(link, read), where read(row) loads one vector of a row.
  //   ahead_of(plane) returns look_ahead(link, column, floats), which prefetches what that term will read.
  template <class Combine, class TermsOf, class AheadOf>
  void reduce(const Link* links, float initial, float sign, Combine combine, TermsOf terms_of, AheadOf ahead_of) const {
    const NodeTasks tasks(a.own);
    prefer_huge_pages(a.result, a.planes * a.own.nodes * a.width * sizeof(float));
    with_flag(row.whole, [&](auto whole) {
      const auto start = [&](int64_t task, int64_t) {
        const int64_t plane = task / tasks.count;
        return [=, term = terms_of(plane), look_ahead = ahead_of(plane)](int64_t, int64_t first, int64_t last, float* out,
                                                                         bool continued) {
          each_slot_run<whole, whole>(row, [&](auto run) {
            Vec totals[run.kSize];
            std::fill_n(totals, run.kSize, splat(first < last || continued ? initial : 0.f));
            for (int64_t p = first; p < last; ++p) {
              look_ahead(links[p + kAhead], run.column, run.kSize * kLanes);
#pragma GCC unroll 8
              for (int s = 0; s < run.kSize; ++s)
                totals[s] = combine(totals[s], term(links[p], [&](const float* from) { return run.read(s, from); }));
            }
#pragma GCC unroll 8
            for (int s = 0; s < run.kSize; ++s) run.write(s, out, totals[s] * sign, false);
          });
        };
      };
      const auto merge = [&](float* out, const float* more) {
        for (int64_t c = 0; c < a.width; ++c) out[c] = sign * combine(sign * out[c], sign * more[c]);
      };
      tasks.reduce(a.result, a.width, threads, start, merge, a.planes);
    });
  }

  // Reduces weight * (first[its row] with second[its row]). A minimum is the maximum of the negatives.
  void reduce_messages(Message form, Planes first, const int32_t* first_row, Planes second, const int32_t* second_row) const {
    const float sign = a.reduce == kMin ? -1 : 1;
    const Buffer<Link> links = list_links(first_row, form == kAlone ? nullptr : second_row, sign);
    with_message(form, [&](auto known) {
      const auto terms_of = [&](int64_t plane) {
        return [known, x = first[plane], y = second[plane]](const Link& link, auto read) {
          return link.weight * compose(known, read, x[link.first], y[link.second]);
        };
      };
      const auto ahead_of = [&](int64_t plane) {
        // The relations' table is small, and stays in cache.
        return [scattered = a.part == kGradRelation && known != kAlone, x = first[plane], y = second[plane]](
                   const Link& link, int64_t column, int floats) {
          prefetch(x[link.first] + column, floats);
          if (scattered) prefetch(y[link.second] + column, floats);
        };
      };
      if (extreme)
        reduce(links, -std::numeric_limits<float>::infinity(), sign, kLarger, terms_of, ahead_of);
      else
        reduce(links, 0, 1, kAdd, terms_of, ahead_of);
    });
  }

  // Counts the messages that equal a maximum or minimum, or sums their gradients. They are computed again, to the same bits.
  void sum_over_winners() const {
    const Buffer<Link> links = list_links(a.sender, a.type, 1);
    const auto terms_of = [&](int64_t plane) {
      return [part = a.part, form = message, value = a.value[plane], relation = a.relation[plane], out = a.out[plane],
              grad = a.grad_out[plane]](const Link& link, auto read) {
        const float *x = value[link.first], *y = relation[link.second];
        Vec term = part == kTies ? splat(1) : link.weight * read(grad[link.receiver]);
        if (part != kTies && form == kTimes) term *= read(part == kGradValue ? y : x);
        return link.weight * compose(form, read, x, y) == read(out[link.receiver]) ? term : Vec{};
      };
    };
    const auto ahead_of = [&](int64_t plane) {
      return [value = a.value[plane], out = a.out[plane], grad = a.grad_out[plane]](const Link& link, int64_t column, int floats) {
        prefetch(value[link.first] + column, floats), prefetch(out[link.receiver] + column, floats);
        if (grad.data) prefetch(grad[link.receiver] + column, floats);
      };
    };
    reduce(links, 0, 1, kAdd, terms_of, ahead_of);
  }

  void weight_gradients() const {
    clear(a.result, a.edges);
    const int64_t fetched = std::min<int64_t>(a.width, 128);
    for (int64_t plane = 0; plane < a.planes; ++plane) {
      const End value{a.value[plane], a.sender}, grad{a.grad_out[plane], a.receiver}, out{a.out[plane], a.receiver};
      const End relation = a.type ? End{a.relation[plane], a.type} : value;
      each_range(a.edges, threads, [&](int64_t first, int64_t last) {
        float sums[kTaskEdges];
        const auto edge = [&](int b) { return std::min(first + b, last - 1); };
        const auto look_ahead = [&](int b) { prefetch(value[edge(b + kAhead)], fetched), prefetch(grad[edge(b + kAhead)], fetched); };
        const auto sum_products = [&](auto form, auto winners_only) {
          const auto item = [&](int b) {
            const int64_t e = edge(b);
            return [=, x = value[e], y = relation[e], g = grad[e], best = out[e], w = weight(e)](auto read) {
              const Vec sent = compose(form, read, x, y), product = sent * read(g);
              if constexpr (winners_only) return w * sent == read(best) ? product : Vec{};
              return product;
            };
          };
          head_sums(row, last - first, sums, item, look_ahead);
        };
        if (extreme)
          sum_products(message, std::true_type{});
        else
          with_message(message, [&](auto known) { sum_products(known, std::false_type{}); });
        for (int64_t e = first; e < last; ++e) a.result[e] += sums[e - first] * share_of_mean(e);
      });
    }
  }

  const GraphAggregate& a;
  const int threads;
  const Heads row;
  const Message message;
  const bool extreme;
};

}  // namespace

AMGN_EXPORT int amgn_graph_aggregate(const GraphAggregate* arguments, int threads) {
  return status_of([&] { Pass(*arguments, threads).run(); });
}
