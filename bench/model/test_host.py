"""The host's work in a training step, which sets the pace on GPUs and can be measured without one."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from amgn_kernels.bench.results import Results
from amgn_kernels.bench.timing import interleave

ROOT = Path(__file__).parents[2]
_ENGINES = {"ZeRO-2": ["zero_stage=2"], "ZeRO-3": ["zero_stage=3"], "one device": []}
_TARGETS = {"paper": 1.3, "paper-fast": 2.0}
_OURS, _OTHER = "this", "--against"


def _start(checkout: Path, *arguments: str) -> Any:
    path = os.pathsep.join(str(checkout.resolve() / folder) for folder in (".", "kernels", "train"))
    command = [sys.executable, str(ROOT / "bench/model/host_step.py"), *arguments]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        command, env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}, **pipes
    )


def _step(process: Any) -> None:
    print(file=process.stdin, flush=True)
    assert process.stdout.readline(), "the step failed"


def test_host_step(benchmark: Any, results: Results, rehearse: bool, request: pytest.FixtureRequest) -> None:
    pytest.importorskip("deepspeed")
    other = request.config.getoption("against")
    cases = [(_OURS, "paper-fast", "ZeRO-2"), *((_OURS, "paper", engine) for engine in _ENGINES)]
    cases += [(_OTHER, "paper", engine) for engine in _ENGINES if other]
    with ExitStack() as stack:
        processes = {
            (checkout, name, engine): stack.enter_context(
                _start(ROOT if checkout == _OURS else other, name, *_ENGINES[engine])
            )
            for checkout, name, engine in cases
        }
        found = {case: json.loads(process.stdout.readline()) for case, process in processes.items()}
        expected = found[_OTHER if other else _OURS, "paper", "one device"]["losses"]
        for case in (case for case in cases if case[1] == "paper"):
            assert found[case]["losses"] == pytest.approx(expected, rel=0.005), case
        runs = {" ".join(case): partial(_step, process) for case, process in processes.items()}
        timings = interleave(runs, benchmark, budget=0 if rehearse else 20.0)
    for checkout, name, engine in cases:
        ms, spread = timings[f"{checkout} {name} {engine}"]
        before = timings.get(f"{_OTHER} paper {engine}")
        ops, ratio = found[checkout, name, engine]["ops"], before and before.ms / ms
        label = "this" if checkout == _OURS else other.name
        results.add(
            "host", checkout=label, recipe=name, engine=engine, ms=ms, spread=spread, ops=ops, ratio=ratio
        )
        if ratio and (checkout, engine) == (_OURS, "ZeRO-2"):
            results.at_least(f"the host's step of {name} against {other.name}'s paper", ratio, _TARGETS[name])
