"""The GeneralizedRelationalConv of NBFNet, ULTRA and GFM-RAG.

It has two paths, which disagree, and each call keeps what its own path gave. Its kernel, `rspmm`, sums into
the first row of edge_index. PyG's path, for "rotate" and for edge weights that need gradients, sums into the
second. Both count degrees in the second.
"""

import builtins
import copy
import inspect
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from amgn_kernels.adapters.common import Forward, NotCovered, add_to, check_features, own_forward
from amgn_kernels.adapters.message_passing import check_call, check_messages, edge_types
from amgn_kernels.adapters.probe import agrees, edges_with_a_hub, features, probing, trials
from amgn_kernels.adapters.settings import Family, check_unchanged, own_code
from amgn_kernels.ops.graph_aggregate.arguments import AggregateOptions, Operands
from amgn_kernels.ops.graph_aggregate.op import aggregate
from amgn_kernels.ops.graph_attention.checks import plain
from amgn_kernels.ops.numbering import occurrences

FAMILY = Family(
    "NBFNet's and ULTRA's layer",
    (
        "input_dim",
        "num_relation",
        "message_func",
        "aggregate_func",
        "dependent",
        "eps",
        "node_dim",
        "message",
        "aggregate",
        "message_and_aggregate",
        "decomposed_layers",
    ),
    calls=("relation", "relation_linear", "relation_projection", "linear", "layer_norm", "activation"),
)

_PARAMETERS = ["input", "query", "boundary", "edge_index", "edge_type", "size", "edge_weight"]
_KERNEL = "generalized_rspmm"
_BATCH, _TYPES = 2, 3


def recognises(layer: nn.Module) -> bool:
    return any(kind.__name__ == "GeneralizedRelationalConv" for kind in type(layer).__mro__)


def select(layer: Any) -> Forward:
    if list(inspect.signature(own_forward(layer)).parameters) != _PARAMETERS or "forward" in vars(layer):
        raise NotCovered("its forward() is neither NBFNet's nor ULTRA's")
    if any(
        "rspmm" in "".join(code.co_names)
        for code in own_code(layer)
        if code.co_name != "message_and_aggregate"
    ):
        raise NotCovered("it loads its kernel in another place, so checking it could start a compiler")
    check_messages(layer)
    # The model hands over its relations on each step, with a history that cannot be copied.
    bare = copy.copy(layer)
    if "relation" in vars(bare):
        bare.relation = None
    with probing(bare, torch.float64, FAMILY) as twin:
        _prepare(twin)
        paths = [learned for learned in (False, True) if _is_covered(twin, learned)]
        if not paths:
            raise NotCovered(f"{twin.message_func!r} with {twin.aggregate_func!r} is not covered")
        if all(
            agrees(twin, forward, *_probe(twin, *trial, learned))
            for trial in trials(6.0)
            for learned in paths
        ):
            return forward
    raise NotCovered(f"it computes something other than {FAMILY.title}")


def _rspmm(
    edge_index: Tensor,
    edge_type: Tensor,
    edge_weight: Tensor,
    relation: Tensor,
    input: Tensor,
    sum: str = "add",
    mul: str = "mul",
) -> Tensor:
    """What that kernel computes, so that a probe need not compile it."""
    options = AggregateOptions(len(input), mul == "mul", "sum" if sum == "add" else sum, True, False)
    return _reduce(
        Operands(input[None], relation[None], edge_weight), edge_index, edge_type, options, "reference"
    )[0]


def _prepare(twin: Any) -> None:
    """Give a probe's copy relations, a stand-in for its kernel, and the names that PyG had before 2.3."""
    if getattr(twin, "project_relations", False) and not twin.dependent:
        twin.relation = nn.Parameter(torch.randn(_BATCH, _TYPES, twin.input_dim, dtype=torch.float64))

    def load(name: str, scope: Any = None, own: Any = None, names: Any = (), level: int = 0) -> Any:
        if _KERNEL in (names or ()):
            return SimpleNamespace(**{_KERNEL: _rspmm})
        if "rspmm" in name + "".join(names or ()):
            raise NotCovered("it loads its kernel in another way, so checking it could start a compiler")
        return __import__(name, scope, own, names, level)

    method = type(twin).message_and_aggregate
    scope = method.__globals__ | {"__builtins__": vars(builtins) | {"__import__": load}, _KERNEL: _rspmm}
    own = FunctionType(method.__code__, scope, None, method.__defaults__, method.__closure__)
    twin.message_and_aggregate = MethodType(own, twin)
    if not hasattr(twin, "__check_input__"):
        for name in ("check_input", "collect", "fused_user_args"):
            setattr(twin, f"__{name}__", getattr(twin, f"_{name}"))
    if not hasattr(twin.inspector, "distribute"):
        twin.inspector.distribute = twin.inspector.collect_param_data


