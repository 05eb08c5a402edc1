"""Compiling the baselines side by side, since each can take minutes and uses one core."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from amgn_kernels.bench.baselines import COMPILED
from amgn_kernels.bench.contest import PASSES
from amgn_kernels.bench.workloads import WORKLOADS, BenchCase

_MOST_PROCESSES = 16


class Job(NamedTuple):
    suite: str
    case: BenchCase
    graphs: Tensor | None
    baseline: str
    backward: bool


def process_pool(jobs: int = _MOST_PROCESSES) -> ProcessPoolExecutor:
    """New processes, since CUDA does not survive a fork."""
    workers = min(os.cpu_count() or 1, _MOST_PROCESSES, jobs)
    return ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn"), _start, (torch.get_num_threads(),)
    )


def _start(threads: int) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Or each would start a pool of its own.
    torch.set_num_threads(threads)  # Code for a CPU is compiled for its number of threads.


def _compile(job: Job) -> None:
    work = WORKLOADS[job.suite](job.case, job.graphs)
    torch.compiler.reset()
    for make in work.baselines().get(job.baseline, {}).values():
        with suppress(RuntimeError):  # The contest meets the same error, and gives it a row.
            work.runner(make, backward=job.backward)()


def precompile(cases: Sequence[tuple[str, BenchCase]], graphs: Tensor | None) -> None:
    """Fill torch's cache on disk with the compiled baselines of these (suite, case) pairs."""
    jobs = [
        Job(suite, case, graphs, baseline, backward)
        for backward in reversed(PASSES.values())  # The longest first.
        for suite, case in cases
        for baseline in COMPILED
    ]
    if jobs:
        print(f"compiling {len(jobs)} passes of baselines side by side", flush=True)
        with process_pool(len(jobs)) as pool:
            list(pool.map(_compile, jobs))
