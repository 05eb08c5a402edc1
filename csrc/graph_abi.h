// The C ABI of the ops on edge lists. The folders of amgn_kernels/ops mirror these structs.
#pragma once

#include "abi.h"

// Copies an edge_index to int32, and appends a self loop for each of the first `loops` nodes.
struct EdgeCopy {
  const int64_t* edge_index;  // (rows, edges), contiguous. An edge_type is one row, with `senders` types.
  int32_t* ends;              // (rows, edges + loops): senders, then receivers
  int64_t rows, edges, loops, senders, receivers;
  int64_t compare;  // Write nothing, and only find out whether `ends` is still a copy of `edge_index`.
  int64_t failed;   // The result: an index is out of range, or the comparison found a change.
};

// An edge as one of its ends sees it.
struct Neighbor {
  int32_t edge, node;
};

// The edges, grouped by the node at one of their ends.
struct Grouping {
  const int32_t *node, *other;  // (edges,): that end of each edge, and the other end
  int32_t* starts;              // (nodes + 1,): where each node's edges start in `order`
  Neighbor* order;              // (edges,): for each node, its edges in ascending order
  int64_t nodes, edges;
};

enum Score : int64_t { kAdditive, kGatv2, kDot };

// Rows of heads x channels floats.
struct Matrix {
  const float* data;
  int64_t stride;

  const float* operator[](int64_t row) const { return data + row * stride; }
};

// Pointers to what a call lacks, and to gradients that it does not need, are null. Only a Matrix has a stride.
// Inputs that are one tensor may share one gradient, which then receives the sum.
struct GraphAttention {
  Grouping senders, receivers;  // Going forward, `senders` needs `starts` and `order` only with `by_sender`.
  int64_t replaced_loops;       // Self loops among this many first edges are ignored.
  int64_t heads, key_dim, value_dim;
  Score score;
  int64_t by_sender;
  double slope, scale;
  int64_t drop_threshold;
  double keep_scale;
  const int64_t* seed;

  Matrix query, key, value;
  const float* score_weight;  // (heads, key_dim) for kGatv2, and (2, heads, key_dim) for kAdditive
  const float* edge_bias;     // (edges, heads)
  const float* edge_scale;    // (edges, heads)
  // An edge's term is its own row of these, or row edge_type[edge], or edge_attr[edge] times all rows.
  const void *edge_key, *edge_value;
  const int64_t* edge_type;  // (edges,), in range
  const float* edge_attr;    // (edges, table_rows)
  int64_t table_rows;
  int64_t edge_dtype;  // Of edge_key, edge_value and their gradients. Tables are float32.

  float* weights;  // (edges, heads): the softmax, which the forward pass writes and the backward pass reads
  float* out;      // (receivers, heads x value_dim)

  Matrix grad_out;
  const float* grad_weights;
  float *grad_query, *grad_key, *grad_value, *grad_score_weight, *grad_edge_bias;
  void *grad_edge_key, *grad_edge_value;
  float *grad_edge_attr, *grad_edge_scale;
};

// One linear layer of a Projection. Its bias, and the gradients that are not needed, are null.
struct Linear {
  int64_t outputs;
  const float *weight, *bias;  // (outputs, inputs) and (outputs,)
  float* out;                  // (rows, outputs)
  Matrix grad_out;
  float *grad_weight, *grad_bias;
};

// Up to four linear layers on the same rows.
struct Projection {
  Matrix x;
  float* grad_x;
  int64_t rows, inputs, layers;
  Linear layer[4];
};

// A dense adjacency as edges between all graphs' nodes. amgn_mark_edges fills `bits` and `edges`, and
// amgn_list_edges then fills `edge_index`.
struct Adjacency {
  const void* entries;  // (graphs, nodes, nodes), receiver then sender, contiguous
  int64_t graphs, nodes;
  int64_t is_float;       // Entries are float32, or else unsigned bytes.
  int64_t positive_only;  // A negative entry, or NaN, is no edge.
  uint64_t* bits;         // (entries / 64 + 1,)
  int64_t* edge_index;    // (2, edges)
  int64_t edges;
};

enum Part : int64_t { kOut, kTies, kGradValue, kGradRelation, kGradWeight };
enum Reduce : int64_t { kSum, kMean, kMax, kMin };

// A batch of matrices.
struct Planes {
  const float* data;
  int64_t plane_stride, row_stride;

  Matrix operator[](int64_t plane) const { return {data + plane * plane_stride, row_stride}; }
};

// One pass of graph_aggregate. Pointers to what it lacks are null.
struct GraphAggregate {
  Part part;
  Reduce reduce;
  int64_t multiply, planes, width, edges;
  Grouping own;                             // By the rows of `result`. kGradWeight has none.
  const int32_t *sender, *receiver, *type;  // (edges,), in range
  const int32_t* receiver_starts;           // For kMean: those of the grouping by receiver
  const float* edge_weight;                 // (edges,)
  Planes value, relation, grad_out, out;
  float* result;  // (planes, own.nodes, width), or (edges,) for kGradWeight
};

// One update of a hop over an edge list. The backward pass reads what the forward pass left in the `saved` buffers.
struct EdgeUpdate {
  const int64_t *edge_index, *edge_type;  // (2, edges) and (edges,)
  const int32_t* places;                  // (types + 1,): each relation's place in the group, or -1, as the last is
  int64_t nodes, edges, dim, types, relations;
  double slope;
  const float *x, *score, *proj;  // (nodes, dim), (relations, 2, dim) and (dim, dim)
  float* saved_rows;              // (2, nodes, dim): each receiver's mean of its senders, and its projection
  float* saved_scalars;           // (2, edges): the score and the weight of each edge of the group
  int32_t* saved_indices;         // (5 + 3 nodes + 6 edges,): the group's edges, sorted
  float* out;                     // (nodes, dim). Going backward, it holds out's gradient, and is left holding x's.
  float *grad_score, *grad_proj;
  int64_t failed;  // The result: an index is out of range, and nothing was written.
};

// An EdgeUpdate is made of these. Each returns 0, or 1 when memory ran out.
AMGN_EXPORT int amgn_group_edges(const Grouping*, int threads);
AMGN_EXPORT int amgn_graph_attention_forward(const GraphAttention*, int threads);
AMGN_EXPORT int amgn_graph_attention_backward(const GraphAttention*, int threads);
AMGN_EXPORT int amgn_project_forward(const Projection*, int threads);
AMGN_EXPORT int amgn_project_backward(const Projection*, int threads);