def _probe(layer: Any, nodes: int, scale: float, learned: bool) -> tuple[Any, ...]:
    """A call's arguments, in which some messages tie."""
    x, boundary = features(2, _BATCH, nodes, layer.input_dim, scale=scale)
    edge_index = edges_with_a_hub(nodes)
    types = _TYPES if isinstance(getattr(layer, "relation", None), Tensor) else layer.num_relation
    # Integers get no gradient, so they take the kernel's path.
    weight = torch.randint(-1, 4, edge_index.shape[1:])
    query = torch.randn(_BATCH, layer.query_input_dim, dtype=torch.float64)
    edges = (
        edge_index,
        torch.randint(types, weight.shape),
        (nodes, nodes),
        weight.double() if learned else weight,
    )
    return x.relu() if scale == 1 else x, query, boundary, *edges


def _on_pygs_path(layer: Any, learned: bool) -> bool:
    """PyG gives any subclass a generated `propagate`, which has only that path."""
    return (
        learned or layer.message_func == "rotate" or type(layer).propagate.__module__.endswith("_propagate")
    )


def _is_covered(layer: Any, learned: bool) -> bool:
    """On PyG's path, which of several equal maxima gets the gradient depends on the scatter library."""
    reductions = ("sum", "mean") if _on_pygs_path(layer, learned) else ("sum", "mean", "max", "pna")
    return layer.aggregate_func in reductions and layer.message_func in ("distmult", "transe", "rotate")


def _reduce(
    operands: Operands, edge_index: Tensor, edge_type: Tensor, options: AggregateOptions, backend: str
) -> Tensor:
    """`aggregate`, in which a maximum or minimum over no edge loses to any number, as the kernel's does."""
    out = aggregate(operands, edge_index, edge_type, options, backend)
    if not options.is_extreme:
        return out
    lonely = occurrences(edge_index[options.ends[1]].long(), options.receivers)[:, None] == 0
    return out.masked_fill(lonely, -torch.inf if options.reduce == "max" else torch.inf)


def _relations(layer: Any, query: Tensor) -> Tensor:
    """(batch, types, width)."""
    if layer.dependent:
        return layer.relation_linear(query).view(len(query), layer.num_relation, layer.input_dim)
    if getattr(layer, "project_relations", False):
        return layer.relation_projection(layer.relation)
    return layer.relation.weight.expand(len(query), -1, -1)


def forward(
    layer: Any,
    backend: str,
    /,
    input: Any,
    query: Tensor,
    boundary: Any,
    edge_index: Any,
    edge_type: Any,
    size: Any,
    edge_weight: Tensor | None = None,
) -> Tensor:
    """Pickles of fused models name this function."""
    for x in (input, boundary):
        check_features(x, backend, 3, op="graph_aggregate")
    check_call(layer, edge_index)
    check_unchanged(layer)
    nodes, learned = input.shape[1], edge_weight is not None and edge_weight.requires_grad
    if not _is_covered(layer, learned):
        raise NotCovered(f"its edge weights need gradients, and it aggregates by {layer.aggregate_func!r}")
    if (
        boundary.shape != input.shape
        or len(query) != len(input)
        or (size is not None and tuple(size) != (nodes, nodes))
    ):
        raise NotCovered("its boundary, query or size does not fit its input")
    edge_index, how = plain(edge_index), layer.aggregate_func
    edge_type, relation = edge_types(edge_type, edge_index), _relations(layer, query)
    options = AggregateOptions(
        nodes, layer.message_func != "transe", "sum", not _on_pygs_path(layer, learned), False
    )

    def reduce(value: Tensor, rows: Tensor, kind: str = "sum") -> Tensor:
        return _reduce(
            Operands(value, rows, edge_weight), edge_index, edge_type, options._replace(reduce=kind), backend
        )

    if how == "max":
        return layer.update(torch.max(reduce(input, relation, "max"), boundary), input)
    if layer.message_func == "rotate":  # A complex product is two real ones.
        real, imaginary = relation.chunk(2, -1)
        total = reduce(input, torch.cat([real, real], -1))
        total = (
            total
            + reduce(input.roll(input.shape[2] // 2, -1), torch.cat([-imaginary, imaginary], -1))
            + boundary
        )
    else:
        total = add_to(reduce(input, relation), boundary)
    if how == "sum":
        return layer.update(total, input)
    degree = (occurrences(edge_index[1].long(), nodes)[:, None] + 1).to(torch.get_default_dtype())
    mean = total / degree
    if how == "mean":
        return layer.update(mean, input)
    variance = (reduce(input.square(), relation.square()) + boundary.square()) / degree - mean.square()
    largest, least = (
        torch.max(reduce(input, relation, "max"), boundary),
        torch.min(reduce(input, relation, "min"), boundary),
    )
    summaries = torch.stack([mean, largest, least, variance.clamp(min=layer.eps).sqrt()], -1).flatten(2)
    scale = degree.log() / degree.log().mean()
    scaled = summaries, summaries * scale, summaries * (1 / scale.clamp(min=1e-2))
    return layer.update(torch.stack(scaled, -1).flatten(2), input)
