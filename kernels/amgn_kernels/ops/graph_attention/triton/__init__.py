"""The host side of graph_attention in Triton. Nothing here waits for the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from amgn_kernels.backends.triton.launch import launch
from amgn_kernels.backends.triton.tiles import Tile
from amgn_kernels.ops.dropout import drop_threshold, keep_scale
from amgn_kernels.ops.graph_attention.arguments import Gradients, GraphOptions, Operands
from amgn_kernels.ops.graph_attention.reference import with_self_loops
from amgn_kernels.ops.graph_attention.sorted_edges import RECEIVER, SENDER, SortedEdges, range_error
from amgn_kernels.ops.graph_attention.triton import kernels
from amgn_kernels.runtime.arguments import unit_stride
from amgn_kernels.runtime.torch_private import assert_async, version

WINDOW = 256  # The most edges of one node that a program walks.
MIN_CHUNK = 16_384  # Edges whose terms' gradients exist at once, unless there are more nodes than that.

_TILE = Tile(0, 0, 0, warps=4, stages=1)
_ELEMENTS = 1024  # In one program's tile.
_LANES = 8  # A node's edges that are read at once.


def _block(size: int, most: int) -> int:
    return min(1 << (size - 1).bit_length(), most)


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _in_range(name: str, indices: Tensor, count: int) -> Tensor:
    """The indices as int32, clamped, so that no kernel reads out of bounds before the error is seen."""
    if not indices.is_cuda and indices.numel() and (error := range_error(name, indices, count)):
        raise error
    clamped = indices.long().clamp(0, count - 1)
    assert_async((clamped == indices).all(), f"{name} must lie in 0..{count - 1}")
    return clamped.int()


class Grouping(NamedTuple):
    starts: Tensor  # (nodes + 1,): where each node's edges start in `order`
    order: Tensor  # (edges,)
    node: Tensor  # (edges,): the node of each edge


def _group(node: Tensor, nodes: int) -> Grouping:
    ascending, order = node.sort(stable=True)
    bounds = torch.arange(nodes + 1, dtype=node.dtype, device=node.device)
    return Grouping(torch.searchsorted(ascending, bounds, out_int32=True), order.int(), node)


class Edges(SortedEdges):
    def __init__(self, edge_index: Tensor, senders: int, receivers: int, loops: int) -> None:
        super().__init__(edge_index, senders, receivers, loops)
        given = [
            _in_range("the senders in edge_index", edge_index[SENDER], senders),
            _in_range("the receivers in edge_index", edge_index[RECEIVER], receivers),
        ]
        self.ends = with_self_loops(torch.stack(given), loops)
        self._version = version(edge_index)
        self._groups: dict[int, Grouping] = {}

    def is_copy_of(self, edge_index: Tensor) -> bool:
        kept = self.ends[:, : edge_index.shape[1]]
        if not edge_index.is_cuda:
            return bool((kept == edge_index).all())
        if self._version is None or self._version != version(edge_index):
            return False
        # A write through `.data` leaves the version as it was, and the host cannot see it without waiting.
        assert_async((kept == edge_index).all(), "edge_index was changed through .data or outside torch")
        return True

    def grouping(self, end: int) -> Grouping:
        if end not in self._groups:
            self._groups[end] = _group(self.ends[end], self.nodes[end])
        return self._groups[end]


class PackedEdges(Edges):
    """Edges that were sorted by an operator of their own, as they are under torch.compile."""

    def __init__(self, packed: Tensor, edge_index: Tensor, senders: int, receivers: int, loops: int) -> None:
        SortedEdges.__init__(self, edge_index, senders, receivers, loops)
        ends, *parts = packed.split([2 * self.count, senders + 1, self.count, receivers + 1, self.count])
        self.ends = ends.view(2, self.count)
        self._groups = {
            end: Grouping(parts[2 * end], parts[2 * end + 1], self.ends[end]) for end in (SENDER, RECEIVER)
        }


def pack(edges: Edges) -> Tensor:
    """What `PackedEdges` reads."""
    return torch.cat([edges.ends.flatten(), *edges.grouping(SENDER)[:2], *edges.grouping(RECEIVER)[:2]])


class End(NamedTuple):
    """The rows of a matrix at one end of the edges."""

    matrix: Tensor | None = None
    stride: int = 0
    node: Tensor | None = None


def _end(matrix: Tensor, node: Tensor) -> End:
    matrix = unit_stride(matrix)
    return End(matrix, matrix.stride(0), node)


class Term(NamedTuple):
    table: Tensor | None = None
    types: Tensor | None = None
    attr: Tensor | None = None

    @property
    def edge_dim(self) -> int:
        return 0 if self.attr is None else self.attr.shape[1]


_NO_END, _NO_TERM = End(), Term()


def _contiguous(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.contiguous()


def _reduce(
    kind: Any,
    out: Tensor,
    grouping: Grouping,
    scalars: Tensor,
    *,
    own: End = _NO_END,
    other: End = _NO_END,
    term: Term = _NO_TERM,
    weight: Tensor | None = None,
    slope: float = 0.0,
    add: bool = False,
) -> Tensor:
    """Fill, or add to, the (nodes, width) `out`. kernels.reduce_edges has the formulas."""
    (nodes, width), (edges, heads) = out.shape, scalars.shape
    block_w = _block(width, _ELEMENTS // _LANES)
    block_n, windows = _ELEMENTS // _LANES // block_w, _blocks(edges, WINDOW)
    spare = scalars.new_empty(windows, width) if windows > 1 else None
    arguments = out, spare, *grouping, scalars, *own[:2], *other, *term, weight, nodes, edges, slope
    sizes = heads, width // heads, term.edge_dim, WINDOW, block_n, _LANES, block_w
    for is_spare in (False,) if spare is None else (True, False):
        grid = _blocks(windows if is_spare else nodes, block_n), _blocks(width, block_w)
        launch(kernels.reduce_edges, grid, _TILE, *arguments, kind, is_spare, add and not is_spare, *sizes)
    return out


class _Passes:
    """The "owner" of an edge is the end whose softmax it joins. Queries belong to the owners."""

    def __init__(self, operands: Operands, edges: Edges, options: GraphOptions) -> None:
        self.edges, self.options, self.heads = edges, options, options.heads
        self.owners, self.others = (SENDER, RECEIVER) if options.by_sender else (RECEIVER, SENDER)
        self.ends = edges.ends.unbind()
        self.query, self.key = (
            _end(operands.query, self.ends[self.owners]),
            _end(operands.key, self.ends[self.others]),
        )
        self.value = _end(operands.value, self.ends[SENDER])
        self.weight, self.bias = _contiguous(operands.score_weight), _contiguous(operands.edge_bias)

        tables, types = (operands.edge_key, operands.edge_value), operands.edge_type
        if types is not None:
            types = _in_range("edge_type", types, next(len(table) for table in tables if table is not None))
        attr = _contiguous(operands.edge_attr)
        self.key_term, self.value_term = (
            _NO_TERM if table is None else Term(table.contiguous(), types, attr) for table in tables
        )
        self.rescaling = operands.seed, _contiguous(operands.edge_scale)
        self.dropout = edges.count, drop_threshold(options.dropout), keep_scale(options.dropout)

        halves: list[Tensor | None] = [None, None]
        if options.score == "additive":
            halves = [self._node_scores(nodes, side) for side, nodes in enumerate(operands[:2])]
        self.additive = *halves, self.query.node, self.key.node, self.bias

    def _node_scores(self, nodes: Any, side: int) -> Tensor:
        if self.weight is None:
            return nodes.contiguous()
        return (nodes * self.weight.view(2, -1)[side].float()).unflatten(1, (self.heads, -1)).sum(2)

    def new(self, rows: int, width: int | None = None) -> Tensor:
        return self.edges.ends.new_empty(rows, width or self.heads, dtype=torch.float32)

    def new_coefficients(self) -> Tensor | None:
        return None if all(tensor is None for tensor in self.rescaling) else self.new(self.edges.count)

    def each_scalar(self, kernel: Any, *arguments: Any) -> None:
        launch(
            kernel,
            (_blocks(self.edges.count * self.heads, _ELEMENTS),),
            _TILE,
            *arguments,
            self.heads,
            _ELEMENTS,
        )

    def products(self, out: Tensor, own: Any, other: End, term: Term, weight: Tensor | None = None) -> None:
        dim = own.matrix.shape[1] // self.heads
        block_c = _block(dim, 64)
        block_e = _ELEMENTS // block_c
        arguments = out, *own, *other, *term, weight, self.edges.count, self.options.slope
        grid = (_blocks(self.edges.count, block_e) * self.heads,)
        launch(
            kernels.edge_products, grid, _TILE, *arguments, self.heads, dim, term.edge_dim, block_e, block_c
        )

    def per_node(self, kind: Any, end: int, scalars: Tensor, own: End = _NO_END) -> Tensor:
        return _reduce(kind, self.new(self.edges.nodes[end]), self.edges.grouping(end), scalars, own=own)


def graph_forward(operands: Operands, edges: Any, options: GraphOptions) -> tuple[Tensor, Tensor]:
    """The (receivers, width) result and the (edges, heads) weights."""
    p = _Passes(operands, edges, options)
    weights, coefficients = p.new(edges.count), p.new_coefficients()
    if options.score != "additive":
        p.products(weights, p.query, p.key, p.key_term, p.weight)
    replaced = edges.count - edges.loops if options.self_loops == "replace" else 0
    p.each_scalar(
        kernels.finish_scores, weights, *p.additive, edges.count, replaced, options.slope, options.scale
    )
    largest = p.per_node(kernels.MAX, p.owners, weights)
    total = p.per_node(kernels.EXP_SUM, p.owners, weights, End(largest, options.heads))
    p.each_scalar(
        kernels.normalize, weights, coefficients, largest, total, p.query.node, *p.rescaling, *p.dropout
    )

    out = operands.value.new_empty(edges.nodes[RECEIVER], operands.value.shape[1])
    scalars = weights if coefficients is None else coefficients
    _reduce(kernels.WEIGHTED_SUM, out, edges.grouping(RECEIVER), scalars, other=p.value, term=p.value_term)
    return out, weights


def graph_backward(
    grad_out: Tensor,
    grad_weights: Tensor | None,
    weights: Tensor,
    operands: Operands,
    edges: Any,
    options: GraphOptions,
    grads: Gradients,
) -> None:
    """Fill `grads`."""
    p, weights = _Passes(operands, edges, options), weights.contiguous()
    upstream, scores, coefficients = (
        _end(grad_out, p.ends[RECEIVER]),
        p.new(edges.count),
        p.new_coefficients(),
    )
    p.products(scores, upstream, p.value, p.value_term)
    p.each_scalar(
        kernels.weigh_gradients,
        scores,
        coefficients,
        weights,
        _contiguous(grad_weights),
        *p.rescaling,
        *p.dropout,
    )
    total = p.per_node(kernels.SUM, p.owners, scores)
    constants = edges.count, options.slope, options.scale
    p.each_scalar(kernels.score_gradients, scores, grads.edge_bias, weights, total, *p.additive, *constants)

    coefficients = weights if coefficients is None else coefficients
    if grads.value is not None:
        _reduce(kernels.WEIGHTED_SUM, grads.value, edges.grouping(SENDER), coefficients, other=upstream)
    (_additive_gradients if options.score == "additive" else _vector_gradients)(p, scores, grads)

    key_part = scores, *p.query, *p.key, *p.key_term, p.weight
    value_part = coefficients, *upstream, *_NO_END, *_NO_TERM, None
    if grads.edge_attr is not None:
        grads.edge_attr.zero_()
    if operands.edge_key is operands.edge_value and grads.edge_key is grads.edge_value:
        _term_gradients(p, p.key_term, [key_part, value_part], grads.edge_key, grads.edge_attr)
    else:
        _term_gradients(p, p.key_term, [key_part], grads.edge_key, grads.edge_attr)
        _term_gradients(p, p.value_term, [value_part], grads.edge_value, grads.edge_attr)


def _sides(p: _Passes, grads: Gradients) -> list[tuple[int, Any, End, Tensor | None, bool]]:
    """For queries and keys: their end, rows, counterparts and gradient, and whether to add to it."""
    return [
        (p.owners, p.query, p.key, grads.query, grads.query is grads.value),
        (p.others, p.key, p.query, grads.key, grads.key is grads.value or grads.key is grads.query),
    ]


def _additive_gradients(p: _Passes, scores: Tensor, grads: Gradients) -> None:
    for side, (end, own, _, grad, add) in enumerate(_sides(p, grads)):
        if grad is None and grads.score_weight is None:
            continue
        sums = p.per_node(kernels.SUM, end, scores)[:, :, None]
        if grads.score_weight is not None:
            products = sums * own.matrix.unflatten(1, (p.heads, -1))
            torch.sum(products, 0, out=grads.score_weight.view(2, p.heads, -1)[side])
        if grad is not None:
            part = (sums if p.weight is None else sums * p.weight.view(2, p.heads, -1)[side]).flatten(1)
            grad.add_(part) if add else grad.copy_(part)


def _vector_gradients(p: _Passes, scores: Tensor, grads: Gradients) -> None:
    gatv2: dict[str, Any] = {"term": p.key_term, "weight": p.weight, "slope": p.options.slope}
    for end, own, other, grad, add in _sides(p, grads):
        if grad is None:
            continue
        if p.weight is not None:
            _reduce(
                kernels.GATV2_INPUT,
                grad,
                p.edges.grouping(end),
                scores,
                own=own,
                other=other,
                add=add,
                **gatv2,
            )
        else:
            term = p.key_term if end == p.owners else _NO_TERM
            _reduce(
                kernels.WEIGHTED_SUM, grad, p.edges.grouping(end), scores, other=other, term=term, add=add
            )
    if grads.score_weight is not None:
        parts = p.new(p.edges.nodes[p.owners], grads.score_weight.numel())
        _reduce(
            kernels.GATV2_WEIGHT, parts, p.edges.grouping(p.owners), scores, own=p.query, other=p.key, **gatv2
        )
        torch.sum(parts, 0, out=grads.score_weight.view(-1))


def _term_gradients(
    p: _Passes, term: Term, parts: list[tuple[Any, ...]], grad_table: Tensor | None, grad_attr: Tensor | None
) -> None:
    """Sum the `parts` of each edge's gradient, a chunk of edges at a time, into the term's inputs."""
    if term.table is None or (grad_table is None and grad_attr is None):
        return
    edges, width = p.edges.count, term.table.shape[1]
    per_edge = term.types is None and term.attr is None
    chunk = edges if per_edge else max(MIN_CHUNK, *p.edges.nodes, len(term.table))
    block_w = _block(width, 128)
    block_e = _ELEMENTS // block_w
    sizes = p.heads, width // p.heads, term.edge_dim, block_e, block_w
    for first in range(0, edges, chunk):
        count, span = min(chunk, edges - first), slice(first, first + chunk)
        rows: Any = grad_table if per_edge else p.new(count, width)
        grid = _blocks(count, block_e), _blocks(width, block_w)
        for number, part in enumerate(parts):
            launch(
                kernels.term_gradients,
                grid,
                _TILE,
                rows,
                *part,
                first,
                count,
                p.options.slope,
                number > 0,
                *sizes,
            )
        if term.types is not None and grad_table is not None:
            by_type, each = _group(term.types[span], len(grad_table)), torch.arange(count, device=rows.device)
            _reduce(
                kernels.WEIGHTED_SUM,
                grad_table,
                by_type,
                rows.new_ones(count, 1),
                other=_end(rows, each),
                add=first > 0,
            )
        if term.attr is not None and grad_table is not None:
            grad_table.addmm_(term.attr[span].float().T, rows, beta=first > 0)
        if grad_attr is not None:
            grad_attr[span].addmm_(rows, term.table.float().T)
