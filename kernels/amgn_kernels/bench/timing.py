"""Timing contenders in turn, so that a busy or throttled machine slows them alike."""

import ctypes
import gc
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

Run = Callable[[], Any]

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
_SAMPLE_SECONDS = 0.01  # Short calls are repeated for about this long, and averaged.
_MIN_ROUNDS, _MAX_ROUNDS = 3, 60


class Timing(NamedTuple):
    ms: float  # The median.
    spread: float  # The interquartile range, as a fraction of the median.


def synchronize() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def seconds(run: Run, repeats: int = 1) -> float:
    """Wall time a call."""
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    synchronize()
    return (time.perf_counter() - start) / repeats


def interleave(runs: Mapping[str, Run], benchmark: Any = None, budget: float = 3.0) -> dict[str, Timing]:
    """Rounds of one sample from each contender. pytest-benchmark's own table shows the first one."""
    for run in runs.values():
        run()
    first_times = {name: seconds(run) for name, run in runs.items()}
    repeats = {name: max(1, int(_SAMPLE_SECONDS / taken)) for name, taken in first_times.items()}
    round_time = sum(first_times[name] * repeats[name] for name in runs)
    rounds = min(max(int(budget / round_time), _MIN_ROUNDS), _MAX_ROUNDS)
    samples: dict[str, list[float]] = {name: [] for name in runs}

    def one_round() -> None:
        for name, run in runs.items():
            samples[name].append(seconds(run, repeats[name]))

    gc.collect()
    if benchmark is None or benchmark.disabled:
        for _ in range(rounds):
            one_round()
    else:
        benchmark.pedantic(lambda: seconds(next(iter(runs.values()))), setup=one_round, rounds=rounds)
    timings = {}
    for name, taken in samples.items():
        low, median, high = statistics.quantiles(taken, method="inclusive")
        timings[name] = Timing(1e3 * median, (high - low) / median)
    return timings


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def graphed(run: Run, pool: Any = None) -> Run:
    """The same work as one CUDA graph. Graphs with one `pool` share their memory."""
    stream = _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, stream):
        run()
    return lambda keep_alive=run: graph.replay()  # type: ignore[misc]


@contextmanager
def quick_collections() -> Iterator[None]:
    """Each measurement collects garbage first, which takes long if it must visit all of torch's objects."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_megabytes(run: Run) -> float:
    """What a call adds at its peak. On a CPU this is resident memory, so C++ scratch counts too."""
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if platform.libc_ver()[0] != "glibc":
        return float("nan")
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _resident("VmRSS")
    run()
    return (_resident("VmHWM") - before) / 1e6


def free_bytes() -> int:
    """What a GPU has free, or all of the host's memory."""
    if DEVICE.type == "cuda":
        return torch.cuda.mem_get_info()[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
