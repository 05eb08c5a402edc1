"""What is timed: one hop of three updates, `relation_attention`, and `graph_attention`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels import parity
from amgn_kernels.bench.baselines import ATTENTION_BASELINES, EDGE_LIST_BASELINES, HOP_BASELINES, edge_list
from amgn_kernels.bench.graphs import GROUPS, PAPER_NODES, fill, generate
from amgn_kernels.bench.timing import DEVICE, Run
from amgn_kernels.ops.bitmask import unpack_edges
from amgn_kernels.ops.graph_attention.op import graph_attention
from amgn_kernels.ops.relation_attention.op import relation_attention
from amgn_kernels.parity import Op
from amgn_kernels.runtime import onednn

Maker = Callable[[Tensor, Any], Op]  # From the edges, and the groups or the relations.

HEADS = 4
_MKL, _ONEDNN = "torch's product", "oneDNN's product"


@dataclass(frozen=True)
class BenchCase:
    graphs: int = 32
    nodes: int = PAPER_NODES
    dim: int = 300
    density: str = "real"  # Or the share of all pairs that each relation links.
    dtype: str = "bfloat16" if DEVICE.type == "cuda" else "float32"

    def __str__(self) -> str:
        return f"B{self.graphs}-N{self.nodes}-D{self.dim}-{self.density}-{self.dtype}"


class _Nothing(torch.autograd.Function):
    """Hands over a result and gradients that are ready."""

    @staticmethod
    def forward(ctx: Any, ready: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.grads = ready[1:]
        return ready[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.grads


class Workload(ABC):
    """An op's inputs for one case. `real` has (B, N, N) graphs, which are used if they fit the case."""

    op: str | None = None  # What a backend must have kernels for. A hop runs on those of any op.
    relations: Any
    inputs: list[Tensor]
    upstream: Tensor

    def __init__(self, case: BenchCase, real: Tensor | None = None) -> None:
        self.case, self.dtype, self.source = case, getattr(torch, case.dtype), "generated"
        if case.density != "real":
            edges = fill(case.graphs, case.nodes, float(case.density))
        elif real is not None and case.nodes == real.shape[1]:
            edges, self.source = real, "file"
        else:
            edges = generate(min(case.graphs, 256), case.nodes)
        self.edges = edges[torch.arange(case.graphs) % len(edges)].to(DEVICE)

    def _leaf(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=DEVICE) * scale).to(self.dtype).requires_grad_()

    def runner(self, make: Maker, *, backward: bool) -> Run:
        op = make(self.edges, self.relations)
        if backward:
            return lambda: torch.autograd.grad(op(*self.inputs), self.inputs, self.upstream)
        return partial(torch.no_grad()(op), *(tensor.detach() for tensor in self.inputs))

    def no_op(self, *, backward: bool) -> Run:
        """An autograd Function that does nothing: the least that an eager call can take."""
        ready = [self.upstream, *(tensor.detach() for tensor in self.inputs)]
        return self.runner(lambda *_: partial(_Nothing.apply, ready), backward=backward)

    def bytes_needed(self, baseline: str) -> int:
        """A generous guess at a baseline's peak with backward."""
        size = self.dtype.itemsize
        if baseline not in ("pyg", "sparse", "scatter"):
            return self.edges.numel() * size * 24
        links = int(unpack_edges(self.edges, range(6)).sum())
        return links * (self.case.dim * size * 2 + 100 if baseline != "sparse" else 120)

    def floors(self, *, backward: bool) -> Mapping[str, Run]:
        """Forms of the work that nothing can avoid."""
        return {}

    @abstractmethod
    def fused(self, backend: str) -> Maker: ...

    @abstractmethod
    def baselines(self) -> Mapping[str, Mapping[str, Maker]]:
        """Each baseline's forms, of which the fastest counts."""

    @abstractmethod
    def errors(self, make: Maker, *, backward: bool = True, fused: bool = True) -> list[parity.Error]:
        """The op's output, and with `backward` its gradients, against the float64 reference."""


