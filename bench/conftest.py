from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

from amgn_kernels.bench.graphs import generate
from amgn_kernels.bench.results import Results
from bench import graphs
from bench.folders import default_folder

_RESULTS = pytest.StashKey[Results]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("amgn")
    group.addoption("--sweep", action="store_true", help="Also sweep B, N, D, density and dtype.")
    group.addoption("--rehearse", action="store_true", help="Tiny sizes, to check the benchmarks themselves.")
    group.addoption(
        "--graphs", type=Path, help="Saved graphs (.npz, .npy) or a HotpotQA file; else generated."
    )
    group.addoption(
        "--data", help="Labelled questions, for the benchmarks of prediction, commands and preparation."
    )
    group.addoption("--corpus", type=Path, help="JSON Lines of titles and sentences, for the index.")
    group.addoption("--model", type=Path, help="A trained model for prediction and the commands.")
    group.addoption("--against", type=Path, help="Another checkout, built in place, for the host's step.")
    group.addoption("--results", type=Path, help="Where to write; bench/results/MACHINE by default.")
    group.addoption(
        "--strict-targets", action="store_true", help="Fail if a speed or memory target is missed."
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("rehearse") and not config.getoption("results"):
        raise pytest.UsageError("--rehearse needs --results, so that it cannot replace real figures")
    config.stash[_RESULTS] = Results(config.getoption("results") or default_folder())


@pytest.fixture
def results(request: pytest.FixtureRequest) -> Results:
    torch.manual_seed(0)
    return request.config.stash[_RESULTS]


@pytest.fixture(scope="session")
def sweep(request: pytest.FixtureRequest) -> bool:
    return request.config.getoption("sweep")


@pytest.fixture(scope="session")
def rehearse(request: pytest.FixtureRequest) -> bool:
    return request.config.getoption("rehearse")


@pytest.fixture(scope="session")
def source(request: pytest.FixtureRequest) -> tuple[str, Tensor]:
    """A name for the graphs, and (B, N, N) of them."""
    path = request.config.getoption("graphs")
    try:
        return ("file", graphs.load(path)) if path else ("generated", generate(256))
    except (OSError, ValueError) as error:
        pytest.exit(f"--graphs: {error}", returncode=pytest.ExitCode.USAGE_ERROR)


def pytest_sessionfinish(session: pytest.Session) -> None:
    missed = not all(met for met, _ in session.config.stash[_RESULTS].targets)
    if missed and session.config.getoption("strict_targets"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    results = config.stash[_RESULTS]
    terminalreporter.section(f"targets; rows are in {results.folder}")
    for met, text in results.targets:
        terminalreporter.line(f"{'met   ' if met else 'MISSED'} {text}")
