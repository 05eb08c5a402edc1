"""Launches every GPU kernel once at each of a few awkward shapes, for compute-sanitizer to watch."""

import os
import sys
from typing import Any

# Otherwise tensors share large blocks, and a stray access would land inside one unnoticed.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch

from amgn_kernels import graph_aggregate, graph_attention
from amgn_kernels.backends import refusal
from amgn_kernels.bench.timing import DEVICE, synchronize
from amgn_kernels.bench.workloads import Attention, BenchCase, Hop
from amgn_kernels.ops.graph_attention.op import Score

CASES = [
    BenchCase(graphs=2, dtype="bfloat16"),
    BenchCase(graphs=150, dtype="bfloat16"),  # Enough for a program for each graph.
    BenchCase(graphs=150, nodes=111, dim=37, density="0.05", dtype="float16"),
    BenchCase(graphs=1, nodes=17, dim=36, density="0.3", dtype="float32"),
    BenchCase(graphs=1, nodes=300, dim=44, dtype="float32"),
]


def _edge_list(senders: int, receivers: int, edges: int) -> None:
    """Each score, with edge terms, and each kind of reduction, on a graph whose first receiver is a hub."""
    ends = torch.randint(senders, (edges,)), torch.randint(receivers, (edges,)) * (torch.arange(edges) % 2)
    heads, channels = 3, 20

    def leaf(*leading: int) -> torch.Tensor:
        return torch.randn(*leading, heads, channels, device=DEVICE, requires_grad=True)

    scores: dict[Score, torch.Tensor | None] = {"dot": None, "gatv2": leaf(), "additive": leaf(2)}
    for score, weight in scores.items():
        print(f"graph_attention with {score} scores on {edges} edges", flush=True)
        nodes = leaf(receivers), leaf(senders), leaf(senders), torch.stack(ends).to(DEVICE)
        terms: dict[str, Any] = {"score_weight": weight, "edge_value": leaf(edges)}
        terms["edge_key"] = None if score == "additive" else leaf(edges)
        graph_attention(*nodes, score=score, dropout=0.1, backend="triton", **terms).sum().backward()
        synchronize()
    reductions: tuple[Any, ...] = "mean", "max"
    for reduce in reductions:
        print(f"graph_aggregate by {reduce} on {edges} edges", flush=True)
        value, relation, edge_weight = (
            torch.randn(shape, device=DEVICE, requires_grad=True)
            for shape in ((2, senders, 70), (2, 3, 70), (edges,))
        )
        terms = {"relation": relation, "edge_type": nodes[3][0] % 3, "edge_weight": edge_weight}
        graph_aggregate(
            value, nodes[3], **terms, reduce=reduce, num_receivers=receivers, backend="triton"
        ).sum().backward()
        synchronize()


def main() -> None:
    rehearse = "--rehearse" in sys.argv
    cases = [BenchCase(graphs=1, nodes=17, dim=8, dtype="float32")] if rehearse else CASES
    backends = [name for name in ("triton", "cuda") if refusal(name, DEVICE, torch.float32) is None]
    if not backends:
        sys.exit("error: no GPU backend runs here")
    for case in cases:
        for work in (Hop(case), Attention(case))[: 1 if case.graphs > 2 else 2]:
            for backend in backends:
                print(f"{type(work).__name__} at {case} on {backend}", flush=True)
                for backward in (False, True):
                    work.runner(work.fused(backend), backward=backward)()
                synchronize()
    if "triton" in backends:
        _edge_list(*((3, 2, 5) if rehearse else (301, 77, 5003)))


if __name__ == "__main__":
    main()