class Hop(Workload):
    relations = GROUPS

    def __init__(self, case: BenchCase, real: Tensor | None = None) -> None:
        super().__init__(case, real)
        dim = case.dim
        weights = [self._leaf(*shape, dim, scale=dim**-0.5) for _ in GROUPS for shape in ((2, 2), (dim,))]
        self.inputs = [self._leaf(case.graphs, case.nodes, dim), *weights]
        self.upstream = torch.randn_like(self.inputs[0])
        self._onednn = onednn.applies(self.inputs[0], weights[1])

    def fused(self, backend: str) -> Maker:
        return partial(parity.bind_hop, backend=backend)

    def baselines(self) -> Mapping[str, Mapping[str, Maker]]:
        linears: dict[str, Any] = {_MKL: F.linear, _ONEDNN: onednn.linear} if self._onednn else {"": F.linear}
        return {
            name: {form: partial(make, linear=linear) for form, linear in linears.items()}  # type: ignore[call-arg]
            for name, make in HOP_BASELINES.items()
        }

    @cached_property
    def _parity(self) -> parity.HopParityCheck:
        return parity.HopParityCheck(self.edges, GROUPS, self.inputs)

    def errors(self, make: Maker, *, backward: bool = True, fused: bool = True) -> list[parity.Error]:
        return self._parity(make, backward=backward, fused=fused)

    def floors(self, *, backward: bool) -> Mapping[str, Run]:
        """On a CPU the projections, and on a GPU the memory traffic of three updates."""
        nodes, weights = self.inputs[0].detach(), [weight.detach() for weight in self.inputs[2::2]]
        if DEVICE.type == "cuda":
            # Forward: nodes and edges in, nodes out. Backward: those again, and the gradient in.
            moved = (5 if backward else 2) * nodes.nbytes + (2 if backward else 1) * self.edges.nbytes
            source, target = torch.randn(2, moved // 8, device=DEVICE)
            return {"": lambda: [target.copy_(source) for _ in GROUPS]}
        active = [nodes[unpack_edges(self.edges, group).any(1).any(-1)] for group in GROUPS]
        # Each product is x @ y.T, in the layout that suits it, so that no copy is timed.
        pairs = list(zip(active, weights, strict=True))
        if backward:
            pairs += pairs + [(rows.T.contiguous(), rows.T) for rows in active]

        def run(product: Op) -> None:
            for pair in pairs:
                product(*pair)

        products: dict[str, Op] = (
            {_MKL: F.linear, _ONEDNN: onednn.product} if self._onednn else {"": F.linear}
        )
        return {form: partial(run, product) for form, product in products.items()}


class _Heads(Workload):
    """An op whose inputs have these names, and which is checked in one piece."""

    names: tuple[str, ...]
    relations = (0,)

    @cached_property
    def _parity(self) -> parity.ParityCheck:
        inputs = dict(zip(self.names, self.inputs, strict=True))
        return parity.ParityCheck(self.fused("reference")(self.edges, None), inputs, self.upstream)

    def errors(self, make: Maker, *, backward: bool = True, fused: bool = True) -> list[parity.Error]:
        return self._parity(make(self.edges, self.relations), backward=backward)

    def bytes_needed(self, baseline: str) -> int:
        return HEADS * super().bytes_needed(baseline)


class Attention(_Heads):
    """`HEADS` heads that share the case's width, over one relation, as in GAT."""

    op, names = "relation_attention", ("receiver_score", "sender_score", "values")

    def __init__(self, case: BenchCase, real: Tensor | None = None) -> None:
        super().__init__(case, real)
        self.edges = (self.edges != 0).to(torch.uint8)
        scores = [self._leaf(case.graphs, HEADS, len(self.relations), case.nodes) for _ in range(2)]
        self.inputs = [*scores, self._leaf(case.graphs, HEADS, case.nodes, case.dim // HEADS)]
        self.upstream = torch.randn_like(self.inputs[2])

    def fused(self, backend: str) -> Maker:
        return lambda edges, _: partial(relation_attention, edges=edges, backend=backend)

    def baselines(self) -> Mapping[str, Mapping[str, Maker]]:
        return {name: {"": make} for name, make in ATTENTION_BASELINES.items()}


class EdgeList(_Heads):
    """`graph_attention` with `HEADS` heads of dot-product scores, over the batch's linked pairs."""

    op, names = "graph_attention", ("query", "key", "value")

    def __init__(self, case: BenchCase, real: Tensor | None = None) -> None:
        super().__init__(case, real)
        self.inputs = [self._leaf(case.graphs * case.nodes, HEADS, case.dim // HEADS) for _ in self.names]
        self.upstream = torch.randn_like(self.inputs[2])

    def fused(self, backend: str) -> Maker:
        return lambda edges, _: partial(graph_attention, edge_index=edge_list(edges), backend=backend)

    def baselines(self) -> Mapping[str, Mapping[str, Maker]]:
        return {name: {"": make} for name, make in EDGE_LIST_BASELINES.items()}


WORKLOADS: dict[str, type[Workload]] = {"hop": Hop, "attention": Attention, "graph_attention": EdgeList}
