"""One hop and the two attention ops, on every backend beside the baselines and the floors."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import pytest
from torch import Tensor
from torch.nn import functional as F

from amgn_kernels import MAX_NODES, parity
from amgn_kernels.bench.baselines import COMPILED, HOP_BASELINES
from amgn_kernels.bench.contest import PASSES, best_times, compete, fused_backends
from amgn_kernels.bench.precompile import baseline_jobs, side_by_side
from amgn_kernels.bench.quick import LARGE, PAPER, QUICK, REHEARSAL
from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import DEVICE, interleave, peak_megabytes
from amgn_kernels.bench.workloads import WORKLOADS, BenchCase, Hop

AXES: dict[str, list[Any]] = {
    "graphs": [1, 8, 32, *[256] * (DEVICE.type == "cpu"), 1024],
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


def _left_out(suite: str, case: BenchCase, rehearse: bool) -> Collection[str]:
    if suite != "sweep" or DEVICE.type != "cpu":
        return COMPILED if rehearse else ()
    # On a CPU the baselines take over 8 minutes at B=1024. Those that compile take a minute at each point of
    # the sweep, and never lead at the headline.
    return HOP_BASELINES if case == LARGE else COMPILED


@pytest.fixture(scope="module")
def real_graphs(request: pytest.FixtureRequest, source: tuple[str, Tensor], rehearse: bool) -> Tensor | None:
    """Any graphs from a file, once the baselines of every selected case have been compiled side by side."""
    graphs = source[1] if source[0] == "file" else None
    selected = [item.callspec.params for item in request.session.items if item.name.startswith("test_op[")]  # type: ignore[attr-defined]
    cases = [(point["suite"], point["case"]) for point in selected]
    compiled = [(_op(suite), case) for suite, case in cases if not _left_out(suite, case, rehearse)]
    side_by_side(baseline_jobs(compiled, graphs))
    return graphs


def _op(suite: str) -> str:
    return "hop" if suite == "sweep" else suite


def test_op(
    benchmark: Any, results: Results, real_graphs: Tensor | None, rehearse: bool, suite: str, case: BenchCase
) -> None:
    work = WORKLOADS[_op(suite)](case, real_graphs)
    if not fused_backends(work.dtype, work.op):
        pytest.skip("no backend here has kernels for it")
    headline, on_gpu = (suite, case) == QUICK[0], DEVICE.type == "cuda"
    rows = compete(
        work,
        benchmark,
        budget=0 if rehearse else 15 if headline else 3,
        narrower=suite == "hop",
        without=_left_out(suite, case, rehearse),
    )
    for row in rows:
        results.add(suite, **row)

    for name_of_pass, backward in PASSES.items():
        label, ms = f"{suite} {case} {name_of_pass}", best_times(rows, name_of_pass)
        lead, rivals = rows[0]["contender"], [name for name in work.baselines() if name in ms]
        if rivals:
            target = (3 if on_gpu else 2.3 if backward else 2) if headline else 0.95
            results.at_least(
                f"{label}, fastest baseline / ours", min(map(ms.__getitem__, rivals)) / ms[lead], target
            )
        if headline and not on_gpu:
            results.at_most(f"{label}, ours / floor", ms[lead] / ms["floor"], 1.5 if backward else 1.25)
        if headline and on_gpu and backward:
            eager = {row["contender"]: row["ms"] for row in rows if row["pass"] == name_of_pass}
            best = min(eager[name] for name in rivals)
            results.at_least(f"{label}, eager, fastest baseline / ours", best / eager[lead], 4)
        if headline and {"cuda", "compiled"} <= set(ms):
            results.at_least(f"{label}, compiled / the CUDA fallback", ms["compiled"] / ms["cuda"], 1.5)
        if on_gpu and case == LARGE and not backward:
            results.at_most(f"{label}, ours / floor", ms[lead] / ms["floor"], 1.5)


def _time_hops(benchmark: Any, hops: dict[int, Hop]) -> dict[int, dict[str, float]]:
    """The time with backward and the peak memory of each, on the fastest backend."""
    runs = {}
    for size, hop in hops.items():
        make = hop.fused(fused_backends(hop.dtype)[0])
        parity.require(hop.errors(make))
        runs[size] = hop.runner(make, backward=True)
    timings = interleave({str(size): run for size, run in runs.items()}, benchmark)
    return {
        size: {**timings[str(size)]._asdict(), "peak_mb": peak_megabytes(run)} for size, run in runs.items()
    }


def test_node_limit(benchmark: Any, results: Results, rehearse: bool) -> None:
    """One more node than the bitmask kernels take may cost a CPU twice the time."""
    case = REHEARSAL[0][1] if rehearse else replace(PAPER, graphs=8, nodes=MAX_NODES)
    few, many = case.nodes, case.nodes + 1
    hops = {nodes: Hop(replace(case, nodes=nodes)) for nodes in (few, many)}
    hops[many].edges = F.pad(hops[few].edges, (0, 1, 0, 1))
    found = _time_hops(benchmark, hops)
    for nodes, row in found.items():
        results.add("limit", graphs=case.graphs, nodes=nodes, **row)
    if DEVICE.type == "cpu":
        results.at_most(f"time at N={many} / N={few}", found[many]["ms"] / found[few]["ms"], 2)


def test_growth(benchmark: Any, results: Results, source: tuple[str, Tensor], rehearse: bool) -> None:
    """Ten times the batch may take ten times the time and memory, within a quarter."""
    small = REHEARSAL[0][1] if rehearse else replace(PAPER, graphs=100)
    few, many = small.graphs, 10 * small.graphs
    found = _time_hops(
        benchmark, {count: Hop(replace(small, graphs=count), source[1]) for count in (few, many)}
    )
    for graphs, row in found.items():
        results.add("growth", graphs=graphs, **row)
    for what, key in (("time", "ms"), ("memory", "peak_mb")):
        results.at_most(f"{what} at B={many} / B={few}", found[many][key] / max(found[few][key], 1e-3), 12.5)
