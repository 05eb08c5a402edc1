"""The processes of one job. A plain run is a job of one."""

import atexit
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from amgn.errors import UserError
from amgn_train.recipe import Runtime

T = TypeVar("T")

# Ranks wait for each other through downloads, preparation and uneven shards.
_PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def wait(self) -> None:
        self.gather(None)

    def say(self, message: str) -> None:
        if self.is_main:
            print(message, file=sys.stderr, flush=True)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def join(runtime: Runtime) -> Iterator[Ranks]:
    """Join the job that a launcher started, if one did."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if not runtime.wants_deepspeed:
        yield Ranks(device)
        return
    if importlib.util.find_spec("deepspeed") is None:
        raise UserError("launchers and ZeRO settings need DeepSpeed: install amgn with its `train` extra")
    backend = "nccl" if device.type == "cuda" else "gloo"
    # DeepSpeed reads these. Left behind, they would make a later run in this process look launched.
    alone = {} if "RANK" in os.environ else {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    if not distributed.is_initialized():
        single: Any = {"store": distributed.HashStore(), "rank": 0, "world_size": 1} if alone else {}
        distributed.init_process_group(backend, timeout=_PATIENCE, **single)
        # DeepSpeed holds on to the group, so it must last for any later run in this process.
        atexit.register(_leave)
    os.environ.update(alone)
    try:
        yield Ranks(device, distributed.get_rank(), distributed.get_world_size())
    except BaseException:
        atexit.unregister(_leave)  # After a failure, it could wait for the other ranks.
        raise
    finally:
        for name in alone:
            del os.environ[name]
