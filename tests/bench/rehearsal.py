"""Rehearses `make gpu-check` in a fresh clone, with only a GPU image's packages: `make rehearse`."""

import csv
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from amgn_kernels.backends import abi, cpp
from bench.gpu_check import STEPS
from tests.environments import BRIEF, fresh_clone, python_with

IMAGE = [
    *("torch", "triton", "setuptools", "numpy", "torch-geometric", "transformers", "matplotlib", "psutil"),
    *("hypothesis", "pytest", "pytest-benchmark", "pytest-xdist"),
    *("pyarrow", "tensorboard", "lxml", "xxhash"),
]
# What the manual says to bring to such an image.
BROUGHT = ["deepspeed", "pydantic", "spacy", "chardet", "tantivy", "pyromark"]


def rehearse(folder):
    clone, python, results = (
        fresh_clone(folder / "clone"),
        python_with(IMAGE + BROUGHT, folder / "venv"),
        folder / "out",
    )
    # This tests the steps, and the full build is slow. So it builds one library, and is lent the wider ones.
    for name in cpp.instruction_sets()[1:]:
        shutil.copy(abi.LIBRARIES / f"libamgn_{name}.so", clone / "kernels/amgn_kernels/backends")
    environment = os.environ | {
        "AMGN_CXXFLAGS": "-O0",
        "AMGN_LIBRARIES": "portable",
        "PYTHONPATH": str(BRIEF),
    }
    command = [
        "make",
        "gpu-check",
        f"PYTHON={python}",
        "VENV=.venv",
        f"ARGS=--rehearse --minutes 60 --results {results}",
    ]
    subprocess.run(command, cwd=clone, env=environment, check=True)

    outcomes = {step: json.loads((results / f"check-{step}.json").read_text())["outcomes"] for step in STEPS}
    assert {how for parts in outcomes.values() for how in parts.values()} == {"passed"}
    with (results / "hop.csv").open() as file:
        assert {"cpp", "triton", "sparse", "floor"} <= {
            row["contender"] for row in csv.DictReader(file) if row["ms"]
        }
    for name in (
        "headline/hop.csv",
        "tiles.csv",
        "tiles.json",
        "attention.csv",
        "layers.csv",
        "relational.csv",
        "training.csv",
        "step.csv",
    ):
        assert (results / name).stat().st_size


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        rehearse(Path(temporary))
