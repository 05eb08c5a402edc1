"""The forward pass in Triton, in two designs that the tile table chooses between.

    out[i] = nodes[i] + ReLU(proj_weight @ sum over links (r, j) of softmax_i(scores) * nodes[j])

`update_forward` gives a program one tile of a graph's rows, so that a small batch fills the GPU, and takes a
launch for each update. `hop_forward` gives a program a whole graph, and runs all the updates in one launch.
"""

import triton
import triton.language as tl

from amgn_kernels.ops.hop.triton.group import RUN_TIME, place, score_table, softmax
from amgn_kernels.ops.relation_attention.triton.links import load_cells, load_rows, store_rows, sum_over_nodes


@triton.jit
def _aggregate(
    weights: tl.tensor,
    nodes: tl.tensor,
    senders: tl.tensor,
    d: tl.tensor,
    D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Features `d` of each receiver's weighted mean, in the nodes' dtype."""
    values = load_rows(nodes, tl.arange(0, senders.shape[0]), senders, D, d, D)
    return sum_over_nodes(weights.to(values.dtype), values, PRECISION).to(values.dtype)


@triton.jit
def _project(
    aggregated: tl.tensor,
    slots: tl.tensor,
    active: tl.tensor,
    proj_weight: tl.tensor,
    o: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Features `o` of the projection of some scratch rows."""
    projected = tl.zeros((slots.shape[0], o.shape[0]), tl.float32)
    for k in range(0, D, BLOCK_K):
        d = k + tl.arange(0, BLOCK_K)
        part = load_rows(aggregated, slots, active, WIDTH, d, WIDTH)
        weight = load_rows(proj_weight, o, o < D, D, d, D)
        projected = tl.dot(part, weight.T, projected, input_precision=PRECISION)
    return projected


@triton.jit
def _add_relu(
    projected: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    relu_mask: tl.tensor,
    rows: tl.tensor,
    keep: tl.tensor,
    o: tl.tensor,
    D: tl.constexpr,
    TRAINING: tl.constexpr,
) -> None:
    quiet = projected <= 0  # False for NaN, which must reach the loss.
    store_rows(out, rows, keep, D, o, D, residual + tl.where(quiet, 0.0, projected))
    if TRAINING:
        store_rows(relu_mask, rows, keep, D, o, D, ~quiet)


@triton.jit(do_not_specialize=RUN_TIME)
def update_forward(
    nodes: tl.tensor,
    edges: tl.tensor,
    score_weight: tl.tensor,
    proj_weight: tl.tensor,
    out: tl.tensor,
    relu_mask: tl.tensor,
    aggregated: tl.tensor,
    N: tl.tensor,
    R: tl.tensor,
    relations: tl.tensor,
    group: tl.tensor,
    slope: tl.tensor,
    TRAINING: tl.constexpr,
    RESIDENT: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The aggregate stays in registers if RESIDENT, and otherwise passes through `aggregated`."""
    N = N // ALIGN * ALIGN
    graph, tile = place(N, BLOCK_M)
    rows, columns = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, NODES)
    nodes, out, relu_mask = nodes + graph * N * D, out + graph * N * D, relu_mask + graph * N * D
    aggregated += graph * N * WIDTH
    cells = load_cells(edges + graph * N * N, rows, columns, N, False) & group.to(tl.uint8)
    active = tl.max(cells, 1) != 0

    if tl.max(active.to(tl.int32)) == 0:
        for first in tl.range(0, D, 128, loop_unroll_factor=3):
            d = first + tl.arange(0, 128)
            store_rows(out, rows, rows < N, D, d, D, load_rows(nodes, rows, rows < N, D, d, D))
        return

    senders = tl.max(cells, 0) != 0
    needed = senders | ((columns // BLOCK_M == tile) & (columns < N))
    table = score_table(nodes, score_weight, needed, R, D, BLOCK_K, PRECISION)
    weights = softmax(cells, table, rows, relations, R, slope)[0]

    if RESIDENT:
        chunks = ()
        for k in tl.static_range(0, D, BLOCK_K):
            chunks += (_aggregate(weights, nodes, senders, k + tl.arange(0, BLOCK_K), D, PRECISION),)  # type: ignore[assignment]
    else:
        for k in range(0, D, BLOCK_K):
            d = k + tl.arange(0, BLOCK_K)
            store_rows(
                aggregated,
                rows,
                active,
                WIDTH,
                d,
                WIDTH,
                _aggregate(weights, nodes, senders, d, D, PRECISION),
            )
        tl.debug_barrier()

    for first in range(0, D, BLOCK_N):
        o = first + tl.arange(0, BLOCK_N)
        residual = load_rows(nodes, rows, rows < N, D, o, D)
        if RESIDENT:
            projected = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for k in tl.static_range(0, D, BLOCK_K):
                weight = load_rows(proj_weight, o, o < D, D, k + tl.arange(0, BLOCK_K), D)
                projected = tl.dot(chunks[k // BLOCK_K], weight.T, projected, input_precision=PRECISION)
        else:
            projected = _project(aggregated, rows, active, proj_weight, o, D, WIDTH, PRECISION, BLOCK_K)
        projected = tl.where(active[:, None], projected, 0.0)  # A zero weight times a sender's NaN is NaN.
        _add_relu(projected, residual, out, relu_mask, rows, rows < N, o, D, TRAINING)


@triton.jit
def _pick(options: tl.tuple, u: tl.tensor) -> tl.tensor:
    """options[u], for an index that is known only at run time. One loop body then serves every update."""
    chosen = options[0]
    for index in tl.static_range(1, len(options)):
        if u == index:
            chosen = options[index]
    return chosen


@triton.jit
def _linked(
    edges: tl.tensor, group: tl.tensor, N: tl.tensor, NODES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """(NODES,) twice: whether each node receives, and whether it sends."""
    everyone = tl.arange(0, NODES)
    incoming, outgoing = tl.zeros((NODES, 32), tl.uint8), tl.zeros((NODES, 32), tl.uint8)
    for first in range(0, N, 32):
        some = first + tl.arange(0, 32)
        incoming |= load_cells(edges, everyone, some, N, False)
        outgoing |= load_cells(edges, everyone, some, N, True)
    return tl.max(incoming & group, 1) != 0, tl.max(outgoing & group, 1) != 0


@triton.jit
def _receivers(rank: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """The node in each slot, where `rank` counts the receivers up to each node. Spare slots get NODES."""
    return tl.sum((rank[None, :] <= slots[:, None]).to(tl.int32), 1)


@triton.jit(do_not_specialize=RUN_TIME)
def hop_forward(
    nodes: tl.tensor,
    edges: tl.tensor,
    score_weights: tl.tuple,
    proj_weights: tl.tuple,
    outs: tl.tuple,
    relu_masks: tl.tuple,
    aggregated: tl.tensor,
    N: tl.tensor,
    slope: tl.tensor,
    GROUPS: tl.constexpr,
    TRAINING: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The graph is copied once, and each update then changes its receivers' rows in place.

    Those rows are packed into tiles, so a graph with up to BLOCK_M receivers takes one. `outs` has each
    update's result: all one tensor for inference, and in training a new copy each. GROUPS has three numbers
    for each update: R, the packed relations, and their mask.
    """
    N = N // ALIGN * ALIGN
    graph = tl.program_id(0).to(tl.int64)
    start, columns = graph * N * D, tl.arange(0, NODES)
    state, edges, aggregated = nodes + start, edges + graph * N * N, aggregated + graph * N * WIDTH

    # Hoisting addresses out of these loops would spill registers.
    for u in tl.range(len(outs), disable_licm=True):
        R, relations, group = 0, 0, 0
        for index in tl.static_range(len(outs)):
            if u == index:
                R, relations, group = GROUPS[3 * index], GROUPS[3 * index + 1], GROUPS[3 * index + 2]
        mask = tl.cast(group, tl.uint8)
        out, relu_mask = _pick(outs, u) + start, _pick(relu_masks, u) + start
        if (u == 0) | TRAINING:
            for first in range(0, N * D, 4096):
                at = first + tl.arange(0, 4096)
                tl.store(out + at, tl.load(state + at, at < N * D), at < N * D)

        receives, sends = _linked(edges, mask, N, NODES)
        rank, count = tl.cumsum(receives.to(tl.int32), 0), tl.sum(receives.to(tl.int32))
        table = score_table(state, _pick(score_weights, u), receives | sends, R, D, BLOCK_K, PRECISION)
        for first in tl.range(0, count, BLOCK_M, disable_licm=True):
            slots = first + tl.arange(0, BLOCK_M)
            rows = _receivers(rank, slots)
            weights = softmax(
                load_cells(edges, rows, columns, N, False) & mask, table, rows, relations, R, slope
            )[0]
            for k in range(0, D, BLOCK_K):
                d = k + tl.arange(0, BLOCK_K)
                store_rows(
                    aggregated,
                    slots,
                    slots < count,
                    WIDTH,
                    d,
                    WIDTH,
                    _aggregate(weights, state, sends, d, D, PRECISION),
                )
        tl.debug_barrier()  # Every sender has been read, and the copy is whole.

        proj_weight = _pick(proj_weights, u)
        for first in tl.range(0, count, BLOCK_M, disable_licm=True):
            slots = first + tl.arange(0, BLOCK_M)
            rows, active = _receivers(rank, slots), slots < count
            for n in range(0, D, BLOCK_N):
                o = n + tl.arange(0, BLOCK_N)
                residual = load_rows(state, rows, active, D, o, D)
                projected = _project(aggregated, slots, active, proj_weight, o, D, WIDTH, PRECISION, BLOCK_K)
                _add_relu(projected, residual, out, relu_mask, rows, active, o, D, TRAINING)
        tl.debug_barrier()
        state = out
