"""The arguments of `graph_attention`, as its backends take them."""

from typing import NamedTuple

from torch import Tensor

SCORES = ("additive", "gatv2", "dot")  # Their positions are the C ABI's codes.
SELF_LOOPS = ("keep", "append", "replace")
DIFFERENTIABLE = 9  # This many first operands can have a gradient.


class Operands(NamedTuple):
    """The tensors of `graph_attention`, each with its heads and channels joined in one axis."""

    query: Tensor
    key: Tensor
    value: Tensor
    score_weight: Tensor | None = None
    edge_bias: Tensor | None = None
    edge_key: Tensor | None = None
    edge_value: Tensor | None = None
    edge_attr: Tensor | None = None
    edge_scale: Tensor | None = None  # (edges, heads)
    edge_type: Tensor | None = None
    seed: Tensor | None = None


class Gradients(NamedTuple):
    """Where a backend writes each operand's gradient, or None. Those that are one tensor share it."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    score_weight: Tensor | None
    edge_bias: Tensor | None
    edge_key: Tensor | None
    edge_value: Tensor | None
    edge_attr: Tensor | None
    edge_scale: Tensor | None


class GraphOptions(NamedTuple):
    score: str
    heads: int
    by_sender: bool = False
    self_loops: str = "keep"
    slope: float = 0.2
    scale: float = 1.0
    dropout: float = 0.0


def node_counts(operands: Operands, options: GraphOptions) -> tuple[int, int, int]:
    """The numbers of senders, of receivers, and of the self loops to add."""
    senders, receivers = (
        operands.value.shape[0],
        (operands.key if options.by_sender else operands.query).shape[0],
    )
    return senders, receivers, min(senders, receivers) if options.self_loops != "keep" else 0
