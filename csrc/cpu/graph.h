// Reading one graph's bitmask.
#pragma once

#include "../abi.h"
#include "runtime.h"
#include "simd.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "cells are read eight at a time");

// The receivers that have an edge in the group.
class Graph {
 public:
  explicit Graph(const Problem& problem)
      : problem(problem), receivers(problem.nodes), mask_(problem.group_mask() * 0x0101010101010101ull) {}

  void open(int64_t graph) {
    cells_ = problem.edges_of(graph);
    active = links = 0;
    for (int i = 0; i < problem.nodes; ++i) {
      uint64_t any = 0;
      each_word(i, [&](int, uint64_t word) { any |= word; });
      if (!any) continue;
      each_word(i, [&](int, uint64_t word) { links += __builtin_popcountll(word); });
      receivers[active++] = i;
    }
  }

  // Sets linked[n] to whether node n is at either end of a link.
  void mark_linked(bool* linked) const {
    const int nodes = problem.nodes;
    uint8_t* __restrict any = reinterpret_cast<uint8_t*>(linked);
    std::memset(any, 0, nodes);
    for (int slot = 0; slot < active; ++slot) {
      const uint8_t* cells = row(receivers[slot]);
      for (int j = 0; j < nodes; ++j) any[j] |= cells[j];
    }
    for (int j = 0; j < nodes; ++j) any[j] = (any[j] & uint8_t(mask_)) != 0;
    for (int slot = 0; slot < active; ++slot) linked[receivers[slot]] = true;
  }

  const uint8_t* row(int receiver) const { return cells_ + receiver * problem.nodes; }

  // Calls visit(sender, bit) in the order of the senders.
  template <class Visit>
  void each_link(int receiver, Visit visit) const {
    each_word(receiver, [&](int first, uint64_t word) {
      for (; word; word &= word - 1) visit(first + __builtin_ctzll(word) / 8, __builtin_ctzll(word) % 8);
    });
  }

  const Problem& problem;
  Buffer<int> receivers;
  int active = 0;  // How many receivers.
  int links = 0;   // How many set bits.

 private:
  template <class Visit>
  void each_word(int receiver, Visit visit) const {
    const uint8_t* cells = row(receiver);
    const int nodes = problem.nodes, whole = nodes / 8 * 8;
    uint64_t word = 0;
    for (int j = 0; j < whole; j += 8) {
      std::memcpy(&word, cells + j, 8);
      visit(j, word & mask_);
    }
    if (whole == nodes) return;
    if (whole) {  // The row's last eight cells, less those already seen.
      std::memcpy(&word, cells + nodes - 8, 8);
      word >>= 8 * (whole + 8 - nodes);
    } else {
      std::memcpy(&word, cells, nodes);
    }
    visit(whole, word & mask_);
  }

  const uint64_t mask_;
  const uint8_t* cells_ = nullptr;
};

// A float for each relation and node, at either end of a link.
template <class Float>
struct PerNode {
  Float *receiver, *sender;
  int64_t stride;  // Between relations.
};
using Scores = PerNode<const float>;
using ScoreGrads = PerNode<float>;
