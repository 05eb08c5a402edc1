"""One hop on every backend, beside the baselines and the floor."""

import importlib.util
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from amgn_kernels import parity
from amgn_kernels.backends import cpp
from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import DEVICE, Run, free_bytes, graphed, interleave, peak_megabytes
from bench.baselines import BASELINES, bytes_needed
from bench.hop import Hop, Point, fused, fused_backends

ON_GPU = DEVICE.type == "cuda"
PAPER = Point()
LARGE = replace(PAPER, graphs=1024)
QUICK = [PAPER, LARGE if ON_GPU else replace(PAPER, graphs=1)]
AXES: dict[str, list[Any]] = {
    "graphs": [1, 8, 32, 1024],
    "nodes": [16, 256, 512],
    "dim": [64, 1024],
    "density": ["0.1", "0.3", "1.0"],
    "dtype": [dtype for dtype in ("float32", "float16", "bfloat16") if dtype != PAPER.dtype],
}
SWEEP = [replace(PAPER, **{axis: value}) for axis, values in AXES.items() for value in values]
REHEARSAL = Point(graphs=2, nodes=16, dim=16)
PASSES = {"forward": False, "forward+backward": True}

# Sums in 16 bits lose more than the reference does. That is the baselines' own affair, up to a point.
_BASELINE_SLACK = 10


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    cases = [("hop", point) for point in QUICK]
    if metafunc.config.getoption("rehearse"):
        cases = [("hop", REHEARSAL)]
    elif metafunc.config.getoption("sweep"):
        cases += [("sweep", point) for point in SWEEP]
    if "point" in metafunc.fixturenames:
        metafunc.parametrize(("suite", "point"), cases, ids=[f"{suite}-{point}" for suite, point in cases])


def _on(instruction_set: str | None, run: Callable[[], Any]) -> Any:
    if instruction_set is None:
        return run()
    with cpp.use_instruction_set(instruction_set):
        return run()


def _contenders(hop: Hop, suite: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Name -> (ops, instruction set, parity error) for those that run, and why the others do not."""
    ready, notes = {}, {}
    variants: list[tuple[str, str | None]] = [(name, None) for name in fused_backends(hop.dtype)]
    if ("cpp", None) in variants and suite == "hop":
        variants += [("cpp", narrower) for narrower in cpp.instruction_sets()[:-1]]
    for backend, forced in variants:
        ops = hop.bind(fused(backend))
        error = parity.require(_on(forced, partial(hop.errors, ops)))
        ready[f"{backend}-{forced}" if forced else backend] = ops, forced, error
    for name, make in BASELINES.items():
        if name == "pyg" and importlib.util.find_spec("torch_geometric") is None:
            notes[name] = "PyG is not installed"
        elif bytes_needed(name, hop.edges, hop.nodes.shape[-1], hop.dtype.itemsize) > free_bytes() / 2:
            notes[name] = "would run out of memory"
        else:
            ops = hop.bind(make)
            try:
                errors = hop.errors(ops)
            except NotImplementedError:
                notes[name] = f"PyTorch lacks an operator in {hop.dtype}"
                continue
            ready[name] = (
                ops,
                None,
                parity.require([e._replace(allowed=e.allowed * _BASELINE_SLACK) for e in errors]),
            )
    return ready, notes


def test_hop(benchmark: Any, results: Results, source: tuple[str, Tensor], suite: str, point: Point) -> None:
    torch.compiler.reset()
    hop = Hop(point, source[1])
    ready, notes = _contenders(hop, suite)
    origin = source[0] if (point.nodes, point.density) == (source[1].shape[1], "real") else "generated"

    # Both passes share the rounds, since a case may use pytest-benchmark's fixture only once.
    runs: dict[str, Run] = {}
    for name_of_pass, backward in PASSES.items():
        for name, (ops, forced, _) in ready.items():
            runs[f"{name_of_pass} {name}"] = run = partial(_on, forced, hop.runner(ops, backward=backward))
            if ON_GPU and not (
                name == "sparse" and backward
            ):  # embedding_bag's backward waits for the device.
                runs[f"{name_of_pass} {name}+graph"] = graphed(run)
        floor = hop.floor(backward=backward)
        runs[f"{name_of_pass} floor"] = graphed(floor) if ON_GPU else floor
    timings = interleave(runs, benchmark, budget=15.0 if suite == "hop" and point == PAPER else 3.0)

    for key, timing in timings.items():
        name_of_pass, name = key.split()
        contender = ready.get(name.removesuffix("+graph"))
        results.add(
            suite,
            **asdict(point),
            source=origin,
            **{"pass": name_of_pass},
            contender=name,
            **timing._asdict(),
            peak_mb=peak_megabytes(runs[key]) if name in ready else None,
            error=contender[2] if contender else None,
            note="",
        )
    for name_of_pass in PASSES:
        for name, note in notes.items():
            results.add(
                suite, **asdict(point), source=origin, **{"pass": name_of_pass}, contender=name, note=note
            )
        ms = {key.split()[1]: timing.ms for key, timing in timings.items() if key.split()[0] == name_of_pass}
        _check_targets(
            results, f"{point} {name_of_pass}", ms, point if suite == "hop" else None, PASSES[name_of_pass]
        )


def _check_targets(
    results: Results, label: str, ms: dict[str, float], point: Point | None, backward: bool
) -> None:
    if "cpp" in ms:
        best = min(ms[name] for name in BASELINES if name in ms)
        results.at_most(f"{label}, cpp / best baseline", ms["cpp"] / best, 1.05)
        if point == PAPER:
            results.at_least(f"{label}, dense / cpp", ms["dense"] / ms["cpp"], 6 if backward else 7)
            results.at_least(f"{label}, sparse / cpp", ms["sparse"] / ms["cpp"], 1.8 if backward else 2)
            results.at_most(f"{label}, cpp / floor", ms["cpp"] / ms["floor"], 1.7)
    elif "triton+graph" in ms and point == PAPER:
        results.at_least(
            f"{label}, compiled / triton, as graphs", ms["compiled+graph"] / ms["triton+graph"], 3
        )
        results.at_least(f"{label}, dense / triton, eager", ms["dense"] / ms["triton"], 4)
    elif "triton+graph" in ms and point == LARGE:
        results.at_most(f"{label}, triton / floor", ms["triton+graph"] / ms["floor"], 2)


def test_growth(benchmark: Any, results: Results, source: tuple[str, Tensor], rehearse: bool) -> None:
    """Ten times the batch may take ten times the time and memory, within a quarter."""
    small = REHEARSAL if rehearse else replace(PAPER, graphs=100)
    runs = {}
    for point in (small, replace(small, graphs=10 * small.graphs)):
        hop = Hop(point, source[1])
        ops = hop.bind(fused(fused_backends(hop.dtype)[0]))
        parity.require(hop.errors(ops))
        runs[str(point.graphs)] = hop.runner(ops, backward=True)
    timings = interleave(runs, benchmark)
    peaks = {graphs: peak_megabytes(run) for graphs, run in runs.items()}
    for graphs in runs:
        results.add("growth", graphs=graphs, **timings[graphs]._asdict(), peak_mb=peaks[graphs])
    few, many = runs
    results.at_most(f"time at B={many} / B={few}", timings[many].ms / timings[few].ms, 12.5)
    results.at_most(f"memory at B={many} / B={few}", peaks[many] / max(peaks[few], 1e-3), 12.5)
