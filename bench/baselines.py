"""What a careful user would write without this project, for one group update.

Each takes the graph once, untimed, in the form that suits it, and returns `op(nodes, score, proj)`.
The fused op gets no such preparation: it reads the bitmask on every call.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels import unpack_edges
from amgn_kernels.parity import Op

SLOPE = 0.2


def _dense(absent: Tensor, hears: Tensor, nodes: Tensor, score: Tensor, proj: Tensor) -> Tensor:
    receiver, sender = F.linear(nodes, score.flatten(0, 1)).unflatten(-1, (-1, 2)).unbind(-1)
    scores = F.leaky_relu(receiver[..., None] + sender.mT.contiguous()[:, None], SLOPE)  # (B, N, R, N)
    alpha = scores.masked_fill(absent, torch.finfo(scores.dtype).min).flatten(2).softmax(-1)
    weights = alpha.view_as(scores).sum(2) * hears
    return nodes + F.linear(weights @ nodes, proj).relu()


def _masks(edges: Tensor, relations: Sequence[int]) -> tuple[Tensor, Tensor]:
    linked = unpack_edges(edges, relations).transpose(1, 2).contiguous()
    return ~linked, linked.flatten(2).any(-1, keepdim=True)


def dense(edges: Tensor, relations: Sequence[int]) -> Op:
    """A masked softmax in eager PyTorch, with scores factorised per node."""
    return partial(_dense, *_masks(edges, relations))


@cache
def _compiled_dense() -> Op:
    return torch.compile(_dense, fullgraph=True, dynamic=False)


def compiled(edges: Tensor, relations: Sequence[int]) -> Op:
    return partial(_compiled_dense(), *_masks(edges, relations))


def _links(
    edges: Tensor, relations: Sequence[int]
) -> tuple[Tensor, Tensor, Callable[[Tensor, Tensor], Tensor]]:
    """Receivers (sorted) and senders as rows of the flattened batch, and a function for their scores."""
    graph, i, r, j = unpack_edges(edges, relations).transpose(1, 2).nonzero().unbind(1)
    receiver, sender = graph * edges.shape[1] + i, graph * edges.shape[1] + j
    halves = 2 * len(relations)
    own, other = receiver * halves + 2 * r, sender * halves + 2 * r + 1

    def link_scores(rows: Tensor, score: Tensor) -> Tensor:
        table = F.linear(rows, score.flatten(0, 1)).flatten()
        return F.leaky_relu(table.index_select(0, own) + table.index_select(0, other), SLOPE)

    return receiver, sender, link_scores


def pyg(edges: Tensor, relations: Sequence[int]) -> Op:
    """PyG's softmax and scatter on edge lists."""
    from torch_geometric.utils import scatter, softmax

    receiver, sender, link_scores = _links(edges, relations)

    def op(nodes: Tensor, score: Tensor, proj: Tensor) -> Tensor:
        rows = nodes.flatten(0, 1)
        alpha = softmax(link_scores(rows, score), receiver, num_nodes=len(rows))
        heard = scatter(rows.index_select(0, sender) * alpha[:, None], receiver, dim_size=len(rows))
        return nodes + F.linear(heard, proj).relu().view_as(nodes)

    return op


def sparse(edges: Tensor, relations: Sequence[int]) -> Op:
    """Edge lists and embedding_bag, projecting only the rows that have edges."""
    receiver, sender, link_scores = _links(edges, relations)
    active, slot, counts = receiver.unique_consecutive(return_inverse=True, return_counts=True)
    offsets = counts.cumsum(0) - counts

    def op(nodes: Tensor, score: Tensor, proj: Tensor) -> Tensor:
        rows = nodes.flatten(0, 1)
        scores = link_scores(rows, score)
        largest = scores.new_empty(len(active)).scatter_reduce_(
            0, slot, scores.detach(), "amax", include_self=False
        )
        numerators = (scores - largest.index_select(0, slot)).exp()
        alpha = numerators / torch.zeros_like(largest).index_add_(0, slot, numerators).index_select(0, slot)
        heard = F.embedding_bag(sender, rows, offsets, mode="sum", per_sample_weights=alpha)
        return rows.index_add(0, active, F.linear(heard, proj).relu_()).view_as(nodes)

    return op


BASELINES = {"dense": dense, "compiled": compiled, "pyg": pyg, "sparse": sparse}


def bytes_needed(name: str, edges: Tensor, dim: int, item_size: int) -> int:
    """A generous guess at a baseline's peak for one hop with backward."""
    links = int(unpack_edges(edges, range(6)).sum())
    if name == "pyg":
        return links * (dim * item_size * 2 + 100)
    return links * 120 if name == "sparse" else edges.numel() * 2 * item_size * 12
