// Checking an edge_index, and grouping its edges by counting.
#include "../graph_abi.h"
#include "edge_tasks.h"

namespace {

constexpr int64_t kEdgesPerThread = 1 << 15;

bool copy_range(const int64_t* __restrict from, int32_t* __restrict to, int64_t count, uint64_t nodes) {
  uint64_t largest = 0;  // A negative index is a very large unsigned one.
  for (int64_t e = 0; e < count; ++e) {
    largest = std::max(largest, uint64_t(from[e]));
    to[e] = int32_t(from[e]);
  }
  return !count || largest < nodes;
}

bool same_range(const int64_t* given, const int32_t* kept, int64_t count) {
  int64_t difference = 0;
  for (int64_t e = 0; e < count; ++e) difference |= given[e] ^ kept[e];
  return !difference;
}

void copy_edges(EdgeCopy& a, int threads) {
  const int64_t parts = std::clamp<int64_t>(a.edges / kEdgesPerThread, 1, threads);
  std::vector<char> good(parts, true);
  run_tasks(parts, parts, [&](int64_t part) {
    const int64_t first = share(a.edges, part, parts), count = share(a.edges, part + 1, parts) - first;
    for (int end = 0; end < a.rows; ++end) {
      const int64_t* from = a.edge_index + end * a.edges + first;
      int32_t* to = a.ends + end * (a.edges + a.loops) + first;
      good[part] &= a.compare ? same_range(from, to, count) : copy_range(from, to, count, end ? a.receivers : a.senders);
    }
  });
  a.failed = std::count(good.begin(), good.end(), false) > 0;
  if (!a.compare)
    for (int end : {0, 1})
      for (int64_t n = 0; n < a.loops; ++n) a.ends[end * (a.edges + a.loops) + a.edges + n] = n;
}

// The sort is stable, so its result does not depend on the number of parts.
void group_edges(const Grouping& g, int threads) {
  const int64_t parts = std::clamp<int64_t>(g.edges / std::max(g.nodes, kEdgesPerThread), 1, threads);
  std::vector<int32_t> counts(parts * g.nodes);
  const auto each_edge = [&](auto visit) {
    run_tasks(parts, parts, [&](int64_t part) {
      int32_t* own = counts.data() + part * g.nodes;
      const int32_t* node = g.node;
      for (int64_t e = share(g.edges, part, parts), last = share(g.edges, part + 1, parts); e < last; ++e)
        visit(own[node[e]], e);
    });
  };
  each_edge([](int32_t& count, int64_t) { ++count; });
  int32_t position = 0;
  for (int64_t n = 0; n < g.nodes; ++n) {
    g.starts[n] = position;
    for (int64_t part = 0; part < parts; ++part) position += std::exchange(counts[part * g.nodes + n], position);
  }
  g.starts[g.nodes] = position;
  each_edge([order = g.order, other = g.other](int32_t& next, int64_t e) { order[next++] = {int32_t(e), other[e]}; });
}

}  // namespace

AMGN_EXPORT int amgn_copy_edges(EdgeCopy* arguments, int threads) {
  return status_of([&] { copy_edges(*arguments, threads); });
}

AMGN_EXPORT int amgn_group_edges(const Grouping* arguments, int threads) {
  return status_of([&] { group_edges(*arguments, threads); });
}
