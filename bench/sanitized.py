"""Launches every GPU kernel once at each of a few awkward shapes, for compute-sanitizer to watch."""

import os
import sys

# Otherwise tensors share large blocks, and a stray access would land inside one unnoticed.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch

from amgn_kernels.backends import refusal
from amgn_kernels.bench.timing import DEVICE, synchronize
from amgn_kernels.bench.workloads import Attention, Hop, Point

POINTS = [
    Point(graphs=2, dtype="bfloat16"),
    Point(graphs=150, dtype="bfloat16"),  # Enough for a program for each graph.
    Point(graphs=150, nodes=111, dim=37, density="0.05", dtype="float16"),
    Point(graphs=1, nodes=17, dim=36, density="0.3", dtype="float32"),
    Point(graphs=1, nodes=300, dim=44, dtype="float32"),
]


def main() -> None:
    points = [Point(graphs=1, nodes=17, dim=8, dtype="float32")] if "--rehearse" in sys.argv else POINTS
    backends = [name for name in ("triton", "cuda") if refusal(name, DEVICE, torch.float32) is None]
    if not backends:
        sys.exit("error: no GPU backend runs here")
    for point in points:
        for work in (Hop(point), Attention(point))[: 1 if point.graphs > 2 else 2]:
            for backend in backends[: 1 if point.graphs > 2 else 2]:
                print(f"{type(work).__name__} at {point} on {backend}", flush=True)
                for backward in (False, True):
                    work.runner(work.fused(backend), backward=backward)()
                synchronize()


if __name__ == "__main__":
    main()
