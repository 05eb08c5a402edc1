"""One hop, and the attention alone, on every backend beside the baselines and the floor."""

from dataclasses import replace
from typing import Any

import pytest
from torch import Tensor

from amgn_kernels import parity
from amgn_kernels.bench.baselines import COMPILED, HOP_BASELINES
from amgn_kernels.bench.contest import PASSES, best_times, compete, fused_backends
from amgn_kernels.bench.quick import LARGE, PAPER, QUICK, REHEARSAL, WORKLOADS
from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import DEVICE, interleave, peak_megabytes
from amgn_kernels.bench.workloads import BenchCase, Hop

AXES: dict[str, list[Any]] = {
    "graphs": [1, 8, 32, 1024 if DEVICE.type == "cuda" else 256],  # On a CPU, 1024 takes over 8 minutes.
    "nodes": [16, 256, 512],
    "dim": [64, 1024],
    "density": ["0.1", "0.3", "1.0"],
    "dtype": [dtype for dtype in ("float32", "float16", "bfloat16") if dtype != PAPER.dtype],
}
SWEEP = [("sweep", replace(PAPER, **{axis: value})) for axis, values in AXES.items() for value in values]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.getoption
    cases = REHEARSAL if option("rehearse") else QUICK + SWEEP * option("sweep")
    if "case" in metafunc.fixturenames:
        metafunc.parametrize(("suite", "case"), cases, ids=[f"{suite}-{case}" for suite, case in cases])


def test_op(
    benchmark: Any, results: Results, source: tuple[str, Tensor], rehearse: bool, suite: str, case: BenchCase
) -> None:
    work = WORKLOADS.get(suite, Hop)(case, source[1] if source[0] == "file" else None)
    headline = (suite, case) == QUICK[0]
    rows = compete(
        work,
        benchmark,
        budget=0 if rehearse else 15 if headline else 3,
        narrower=suite == "hop",
        # On a CPU they take a minute to compile at each point of the sweep, and never lead at the headline.
        without=COMPILED if rehearse or (suite == "sweep" and DEVICE.type == "cpu") else (),
    )
    for row in rows:
        results.add(suite, **row)

    for name_of_pass, backward in PASSES.items():
        label, ms = f"{suite} {case} {name_of_pass}", best_times(rows, name_of_pass)
        ours, best = ms[rows[0]["contender"]], min(ms[name] for name in HOP_BASELINES if name in ms)
        on_gpu = DEVICE.type == "cuda"
        target = (3 if on_gpu else 2.3 if backward else 2) if headline else 0.95
        results.at_least(f"{label}, fastest baseline / ours", best / ours, target)
        if headline and not on_gpu:
            results.at_most(f"{label}, ours / floor", ours / ms["floor"], 1.5 if backward else 1.25)
        if on_gpu and case == LARGE and not backward:
            results.at_most(f"{label}, ours / floor", ours / ms["floor"], 1.5)


def test_growth(benchmark: Any, results: Results, source: tuple[str, Tensor], rehearse: bool) -> None:
    """Ten times the batch may take ten times the time and memory, within a quarter."""
    small = REHEARSAL[0][1] if rehearse else replace(PAPER, graphs=100)
    runs = {}
    for case in (small, replace(small, graphs=10 * small.graphs)):
        hop = Hop(case, source[1])
        make = hop.fused(fused_backends(hop.dtype)[0])
        parity.require(hop.errors(make))
        runs[str(case.graphs)] = hop.runner(make, backward=True)
    timings = interleave(runs, benchmark)
    peaks = {graphs: peak_megabytes(run) for graphs, run in runs.items()}
    for graphs in runs:
        results.add("growth", graphs=graphs, **timings[graphs]._asdict(), peak_mb=peaks[graphs])
    few, many = runs
    results.at_most(f"time at B={many} / B={few}", timings[many].ms / timings[few].ms, 12.5)
    results.at_most(f"memory at B={many} / B={few}", peaks[many] / max(peaks[few], 1e-3), 12.5)
