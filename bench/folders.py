"""Where the published results live."""

from pathlib import Path

from amgn_kernels.bench.results import machine_name


def default_folder() -> Path:
    return Path(__file__).parent / "results" / machine_name()
