// Turning a dense adjacency into a list of edges. It is read once, into a bit for each entry.
#include <cstring>

#include "edge_tasks.h"

namespace {

constexpr int64_t kWordsPerThread = 1 << 11;

template <class T, class IsEdge>
inline uint64_t edge_bits(const T* entries, int count, IsEdge is_edge) {
  uint8_t flags[64];
  for (int i = 0; i < count; ++i) flags[i] = is_edge(entries[i]);
  std::fill(flags + count, flags + 64, 0);
  uint64_t bits = 0;
  for (int i = 0; i < 64; i += 8) {
    uint64_t eight;
    std::memcpy(&eight, flags + i, 8);
    bits |= eight * 0x0102040810204080 >> 56 << i;  // The product gathers each byte's low bit in its top byte.
  }
  return bits;
}

template <class T, class IsEdge>
void mark_edges(Adjacency& a, int threads, IsEdge is_edge) {
  const T* entries = static_cast<const T*>(a.entries);
  const int64_t count = a.graphs * a.nodes * a.nodes, words = count / 64;
  const int64_t parts = std::clamp<int64_t>(words / kWordsPerThread, 1, threads);
  run_tasks(parts, parts, [&, bits = a.bits](int64_t part) {
    for (int64_t w = share(words, part, parts), last = share(words, part + 1, parts); w < last; ++w)
      bits[w] = edge_bits(entries + 64 * w, 64, is_edge);
  });
  a.bits[words] = edge_bits(entries + 64 * words, count % 64, is_edge);
  int64_t edges = 0;
  for (int64_t w = 0; w <= words; ++w) edges += __builtin_popcountll(a.bits[w]);
  a.edges = edges;
}

}  // namespace

AMGN_EXPORT int amgn_mark_edges(Adjacency* arguments, int threads) {
  if (!arguments->is_float)
    mark_edges<uint8_t>(*arguments, threads, [](uint8_t entry) { return entry != 0; });
  else if (arguments->positive_only)
    mark_edges<float>(*arguments, threads, [](float entry) { return entry > 0; });
  else
    mark_edges<float>(*arguments, threads, [](float entry) { return entry != 0; });
  return 0;
}

AMGN_EXPORT int amgn_list_edges(const Adjacency* arguments, int) {
  const Adjacency a = *arguments;
  for (int64_t w = 0, e = 0, first_node = 0; e < a.edges; ++w)
    for (uint64_t bits = a.bits[w]; bits; bits &= bits - 1, ++e) {
      const int64_t entry = 64 * w + __builtin_ctzll(bits), receiver = entry / a.nodes;
      while (first_node + a.nodes <= receiver) first_node += a.nodes;
      a.edge_index[e] = first_node + entry % a.nodes, a.edge_index[a.edges + e] = receiver;
    }
  return 0;
}
