"""Seeded inputs for the ops on edge lists, and their comparison with the reference."""

import pytest
import torch

from amgn_kernels import graph_aggregate, graph_attention, parity

graph_targets = pytest.mark.parametrize("backend_name", ["cpp-portable", "cpp-avx2", "cpp-avx512", "triton"])
main_targets = pytest.mark.parametrize("backend_name", ["cpp", "triton"])

SCORES = ("scalars", "additive", "gatv2", "dot")
TERMS = (None, "per edge", "by type", "by features")


def random_edge_index(senders, receivers, edges):
    """In no order, with repeats and self loops, and with nodes that have no edge."""
    ends = [
        torch.randperm(nodes)[torch.randint(nodes - nodes // 4, (edges,))] for nodes in (senders, receivers)
    ]
    return torch.stack(ends)


def graph_inputs(
    edge_index,
    senders,
    receivers,
    score="dot",
    heads=2,
    dim=3,
    value_dim=None,
    terms=None,
    shared=False,
    extras=False,
    learned_scale=None,
    **options,
):
    """The differentiable arguments, and the rest. With `shared`, keys are values, with the same terms."""
    value_dim = dim if shared else value_dim or dim
    by_sender = options.get("normalize") == "sender"
    edges = edge_index.shape[1] + min(senders, receivers) * (options.get("self_loops", "keep") != "keep")
    channels = () if score == "scalars" else (dim,)
    shapes = {
        "query": (senders if by_sender else receivers, heads, *channels),
        "value": (senders, heads, value_dim),
    }
    if not shared or score == "scalars" or (by_sender and senders != receivers):
        shapes["key"] = (receivers if by_sender else senders, heads, *channels)
    if score in ("additive", "gatv2"):
        shapes["score_weight"] = (*[2] * (score == "additive"), heads, dim)
    options |= {"edge_index": edge_index, "score": "additive" if score == "scalars" else score}
    if terms:
        rows = edges if terms == "per edge" else 5
        shapes["edge_value"] = (rows, heads, value_dim)
        if score in ("gatv2", "dot"):
            shapes |= {} if shared else {"edge_key": (rows, heads, dim)}
            options["shared_terms"] = shared
        shapes |= {"edge_attr": (edges, rows)} if terms == "by features" else {}
        options |= {"edge_type": torch.randint(rows, (edges,))} if terms == "by type" else {}
    if extras:
        shapes["edge_bias"] = (edges, heads)
        options |= {"edge_scale": torch.rand(edges), "return_weights": True}
    if learned_scale:
        shapes["edge_scale"] = (edges, heads) if learned_scale == "by head" else (edges,)
        options.pop("edge_scale", None)
    factors = {"score_weight": dim**-0.5, "edge_attr": 0.5}
    return {name: torch.randn(shape) * factors.get(name, 1) for name, shape in shapes.items()}, options


def bind(names, options, backend, device="cpu"):
    """A function from the differentiable arguments to all results in one vector, with fixed dropout."""
    options = {
        name: value.to(device) if isinstance(value, torch.Tensor) else value
        for name, value in options.items()
    }
    shared_terms = options.pop("shared_terms", False)

    def op(*tensors):
        given = dict(zip(names, tensors, strict=True))
        given.setdefault("key", given["value"])
        given |= {"edge_key": given["edge_value"]} if shared_terms else {}
        devices = [device] if torch.device(device).type == "cuda" else []
        with torch.random.fork_rng(devices, enabled=bool(options.get("dropout"))):
            found = graph_attention(**given, **options, backend=backend)
        results = found if isinstance(found, tuple) else (found,)
        return torch.cat([result.flatten().to(results[0].dtype) for result in results])

    return op


def check_graph(target, *args, dtype=torch.float32, **kwargs):
    inputs, options = graph_inputs(*args, **kwargs)
    inputs = {name: tensor.to(target.device, dtype) for name, tensor in inputs.items()}
    oracle, op = (bind(inputs, options, backend, target.device) for backend in ("reference", target.name))
    parity.require(parity.ParityCheck(oracle, inputs, torch.randn_like(oracle(*inputs.values())))(op))


def aggregate_inputs(
    edge_index,
    senders,
    receivers,
    width=3,
    message="mul",
    batch=None,
    weighted=True,
    shared=False,
    types=4,
    **options,
):
    """The same for graph_aggregate. With `shared`, a batch has one table of relations."""
    leading, edges = () if batch is None else (batch,), edge_index.shape[1]
    shapes = {"value": (*leading, senders, width)} | ({"edge_weight": (edges,)} if weighted else {})
    options |= {"edge_index": edge_index, "num_receivers": receivers}
    if message:
        shapes["relation"] = (*(() if shared else leading), types, width)
        options |= {"message": message, "edge_type": torch.randint(types, (edges,))}
    return {name: torch.randn(shape) for name, shape in shapes.items()}, options


def bind_aggregate(names, options, backend, device="cpu"):
    options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    return lambda *tensors: graph_aggregate(
        **dict(zip(names, tensors, strict=True)), **options, backend=backend
    )
