"""The labelled questions of a run."""

import hashlib
import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from amgn.data.example import Convention, Example
from amgn.data.files import read
from amgn.data.records import parse_labelled

CHUNK = 64


def _content(example: Example) -> bytes:
    """What training reads of a question. Saved runs hold a digest of this, so its form must not change."""
    labels: Any = example.labels and [example.labels.answer, example.labels.facts]
    if example.labels and (example.labels.aliases or example.convention == "musique"):
        labels += [example.labels.aliases, [p.number for p in example.paragraphs]]
    return json.dumps(
        [example.question, [[p.title, p.sentences] for p in example.paragraphs], labels]
    ).encode()


class Questions:
    """A labelled source, checked once and then streamed as often as needed."""

    def __init__(self, source: str, limit: int | None, *, unique_ids: bool) -> None:
        self._source, self._limit, self._unique_ids = source, limit, unique_ids
        digest = hashlib.sha256()
        self._count = self.most_gold = 0
        self.conventions: set[Convention] = set()
        for example in self:
            digest.update(_content(example))
            self._count += 1
            self.most_gold = max(self.most_gold, len(example.distinct(example.gold())))
            self.conventions.add(example.convention)
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Example]:
        return read(self._source, parse_labelled, limit=self._limit, unique_ids=self._unique_ids)

    def chunks(self, shard: int, shards: int) -> Iterator[list[tuple[int, Example]]]:
        """Every `shards`-th run of examples, with their positions."""
        numbered = enumerate(self)
        return islice(iter(lambda: list(islice(numbered, CHUNK)), []), shard, None, shards)
