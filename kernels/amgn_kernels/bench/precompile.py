"""Compiling side by side, into torch's and Triton's caches on disk. One baseline alone can take minutes."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from operator import call
from typing import Any

import torch
from torch import Tensor

from amgn_kernels.bench.baselines import COMPILED
from amgn_kernels.bench.contest import PASSES, fused_backends
from amgn_kernels.bench.workloads import WORKLOADS, BenchCase

Job = Callable[[], Any]
Cases = Sequence[tuple[str, BenchCase]]  # Each with the name of its workload.

_MOST_PROCESSES = 16


def process_pool(jobs: int = _MOST_PROCESSES) -> ProcessPoolExecutor:
    """New processes, since CUDA does not survive a fork."""
    workers = min(os.cpu_count() or 1, _MOST_PROCESSES, jobs)
    return ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn"), _start, (torch.get_num_threads(),)
    )


def _start(threads: int) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Or each would start a pool of its own.
    torch.set_num_threads(threads)  # Code for a CPU is compiled for its number of threads.


def _run_baseline(suite: str, case: BenchCase, graphs: Tensor | None, baseline: str, backward: bool) -> None:
    work = WORKLOADS[suite](case, graphs)
    torch.compiler.reset()
    for make in work.baselines().get(baseline, {}).values():
        with suppress(RuntimeError):  # The contest meets the same error, and gives it a row.
            work.runner(make, backward=backward)()


def baseline_jobs(cases: Cases, graphs: Tensor | None) -> list[Job]:
    """One for each pass of each baseline that compiles, the longest first."""
    return [
        partial(_run_baseline, suite, case, graphs, baseline, backward)
        for backward in reversed(PASSES.values())
        for suite, case in cases
        for baseline in COMPILED
    ]


def _run_triton(suite: str, case: BenchCase, backward: bool) -> None:
    work = WORKLOADS[suite](case)
    if "triton" in fused_backends(work.dtype):
        work.runner(work.fused("triton"), backward=backward)()


def triton_jobs(cases: Cases) -> list[Job]:
    """One for each pass of our own kernels."""
    return [
        partial(_run_triton, suite, case, backward) for suite, case in cases for backward in PASSES.values()
    ]


def side_by_side(jobs: Sequence[Job]) -> None:
    """Run each job in a process of its own, as far as there are cores."""
    if jobs:
        print(f"compiling in {len(jobs)} jobs, side by side", flush=True)
        with process_pool(len(jobs)) as pool:
            list(pool.map(call, jobs))
