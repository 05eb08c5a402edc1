"""The workload: one hop, which is three group updates in a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from amgn_kernels import parity, unpack_edges
from amgn_kernels.backends import BACKENDS, load, refusal
from amgn_kernels.bench.timing import DEVICE, Run
from amgn_kernels.parity import Op
from bench.graphs import GROUPS, PAPER_NODES, fill, generate

Maker = Callable[[Tensor, Sequence[int]], Op]


@dataclass(frozen=True)
class Point:
    graphs: int = 32
    nodes: int = PAPER_NODES
    dim: int = 300
    density: str = "real"  # Or the share of all pairs that each relation links.
    dtype: str = "bfloat16" if DEVICE.type == "cuda" else "float32"

    def __str__(self) -> str:
        return f"B{self.graphs}-N{self.nodes}-D{self.dim}-{self.density}-{self.dtype}"


class Hop:
    def __init__(self, point: Point, real: Tensor) -> None:
        if point.density != "real":
            edges = fill(point.graphs, point.nodes, float(point.density))
        elif point.nodes == real.shape[1]:
            edges = real[torch.arange(point.graphs) % len(real)]
        else:
            edges = generate(point.graphs, point.nodes)
        self.edges, self.dtype, dim = edges.to(DEVICE), getattr(torch, point.dtype), point.dim

        def leaf(*shape: int, scale: float = 1.0) -> Tensor:
            return (torch.randn(shape, device=DEVICE) * scale).to(self.dtype).requires_grad_()

        self.nodes = leaf(point.graphs, point.nodes, dim)
        self.upstream = torch.randn_like(self.nodes)
        self.weights = [(leaf(2, 2, dim, scale=dim**-0.5), leaf(dim, dim, scale=dim**-0.5)) for _ in GROUPS]

    def bind(self, make: Maker) -> list[Op]:
        return [make(self.edges, relations) for relations in GROUPS]

    @cached_property
    def _judges(self) -> list[parity.Judge]:
        return [
            parity.update_judge(self.nodes.detach(), self.edges, score.detach(), proj.detach(), relations)
            for relations, (score, proj) in zip(GROUPS, self.weights, strict=True)
        ]

    def errors(self, ops: Sequence[Op]) -> list[parity.Error]:
        """Each update's output and gradients against the float64 reference."""
        return [error for judge, op in zip(self._judges, ops, strict=True) for error in judge(op)]

    def runner(self, ops: Sequence[Op], *, backward: bool) -> Run:
        leaves = [self.nodes, *(weight for pair in self.weights for weight in pair)]

        def run() -> None:
            with torch.set_grad_enabled(backward):
                nodes = self.nodes
                for op, weights in zip(ops, self.weights, strict=True):
                    nodes = op(nodes, *weights)
            if backward:
                torch.autograd.grad(nodes, leaves, self.upstream)

        return run

    def floor(self, *, backward: bool) -> Run:
        """The work that nothing can avoid: on a CPU the projections, and on a GPU the memory traffic."""
        nodes, weight = self.nodes.detach(), self.weights[0][1].detach()
        if DEVICE.type == "cuda":
            # Forward: nodes and edges in, nodes out. Backward: those again, and the gradient in.
            moved = (5 if backward else 2) * nodes.nbytes + (2 if backward else 1) * self.edges.nbytes
            source, target = torch.randn(2, moved // 8, device=DEVICE)
            return lambda: [target.copy_(source) for _ in GROUPS]
        active = [nodes[unpack_edges(self.edges, group).any(1).any(-1)] for group in GROUPS]
        results, grad_weight = [torch.empty_like(rows) for rows in active], torch.empty_like(weight)

        def run() -> None:
            for rows, out in zip(active, results, strict=True):
                torch.mm(rows, weight, out=out)
                if backward:
                    torch.mm(rows, weight, out=out)
                    torch.mm(out.T, rows, out=grad_weight)

        return run


def fused(backend: str) -> Maker:
    return lambda edges, relations: parity.bind_update(edges, relations, backend=backend)


def fused_backends(dtype: torch.dtype) -> list[str]:
    """Those that run here, the fastest first. Triton's interpreter comes last."""
    names = [name for name in BACKENDS if name != "reference" and refusal(name, DEVICE, dtype) is None]
    return sorted(names, key=lambda name: name == "triton" and load(name).INTERPRETED)
