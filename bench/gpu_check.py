"""Everything that needs a GPU, offline and with nothing installed from this project: `make gpu-check`.

It imports only the standard library until the native libraries are built.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [str(ROOT / folder) for folder in (".", "kernels", "train")]
# In order, each with its share of the time. What has never run on a GPU comes first.
STEPS = {"training": 6, "tiles": 2, "layers": 2, "model": 4, "benchmarks": 2, "sanitizer": 1.5, "parity": 2}
_MODELS = ("pydantic", "spacy", "transformers", "pyarrow", "tensorboard", "deepspeed")
_GRACE_SECONDS = 15  # After an interrupt, for pytest to print the failures that it has.
_NOT_THE_GPU = "cpp or ahead or on_host or cuda_source or onednn"
_PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfE", "-p", "no:cacheprovider"]
_KERNELS = [sys.executable, "-m", "amgn_kernels"]


class Step(NamedTuple):
    commands: dict[str, list[str]]
    missing: Sequence[str] = ()  # What it needs and this machine lacks.


def _absent(*modules: str) -> list[str]:
    return [name for name in modules if importlib.util.find_spec(name) is None]


def _sanitizer(rehearse: bool) -> Step:
    workload = [sys.executable, "-m", "bench.kernels.sanitized"]
    if rehearse:
        return Step({"its workload, without the sanitizer": [*workload, "--rehearse"]})
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    command = [str(program), "--error-exitcode", "1", "--print-limit", "20", "--tool"]
    tools = {tool: [*command, tool, *workload] for tool in ("racecheck", "synccheck", "memcheck")}
    return Step(tools, [] if program else ["compute-sanitizer"])


def _steps(results: Path, rehearse: bool, data: list[str], bench_args: list[str]) -> dict[str, Step]:
    tiny = ["--rehearse"] * rehearse
    options = ["--results", str(results), *tiny]
    workers = [] if rehearse or _absent("xdist") else ["-n", str(min(os.cpu_count() or 1, 14))]
    selection = "triton and (star or odd_sizes or ties_share)" if rehearse else f"not ({_NOT_THE_GPU})"
    headline = ["bench", "--headline", "--no-compile", "--results", str(results / "headline"), *tiny]

    def benchmarks(name: str) -> list[str]:
        return [*_PYTEST, f"bench/{name}.py", *options, *data, *bench_args]

    return {
        "training": Step(
            {"under the launcher": [sys.executable, "-m", "bench.launched", *options, *data]},
            _absent(*_MODELS),
        ),
        "tiles": Step(
            {"tile sweep": [*_KERNELS, "tune", *options], "headline timing": [*_KERNELS, *headline]}
        ),
        "layers": Step(
            {
                "fused layers": benchmarks("kernels/test_layers"),
                "knowledge graphs and heterogeneous graphs": benchmarks("kernels/test_relational"),
            },
            _absent("torch_geometric"),
        ),
        "model": Step(
            {
                "the step, with CUDA graphs and compiled": benchmarks("model/test_gpu_step"),
                "tests": [*_PYTEST, "tests/train/test_mixed_precision.py", "tests/nn/test_lstm.py"],
                "a step and a prediction, by stage": benchmarks("model/test_model"),
            },
            _absent(*_MODELS),
        ),
        "benchmarks": Step({"ops": benchmarks("kernels/test_hop")}),
        "sanitizer": _sanitizer(rehearse),
        "parity": Step(
            {
                **({} if rehearse else {"doctor": [*_KERNELS, "doctor"]}),
                "tests": [*_PYTEST, *workers, "tests/kernels", "-k", selection],
            }
        ),
    }


def stream(command: list[str], log: BinaryIO, seconds: float) -> str:
    """Run a command, copying its output to stdout and `log` as it comes. Returns how it ended."""
    deadline = time.monotonic() + seconds
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process: Any = subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes)

    def stop(how: signal.Signals) -> None:
        with suppress(ProcessLookupError):  # It has just ended.
            os.killpg(process.pid, how)

    interrupt = max(seconds - _GRACE_SECONDS, seconds / 2)
    timers = (
        threading.Timer(interrupt, stop, [signal.SIGINT]),
        threading.Timer(seconds, stop, [signal.SIGKILL]),
    )
    try:
        for timer in timers:
            timer.start()
        while chunk := process.stdout.read1():
            for sink in (sys.stdout.buffer, log):
                sink.write(chunk)
                sink.flush()
        status = process.wait()
    finally:
        for timer in timers:
            timer.cancel()
        stop(signal.SIGKILL)
    late = time.monotonic() >= deadline - (seconds - interrupt)
    return "passed" if status == 0 else "timed out" if late else "FAILED"


def _build() -> None:
    """Build in place whatever is out of date, and make the packages importable here and in each step."""
    print("== building the libraries", flush=True)
    if subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=ROOT).returncode:
        sys.exit("error: the libraries could not be built")
    sys.path[:0] = SOURCES
    os.environ["PYTHONPATH"] = os.pathsep.join([*SOURCES, *filter(None, [os.environ.get("PYTHONPATH")])])


def _arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to the benchmarks.")
    parser.add_argument(
        "--steps", nargs="+", choices=STEPS, default=list(STEPS), help="by default all, in order"
    )
    parser.add_argument("--results", type=Path, help="by default bench/results/MACHINE")
    parser.add_argument("--data", help="labelled questions to train on; by default the bundled sample")
    parser.add_argument(
        "--minutes", type=float, default=sum(STEPS.values()), help="for all the steps together"
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, in Triton's interpreter")
    args, bench_args = parser.parse_known_args()
    if args.rehearse and not args.results:
        parser.error("--rehearse needs --results, so that it cannot replace real figures")
    if missing := _absent(
        "torch", "triton", "numpy", "pytest", "pytest_benchmark", "hypothesis", "setuptools"
    ):
        parser.error(f"this needs {', '.join(missing)}")
    import torch

    if not torch.cuda.is_available():
        if not args.rehearse:
            parser.error("torch finds no GPU. --rehearse tries the steps without one.")
        os.environ["TRITON_INTERPRET"] = "1"
    return args, bench_args


def main() -> None:
    args, bench_args = _arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the running command is stopped too.
    start = deadline = time.monotonic()  # The build counts toward the first step's time.
    _build()
    from amgn_kernels.bench.results import hardware
    from amgn_kernels.doctor import versions
    from amgn_kernels.files import write_text
    from bench.folders import default_folder

    results = (args.results or default_folder()).resolve()
    results.mkdir(parents=True, exist_ok=True)
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", PYTHONUNBUFFERED="1")
    if args.rehearse:
        os.environ["AMGN_CACHE"] = str(results / "cache")
    data = (
        ["--data", os.path.abspath(args.data) if os.path.exists(args.data) else args.data]
        if args.data
        else []
    )
    steps = _steps(results, args.rehearse, data, bench_args)
    summary: dict[str, str] = {}
    for name in args.steps:
        commands, missing = steps[name]
        # What a step leaves unused goes to the next.
        deadline += 60 * args.minutes * STEPS[name] / sum(STEPS[step] for step in args.steps)
        outcomes = dict.fromkeys(
            commands, f"skipped: needs {', '.join(missing)}" if missing else "not finished"
        )

        def record(name: str = name, outcomes: dict[str, str] = outcomes, start: float = start) -> None:
            check = {"hardware": hardware(), **versions(), "seconds": round(time.monotonic() - start)}
            write_text(
                results / f"check-{name}.json", json.dumps(check | {"outcomes": outcomes}, indent=2) + "\n"
            )

        record()
        with (results / f"check-{name}.log").open("wb") as log:
            for part, command in {} if missing else commands.items():
                if (left := deadline - time.monotonic()) > 0:
                    print(f"== {name}: {part}", flush=True)
                    outcomes[part] = stream(command, log, left)
                    record()
        summary |= {f"{name}: {part}": outcome for part, outcome in outcomes.items()}
        start = time.monotonic()
    print(f"== results are in {results}", *(f"{part}: {how}" for part, how in summary.items()), sep="\n")
    sys.exit(not all(how.startswith(("passed", "skipped")) for how in summary.values()))


if __name__ == "__main__":
    main()
