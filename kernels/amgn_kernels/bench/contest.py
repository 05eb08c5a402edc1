"""A workload on every backend, beside the baselines and the floor: parity, then one interleaved run."""

import importlib.util
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from amgn_kernels import parity
from amgn_kernels.backends import BACKENDS, cpp, load, refusal, serves
from amgn_kernels.bench.timing import (
    DEVICE,
    Run,
    free_bytes,
    graphed,
    interleave,
    peak_megabytes,
    quick_collections,
)
from amgn_kernels.bench.workloads import Maker, Workload

PASSES = {"forward": False, "forward+backward": True}
FLOORS = ("floor", "no-op")  # Contenders that do not compute the op.
Row = dict[str, Any]

# Sums in 16 bits lose more than the reference does. That is the baselines' own affair, up to a point.
_BASELINE_SLACK = 10


@dataclass
class _Entry:
    run: Run | None  # None if it cannot run, and then the note says why.
    error: float | None = None
    note: str = ""


def fused_backends(dtype: torch.dtype, op: str | None = None) -> list[str]:
    """Those that run here and serve `op`, the fastest first. Triton's interpreter comes last."""
    names = [name for name in BACKENDS if name != "reference" and refusal(name, DEVICE, dtype) is None]
    names = [name for name in names if op is None or serves(name, op)]
    return sorted(names, key=lambda name: name == "triton" and load(name).INTERPRETED)


def _on(instruction_set: str | None, run: Callable[[], Any]) -> Any:
    if instruction_set is None:
        return run()
    with cpp.use_instruction_set(instruction_set):
        return run()


def _ours(work: Workload, backward: bool, narrower: bool) -> dict[str, _Entry]:
    variants: list[tuple[str, str | None]] = [(name, None) for name in fused_backends(work.dtype, work.op)]
    if narrower and ("cpp", None) in variants:
        variants += [("cpp", name) for name in cpp.instruction_sets()[:-1]]
    entries = {}
    for backend, forced in variants:
        make = work.fused(backend)
        error = parity.require(_on(forced, partial(work.errors, make, backward=backward)))
        run = partial(_on, forced, work.runner(make, backward=backward))
        entries[f"{backend}-{forced}" if forced else backend] = _Entry(run, error)
    return entries


def _fastest(entries: Mapping[str, _Entry]) -> _Entry:
    runs = {form: entry.run for form, entry in entries.items() if entry.run}
    if len(runs) < 2:
        return entries[next(iter(runs or entries))]
    timings = interleave(runs, budget=0.3)
    return entries[min(runs, key=lambda form: timings[form].ms)]


def _baseline(work: Workload, name: str, form: str, make: Maker, backward: bool) -> _Entry:
    if name == "pyg" and importlib.util.find_spec("torch_geometric") is None:
        return _Entry(None, note="PyG is not installed")
    if work.bytes_needed(name) > free_bytes() / 2:
        return _Entry(None, note="would run out of memory")
    try:
        errors = work.errors(make, backward=backward, fused=False)
    except RuntimeError as error:  # An operator that PyTorch lacks here, or that does not compile.
        return _Entry(None, note=f"does not run: {str(error).strip().splitlines()[0].split('. ')[0][:100]}")
    if not all(e.error <= e.allowed * _BASELINE_SLACK for e in errors):
        return _Entry(None, max(e.error for e in errors), "differs from the reference")
    return _Entry(work.runner(make, backward=backward), max(e.error for e in errors), form)


def _entries(work: Workload, backward: bool, narrower: bool, without: Collection[str]) -> dict[str, _Entry]:
    entries = _ours(work, backward, narrower)
    for name, forms in work.baselines().items():
        if name not in without:
            entries[name] = _fastest(
                {f: _baseline(work, name, f, make, backward) for f, make in forms.items()}
            )
    if floors := work.floors(backward=backward):
        entries["floor"] = _fastest({form: _Entry(run, note=form) for form, run in floors.items()})
    if DEVICE.type == "cuda":
        for name, entry in list(entries.items()):
            # embedding_bag's backward waits for the device, so it cannot be captured.
            if entry.run and not (name == "sparse" and backward):
                entries[f"{name}+graph"] = _Entry(graphed(entry.run), entry.error)
    entries["no-op"] = _Entry(work.no_op(backward=backward), note="an autograd Function that does nothing")
    return entries


@quick_collections()
def compete(
    work: Workload,
    benchmark: Any = None,
    *,
    budget: float = 3.0,
    narrower: bool = False,
    without: Collection[str] = (),
) -> list[Row]:
    """Time every contender, forward and with backward, and return a row for each.

    Args:
        benchmark: pytest-benchmark's fixture, if there is one.
        budget: about how many seconds to spend timing.
        narrower: also time the C++ backend's narrower instruction sets.
        without: baselines to leave out.
    """
    torch.compiler.reset()
    entries = {
        (name_of_pass, name): entry
        for name_of_pass, backward in PASSES.items()
        for name, entry in _entries(work, backward, narrower, without).items()
    }
    # Both passes share the rounds, since a case may use pytest-benchmark's fixture only once.
    timings = interleave({" ".join(key): e.run for key, e in entries.items() if e.run}, benchmark, budget)
    rows = []
    for (name_of_pass, name), entry in entries.items():
        ms, spread = timings.get(f"{name_of_pass} {name}", (None, None))
        measured = entry.run is not None and name not in FLOORS and not name.endswith("+graph")
        peak = peak_megabytes(entry.run) if entry.run and measured else None
        rows.append(
            {**asdict(work.case), "source": work.source, "pass": name_of_pass, "contender": name}
            | {"ms": ms, "spread": spread, "peak_mb": peak, "error": entry.error, "note": entry.note}
        )
    return rows


def best_times(rows: list[Row], name_of_pass: str) -> dict[str, float]:
    """Each contender's milliseconds in one pass, as a CUDA graph where that is faster."""
    best: dict[str, float] = {}
    for row in rows:
        if row["pass"] == name_of_pass and row["ms"]:
            name, ms = row["contender"].removesuffix("+graph"), float(row["ms"])
            best[name] = min(best.get(name, ms), ms)
    return best
