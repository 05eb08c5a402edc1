"""Training many runs, each in one of a few processes that have a core or a GPU to themselves."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from amgn.data.submission import DEV_PREDICTIONS
from amgn.errors import UserError
from amgn.utils.atomic import write_text
from amgn.utils.process import keep_freed_memory
from amgn.utils.progress import progress
from amgn_train.data.cache import fingerprint
from amgn_train.ranks import join
from amgn_train.recipe import Recipe
from amgn_train.run import run

_STAMP = "study.txt"  # In a run's folder: what its dev predictions are of.
_BYTES_PER_PROCESS = 3 * 10**9


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    out: Path
    limit: int | None
    data: tuple[str, ...]  # Digests of the training and dev questions.

    @property
    def _stamp(self) -> str:
        return fingerprint(self.recipe.identity(), self.data)

    @property
    def finished(self) -> bool:
        stamp = self.out / _STAMP
        return (self.out / DEV_PREDICTIONS).exists() and stamp.exists() and stamp.read_text() == self._stamp

    def train(self) -> None:
        (self.out / _STAMP).unlink(missing_ok=True)
        keep_freed_memory(shapes_recur=self.recipe.frozen)
        with redirect_stdout(sys.stderr), join(self.recipe) as ranks:  # DeepSpeed logs to the table's stdout.
            run(self.recipe, self.out, self.limit, ranks)
        write_text(self.out / _STAMP, self._stamp)

    def train_quietly(self) -> None:
        log = self.out.with_suffix(".log")
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a", encoding="utf-8") as file, redirect_stderr(file):
            try:
                self.train()
            except UserError as error:
                raise UserError(f"{self.out}: {error}") from None


def default_processes() -> int:
    """One for each GPU, or else for each core, as far as the memory goes."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(torch.cuda.device_count() or cores, memory // _BYTES_PER_PROCESS), 1)


def _start_process(numbers: Any, threads: int) -> None:
    def leave_with_the_parent() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    threading.Thread(target=leave_with_the_parent, daemon=True).start()
    os.environ["LOCAL_RANK"] = str(numbers.get() % max(torch.cuda.device_count(), 1))
    torch.set_num_threads(threads)


def _side_by_side(tasks: Sequence[Callable[[], None]], processes: int, threads: int) -> Iterator[None]:
    """Yield as each task ends."""
    context = multiprocessing.get_context("spawn")
    numbers = context.SimpleQueue()
    for number in range(processes):
        numbers.put(number)
    pool = ProcessPoolExecutor(processes, context, _start_process, (numbers, threads))
    try:
        yield from (finished.result() for finished in as_completed(map(pool.submit, tasks)))
    except BrokenProcessPool:
        raise UserError("a run's process was killed. If memory ran out, lower --processes.") from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def train_all(jobs: Sequence[Job], processes: int) -> None:
    """Finish every job. The first runs alone on all the cores, and fills the cache that the others read."""
    waiting = [job for job in jobs if not job.finished]
    if len(waiting) == len(jobs):
        list(_side_by_side([waiting.pop(0).train], 1, torch.get_num_threads()))
    with progress("study", len(jobs), done=len(jobs) - len(waiting), unit="runs") as bar:
        # The other readers come last in the table and take longest, so they start first.
        for _ in _side_by_side([job.train_quietly for job in reversed(waiting)], processes, 1):
            bar.update()
