"""A frozen encoder's states, computed once and kept in the cache under the tokens that they are of."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import torch
from torch import Tensor, nn
from tqdm import tqdm

from amgn.errors import UserError
from amgn.features.batch import by_length, collate_tokens
from amgn.features.features import Features
from amgn.nn import encoder, precision, speedups
from amgn.nn.lora import saved_state
from amgn.readers.joint import STATE_DTYPE, JointReader
from amgn.utils.checksums import checksum_bytes, digest_files
from amgn.utils.process import release_freed_memory
from amgn.utils.progress import progress
from amgn_train.data.cache import Cache, Rows, fingerprint
from amgn_train.data.rows import Prepared
from amgn_train.ranks import Ranks

SHARD = 64  # Questions in a file, and so the most work that a stopped run loses.

_BATCH_SIZE = 8
_SCHEMA = pyarrow.schema([("states", pyarrow.large_binary())])
_size = partial(tqdm.format_sizeof, suffix="B")

Places = Mapping[str, tuple[str, int]]  # By the name of a row's tokens: its shard, and where it is in that.


def _name(row: Features) -> str:
    return checksum_bytes(np.array([row.input_ids, row.type_ids], dtype=np.int32).data)


def _padded(cache: Cache, hidden: int, places: Places, rows: Sequence[Features]) -> Tensor:
    """(B, L, H). A shard is mapped only while it is read, so that its pages never count as our memory."""
    bits = np.empty((len(rows), max(len(row.input_ids) for row in rows), hidden), dtype=np.int16)
    for padded, row in zip(bits, rows, strict=True):
        key, at = places[_name(row)]
        states = np.frombuffer(cache.again(key)["states"][at].as_buffer(), np.int16).reshape(-1, hidden)
        padded[: len(states)], padded[len(states) :] = states, 0
    return torch.from_numpy(bits).view(STATE_DTYPE)


class States:
    """The states that a frozen reader's encoder gives. Nothing above the encoder enters their keys.

    Args:
        reader: Set up for prediction, in the precision "auto".
        cache: The preparation cache.
    """

    def __init__(self, reader: JointReader, cache: Cache) -> None:
        model: Any = reader.encoder
        self._reader, self._hidden = reader, model.config.hidden_size
        source = fingerprint(
            model.fingerprint.digest.tolist(),
            model.config.to_json_string(),
            reader.device.type,
            precision.resolve("auto", reader.config, reader.device),
            digest_files(Path(str(module.__file__)) for module in (encoder, precision, speedups)),
            version("transformers"),
        )
        self._cache = cache.within(f"states-{source}")

    def _encode(self, rows: Sequence[Features]) -> Iterator[Rows]:
        found = {}
        for batch in by_length([row.input_ids for row in rows], _BATCH_SIZE):
            ids, types = [rows[i].input_ids for i in batch], [rows[i].type_ids for i in batch]
            with torch.inference_mode():
                states = self._reader.run_encoder(collate_tokens(ids, types, self._reader.device)).cpu()
            for i, own, tokens in zip(batch, states.view(torch.int16).numpy(), ids, strict=True):
                found[i] = own[: len(tokens)].tobytes()
        yield [{"states": found[i]} for i in range(len(rows))]

    def of_batch(self, rows: Sequence[Features]) -> Tensor:
        """The padded states of a batch that later runs will read too, such as one of dev questions."""
        names = list(map(_name, rows))
        key = fingerprint(names)
        self._cache.table(key, _SCHEMA, partial(self._encode, rows))
        return _padded(self._cache, self._hidden, {name: (key, at) for at, name in enumerate(names)}, rows)

    def store(self, rows: Prepared[Features], ranks: Ranks) -> partial[Tensor]:
        """Encode what the cache lacks. All ranks call this together.

        Returns:
            A function from any of these rows to their padded states, which does not hold the encoder.

        Raises:
            UserError: The disk has too little room.
        """
        lengths, places, shards = rows.lengths(), dict[str, tuple[str, int]](), list[tuple[str, range]]()
        for first in range(0, len(lengths), SHARD):
            span = range(first, min(first + SHARD, len(lengths)))
            names = list(map(_name, rows.take(span)))
            shards.append((key := fingerprint(names), span))
            places |= {name: (key, at) for at, name in enumerate(names)}
        lacking = {key: int(lengths[span].sum()) for key, span in shards if key not in self._cache}
        self._check_room(int(lengths.sum()), sum(lacking.values()), ranks)

        def build(span: range) -> Iterator[Rows]:
            return self._encode(rows.take(span))

        # Each rank begins with its own share. On a disk of its own, it goes on to encode the others' too.
        order = sorted(range(len(shards)), key=lambda at: (at - ranks.rank) % ranks.world_size)
        with progress("encoding", len(lengths), show=ranks.is_main and bool(lacking)) as bar:
            for key, span in (shards[at] for at in order):
                self._cache.table(key, _SCHEMA, partial(build, span))
                bar.update(len(span))
                if key in lacking:
                    release_freed_memory()
        return partial(_padded, self._cache, self._hidden, places)

    def _check_room(self, tokens: int, lacking: int, ranks: Ranks) -> None:
        each, folder = self._hidden * STATE_DTYPE.itemsize, self._cache.folder.parent
        for needed, free in ranks.gather((lacking * each, shutil.disk_usage(folder).free)):
            if needed > free:
                raise UserError(
                    f"the encoder's states need {_size(needed)} more in {folder}, which has {_size(free)} "
                    "free. Make room, or set cache_dir to a folder on a larger disk."
                )
        state = f"{_size(lacking * each)} is still to be written" if lacking else "all of it is there"
        ranks.say(f"reader: the encoder's states take {_size(tokens * each)} in {folder}, and {state}")


def forecast(tokens: int, hidden: int, cache: Cache) -> str:
    """The most disk that so many tokens' states need. The true figure is known once paragraphs are chosen."""
    most, free = tokens * hidden * STATE_DTYPE.itemsize, shutil.disk_usage(cache.folder).free
    return (
        f"the encoder's states will take up to {_size(most)} in {cache.folder}, which has {_size(free)} free"
    )


def saved_part(encoder: nn.Module) -> nn.Module:
    """What a saved model keeps of a frozen encoder. It stands in for it, so that no engine holds the rest."""
    kept = nn.Module()
    for name, value in saved_state(encoder).items():
        *path, leaf = name.split(".")
        owner = kept
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, nn.Module())
            owner = owner.get_submodule(step)
        owner.register_buffer(leaf, value)
    return kept
