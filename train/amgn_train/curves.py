"""Training curves for TensorBoard."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter


class Curves:
    """Writes as it is called. `SummaryWriter` has a thread, which a full disk ends with a traceback."""

    def __init__(self, file: BinaryIO, first_step: int) -> None:
        self._writer = RecordWriter(file)
        self._write(file_version="brain.Event:2")
        # TensorBoard then forgets what a stopped run logged from this step on.
        self._write(step=first_step, session_log={"status": "START"})

    def add(self, step: int, **scalars: float) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._write(step=step, summary=summary_pb2.Summary(value=values))

    def _write(self, **fields: Any) -> None:
        self._writer.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()


@contextmanager
def open_curves(folder: Path, first_step: int) -> Iterator[Curves]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}").open("xb") as file:
        yield Curves(file, first_step)
