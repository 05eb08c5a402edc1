"""The quick micro-benchmarks: the cases that they time, and `python -m amgn_kernels bench`."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from amgn_kernels.bench.contest import compete
from amgn_kernels.bench.results import Results, hardware
from amgn_kernels.bench.table import contest_table
from amgn_kernels.bench.timing import DEVICE
from amgn_kernels.bench.workloads import Attention, BenchCase, Hop, Workload

WORKLOADS: dict[str, type[Workload]] = {"hop": Hop, "attention": Attention}
PAPER = BenchCase()
LARGE = replace(PAPER, graphs=1024)
# CUDA's embedding_bag has no backward in bfloat16, so the sparse baseline gets a case in float16.
_OTHERS = [LARGE, replace(PAPER, dtype="float16")] if DEVICE.type == "cuda" else [replace(PAPER, graphs=1)]
QUICK = [("hop", PAPER), *(("hop", case) for case in _OTHERS), ("attention", replace(PAPER, dim=256))]
REHEARSAL = [(suite, BenchCase(graphs=1, nodes=16, dim=16)) for suite in WORKLOADS]


def run(
    cases: list[tuple[str, BenchCase]], graphs: Tensor | None, folder: Path | None, without: Collection[str]
) -> None:
    """Print a table for each case as soon as it is timed, and with a folder write its rows there too."""
    results = Results(folder) if folder else None
    print(f"{hardware()}. Ratios above 1 are slower than the fused op.", flush=True)
    for suite, case in cases:
        torch.manual_seed(0)
        work = WORKLOADS[suite](case, graphs)
        print(f"\n{suite} at {case}, graphs: {work.source}", flush=True)
        rows = compete(work, without=without)
        print(contest_table(rows, align=True), flush=True)
        if results:
            for row in rows:
                results.add(suite, **row)
