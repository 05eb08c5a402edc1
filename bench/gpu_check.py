"""Everything that needs a GPU, in one offline command: `make gpu-check`."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from amgn.atomic import write_text
from amgn_kernels.bench.results import hardware
from amgn_kernels.bench.timing import DEVICE
from amgn_kernels.doctor import versions
from bench.folders import default_folder

_NOT_THE_GPU = "cpp or ahead or on_host or cuda_source"


def _steps(results: Path, rehearse: bool, bench_args: list[str]) -> dict[str, list[str]]:
    parallel = (
        ["-n", str(min(os.cpu_count() or 1, 14))]
        if importlib.util.find_spec("xdist") and not rehearse
        else []
    )
    tests = ["pytest", "-q", "--tb=short", *parallel]
    selection = "triton and (star or inference)" if rehearse else f"not ({_NOT_THE_GPU})"
    options = ["--results", str(results), *["--rehearse"] * rehearse]
    suites = [f"bench/test_{name}.py" for name in ("hop", "layers", "model")]
    return {
        "parity, bitwise repeats and mixed-precision training": [
            *tests,
            "tests/kernels",
            "tests/train/test_mixed_precision.py",
            "-k",
            f"({selection}) or mixed_precision",
        ],
        "tile sweep": ["bench.tune_tiles", *options],
        "benchmarks": ["pytest", "-q", "--tb=short", *suites, *options, *bench_args],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to the benchmarks.")
    parser.add_argument("--results", type=Path)
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes, on the CPU and Triton's interpreter"
    )
    args, bench_args = parser.parse_known_args()
    if args.rehearse and not args.results:
        parser.error("--rehearse needs --results, so that it cannot replace real figures")
    if DEVICE.type != "cuda" and not args.rehearse:
        parser.error("torch finds no GPU. --rehearse tries the steps without one.")
    results = args.results or default_folder()
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    if DEVICE.type != "cuda":
        environment["TRITON_INTERPRET"] = "1"

    steps = []
    for name, command in _steps(results, args.rehearse, bench_args).items():
        print(f"== {name}", flush=True)
        start = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-m", *command], env=environment, stdout=subprocess.PIPE, text=True
        )
        print(done.stdout, flush=True)
        tally = done.stdout.strip().rpartition("\n")[2] if command[0] == "pytest" else ""
        steps.append(
            {
                "step": name,
                "passed": done.returncode == 0,
                "seconds": round(time.monotonic() - start),
                "tally": tally,
            }
        )
        write_text(
            results / "check.json",
            json.dumps({"hardware": hardware(), **versions(), "steps": steps}, indent=2) + "\n",
        )
    sys.exit(not all(step["passed"] for step in steps))


if __name__ == "__main__":
    main()
