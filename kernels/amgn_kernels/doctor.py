"""Which backends run on this machine, each checked against the reference."""

import platform
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import NamedTuple

import torch

from amgn_kernels import parity
from amgn_kernels.backends import BACKENDS, DTYPES, load, refusal, serves
from amgn_kernels.ops.graph_aggregate.op import graph_aggregate
from amgn_kernels.ops.graph_attention.op import graph_attention

_CPU = torch.device("cpu")


class Finding(NamedTuple):
    backend: str
    status: str  # "ok", "unavailable" or "FAILED"
    detail: str


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("triton", "amgn", "amgn-kernels"):
        for installed in metadata.distributions(name=name):
            found.setdefault(name, installed.version)
    return found


def _errors(backend: str, device: torch.device, dtype: torch.dtype) -> list[parity.Error]:
    graphs, nodes, dim, heads, groups = 2, 110, 300, 2, ((0, 1), (1, 2))

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device).to(dtype)

    shape = graphs, nodes, nodes
    edges = torch.randint(8, shape, dtype=torch.uint8, device=device) * (
        torch.rand(shape, device=device) < 0.04
    )
    weights = [normal(*shape, dim) / dim**0.5 for _ in groups for shape in ((2, 2), (dim,))]
    check = parity.HopParityCheck(edges, groups, [normal(graphs, nodes, dim), *weights])
    errors = check(partial(parity.bind_hop, backend=backend))
    if serves(backend, "relation_attention"):
        scores = normal(graphs, heads, 2, nodes), normal(graphs, heads, 2, nodes)
        errors += parity.compare_attention(backend, *scores, normal(graphs, heads, nodes, 32), edges)
    if serves(backend, "graph_attention"):
        inputs = {name: normal(12, heads, 32) for name in ("query", "key", "value")}
        attend = partial(graph_attention, edge_index=torch.randint(12, (2, 300), device=device))
        oracle = parity.ParityCheck(partial(attend, backend="reference"), inputs, normal(12, heads, 32))
        errors += oracle(partial(attend, backend=backend))
    if serves(backend, "graph_aggregate"):
        inputs = {
            "value": normal(heads, 12, 40),
            "relation": normal(heads, 3, 40),
            "edge_weight": normal(300),
        }
        sender, receiver, kind = torch.randint(12, (3, 300), device=device)
        passed = partial(graph_aggregate, edge_index=torch.stack([sender, receiver]), edge_type=kind % 3)

        def bind(name: str) -> Callable[..., torch.Tensor]:
            return lambda value, relation, weight: passed(
                value, relation=relation, edge_weight=weight, backend=name
            )

        errors += parity.ParityCheck(bind("reference"), inputs, normal(heads, 12, 40))(bind(backend))
    return errors


def _examine(backend: str) -> Finding:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else _CPU
    if refusal(backend, device, torch.float32) and not refusal(backend, _CPU, torch.float32):
        device = _CPU
    reasons = {dtype: refusal(backend, device, dtype) for dtype in DTYPES}
    if all(reasons.values()):
        return Finding(backend, "unavailable", str(reasons[torch.float32]))
    details, passed = [], True
    for dtype, reason in reasons.items():
        errors = [] if reason else _errors(backend, device, dtype)
        passed &= all(error.ok for error in errors)
        outcome = reason or f"error {max(error.error for error in errors):.0e}"
        details.append(f"{str(dtype).removeprefix('torch.')}: {outcome}")
    place = load(backend).instruction_set() if backend == "cpp" else device.type
    return Finding(backend, "ok" if passed else "FAILED", f"on {place}; {', '.join(details)}")


def report() -> bool:
    """Print the versions and a line for each backend. Returns whether all that run are right."""
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    passed = True
    with torch.random.fork_rng([0] if torch.cuda.is_available() else []):
        torch.manual_seed(0)
        for backend, status, detail in map(_examine, BACKENDS):
            print(f"{backend:<10} {status:<12} {detail}", flush=True)
            passed &= status != "FAILED"
    return passed
