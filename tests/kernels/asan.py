"""Builds the C++ backend with AddressSanitizer and UBSan, and runs its tests: `make asan`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from amgn_kernels.backends import abi, cpp

ROOT = Path(__file__).parents[2]
TESTS = [
    "test_group_update.py",
    "test_hop_update.py",
    "test_relation_attention.py",
    "test_cpp.py",
    "test_graph_attention.py",
    "test_graph_layers.py",
    "test_graph_aggregate.py",
    "test_amgn_conv.py",
]


def build(folder):
    """The widest instruction set here, and the portable code at AVX-512's width."""
    flags = "-Og -fsanitize=address,undefined -fno-sanitize-recover=all -DAMGN_PORTABLE_LANES=16 -Wno-psabi"
    names = {"portable", cpp.instruction_set()}
    command = [sys.executable, "setup.py", "-q", "build_ext", "--build-lib", folder, "--build-temp", folder]
    environment = os.environ | {"AMGN_LIBRARIES": ",".join(names), "AMGN_CXXFLAGS": flags}
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    return names


def runtime(name):
    return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        with tempfile.TemporaryDirectory() as folder:
            names = build(folder)
            # Python does not free everything at exit, so leaks are not checked.
            preload = {
                "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
                "ASAN_OPTIONS": "detect_leaks=0",
            }
            command = [sys.executable, "-m", "tests.kernels.asan", folder, *names]
            sys.exit(subprocess.run(command, cwd=ROOT, env=os.environ | preload).returncode)
    abi.LIBRARIES = Path(sys.argv[1]) / "amgn_kernels/backends"
    skipped = ["triton", "cuda", "reference", *set(cpp.INSTRUCTION_SETS) - set(sys.argv[2:])]
    # The dtype changes only how a row is loaded and stored, which the small cases cover.
    skipped.append("((enough_graphs or papers_shape) and (fp16 or bf16))")
    # The portable code differs only in the width of a row's vectors, which they cover too.
    if len(sys.argv[2:]) > 1:
        skipped.append("((enough_graphs or papers_shape) and portable)")
    paths = [str(Path(__file__).with_name(name)) for name in TESTS]
    sys.exit(pytest.main(["-q", "--capture=sys", *paths, "-k", f"not ({' or '.join(skipped)})"]))
