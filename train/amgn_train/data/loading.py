"""From rows to the device: batches are padded to few lengths, built ahead, and copied without waiting."""

import io
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from amgn.features.batch import Batch, TokenBatch
from amgn.readers.cogqa.data import RowBatch
from amgn.readers.decomprc.data import CoreBatch
from amgn.readers.dfgn.model import EntityBatch
from amgn.readers.judge import CaseBatch
from amgn.readers.passage import PassageBatch
from amgn.selectors.candidates import CandidateBatch, PairBatch

T = TypeVar("T")

MAX_LENGTHS = 16  # A GPU plans attention, and records the LSTMs, once for each length.
_MULTIPLE, _SMALL_MULTIPLE = 32, 16
_WORKERS, _AHEAD = 2, 4

# The fields whose last axis is the tokens', or that hold such fields. Zeros there mean padding.
_BY_TOKEN: dict[type, tuple[str, ...]] = {
    TokenBatch: TokenBatch._fields,
    Batch: ("tokens", "question_mask", "context_mask"),
    EntityBatch: ("joint",),
    PassageBatch: ("tokens", "allowed"),
    RowBatch: ("passages", "hops"),
    CoreBatch: ("passages",),
    CaseBatch: ("tokens",),
    PairBatch: ("tokens", "question_mask"),
    CandidateBatch: ("pairs",),
}


def pad_tokens(batch: Any, max_length: int) -> Any:
    """The batch at the next of MAX_LENGTHS lengths. One of an unknown kind is left as it is."""
    if isinstance(batch, Tensor):
        step = _MULTIPLE * -(-max_length // (_MULTIPLE * MAX_LENGTHS))
        return F.pad(batch, (0, min(-batch.shape[-1] % step, max_length - batch.shape[-1])))
    if not (names := _BY_TOKEN.get(type(batch))):
        return batch
    batch = batch._replace(**{n: pad_tokens(getattr(batch, n), max_length) for n in names})
    return _pad_above_encoder(batch) if isinstance(batch, Batch) and batch.states is not None else batch


def _pad_above_encoder(batch: Batch) -> Batch:
    """With no encoder to run, planning each new shape of a product would take a third of a step."""
    assert batch.states is not None
    length, nodes = batch.context_mask.shape[1], -batch.spans.shape[1] % _SMALL_MULTIPLE
    return batch._replace(
        states=F.pad(batch.states, (0, 0, 0, length - batch.states.shape[1])),
        question_width=min(batch.question_width + -batch.question_width % _SMALL_MULTIPLE, length),
        spans=F.pad(batch.spans, (0, 0, 0, nodes)),
        paragraphs=F.pad(batch.paragraphs, (0, nodes), value=-1),
        edges=F.pad(batch.edges, (0, nodes, 0, nodes)),
    )


def to_device(batch: Any, device: torch.device) -> Any:
    """Copy a batch's tensors through pinned memory, which the host need not wait for."""
    if isinstance(batch, Tensor):
        return (batch.pin_memory() if device.type == "cuda" else batch).to(device, non_blocking=True)
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(to_device(part, device) for part in batch)
    if isinstance(batch, dict):
        return {key: to_device(part, device) for key, part in batch.items()}
    if is_dataclass(batch) and not isinstance(batch, type):
        return replace(batch, **{f.name: to_device(getattr(batch, f.name), device) for f in fields(batch)})
    return batch


def _as_bfloat16(bits: Tensor) -> Tensor:
    return bits.view(torch.bfloat16)


class _AsArrays(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return NotImplemented
        if value.dtype == torch.bfloat16:  # NumPy has no such type.
            return _as_bfloat16, (value.view(torch.int16),)
        return torch.from_numpy, (value.numpy(),)


class _Loaded(Dataset):
    """Gives bytes. The loader would hand over each tensor by a slow socket of its own."""

    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load

    def __getitem__(self, key: Any) -> bytes:
        with io.BytesIO() as file:
            _AsArrays(file, pickle.HIGHEST_PROTOCOL).dump(self._load(key))
            return file.getvalue()


def unchanged(item: T) -> T:
    return item


def _obey_only_the_parent(_worker: int) -> None:
    """A scheduler signals every process of a job, and the last step before its checkpoint needs data."""

    def leave_when_told() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=leave_when_told, daemon=True).start()


def load_ahead(load: Callable[[Any], T], keys: Iterable[Any]) -> Generator[T, None, None]:
    """`map`, in other processes. A thread would take the interpreter from the one that feeds the GPU."""
    loader = DataLoader(
        _Loaded(load),
        sampler=keys,
        batch_size=None,
        collate_fn=unchanged,
        num_workers=_WORKERS,
        worker_init_fn=_obey_only_the_parent if sys.platform == "linux" else None,
        prefetch_factor=_AHEAD,
        multiprocessing_context="fork",
    )
    yield from map(pickle.loads, loader)
