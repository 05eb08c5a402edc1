"""The layouts of `relation_attention`'s results, which every backend and the tracing stand-ins share."""

from torch import Tensor


def row_strides(tensor: Tensor) -> tuple[int, ...]:
    """(graph, head, relation, node) strides of a (B, H, N, D) or (B, H, R, N, D) tensor."""
    strides = tensor.stride()
    return *strides[:2], strides[2] if tensor.ndim == 5 else 0, strides[-2]


def new_attention_output(values: Tensor) -> Tensor:
    """(B, H, N, D), stored as (B, N, H, D) so that joining the heads is free."""
    graphs, heads, *_, nodes, dim = values.shape
    return values.new_empty(graphs, nodes, heads, dim).transpose(1, 2)


def new_attention_grads(score: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values' gradient is stored with its nodes outermost, as a linear layer makes values."""
    graphs, *planes, nodes, dim = values.shape
    grad_values = values.new_empty(graphs, nodes, *reversed(planes), dim)
    return score.new_empty(score.shape), score.new_empty(score.shape), grad_values.transpose(1, -2)
