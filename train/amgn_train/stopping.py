"""Stopping every rank after the same step when any of them gets SIGTERM, as a pre-empted job does."""

import signal
import threading
from typing import Any, Self

import torch
from torch import Tensor, distributed

from amgn_train.ranks import Ranks

STATUS = 128 + signal.SIGTERM  # As a shell reports a process that the signal has ended.


class StopSignal:
    """Within the block, SIGTERM only asks to stop. Python gives signals to the main thread alone."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._received = ranks, False
        self._listens = threading.current_thread() is threading.main_thread()
        self._votes: Tensor = torch.zeros(())
        self._counted = torch.cuda.Event() if ranks.device.type == "cuda" else None

    def __enter__(self) -> Self:
        if self._listens:
            self._before = signal.signal(signal.SIGTERM, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        if self._listens:
            signal.signal(signal.SIGTERM, self._before or signal.SIG_DFL)

    def _receive(self, *_: Any) -> None:
        self._received = True

    def poll(self) -> bool:
        """Whether to stop. All ranks call this together after each step, and get the same answer.

        Several ranks get the count that the last call began, so that the host never waits for its device.
        """
        if self._ranks.world_size == 1:
            return self._received
        if self._counted:
            self._counted.synchronize()
        stops = bool(self._votes)
        votes = torch.full((), float(self._received), device=self._ranks.device)
        distributed.all_reduce(votes)
        self._votes = votes.to("cpu", non_blocking=True)
        if self._counted:
            self._counted.record()
        return stops

    def count(self) -> bool:
        """Whether any rank has had the signal by now. All ranks call this together, and wait."""
        return any(self._ranks.gather(self._received))
