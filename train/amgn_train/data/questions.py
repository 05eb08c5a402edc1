"""The labelled questions of a run."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from amgn.data.example import Convention, Example, Paragraph
from amgn.data.files import DataSource, read
from amgn.data.records import parse_labelled
from amgn.features.labels import is_yes_or_no

CHUNK = 64


def content(example: Example) -> bytes:
    """What training reads of a question. Saved runs hold a digest of this, so its form must not change."""
    labels: Any = example.labels and [example.labels.answer, example.labels.facts]
    if example.labels and (example.labels.aliases or example.convention == "musique"):
        labels += [example.labels.aliases, [p.number for p in example.paragraphs]]
    return json.dumps(
        [example.question, [[p.title, p.sentences] for p in example.paragraphs], labels]
    ).encode()


class Questions:
    """Labelled sources, checked once and then streamed in turn as often as needed. `limit` is for each."""

    def __init__(self, sources: str | Sequence[str], limit: int | None, *, unique_ids: bool) -> None:
        self._sources = [DataSource(name) for name in ([sources] if isinstance(sources, str) else sources)]
        self._limit, self._unique_ids = limit, unique_ids
        digest, places = hashlib.sha256(), hashlib.sha256()
        self._count = self.most_gold = self.yes_no_count = 0
        self.has_unanswerable = False
        self.borrowed: Mapping[int, tuple[Paragraph, ...]] = {}  # What `BorrowingQuestions` add, by position.
        self.conventions: set[Convention] = set()
        self.mislabelled: list[str] = []  # Sources with supporting facts, none of which names a paragraph.
        for source in self._sources:
            most_gold, has_facts = 0, False
            for example in self._read(source):
                digest.update(content(example))
                places.update(f"{example.labels and example.labels.occurrence},".encode())
                self._count += 1
                most_gold = max(most_gold, len(example.distinct(example.gold())))
                self.yes_no_count += bool(example.labels and is_yes_or_no(example.labels))
                has_facts |= example.has_facts
                self.has_unanswerable |= bool(example.labels and example.labels.is_unanswerable)
                self.conventions.add(example.convention)
            self.most_gold = max(self.most_gold, most_gold)
            if has_facts and not most_gold:
                self.mislabelled.append(str(source))
        self.digest = digest.hexdigest()
        self.answer_places = places.hexdigest()  # Saved runs do not hold this, and the cache's keys do.

    def __len__(self) -> int:
        return self._count

    def _read(self, source: DataSource) -> Iterator[Example]:
        return read(source, parse_labelled, limit=self._limit, unique_ids=self._unique_ids)

    def __iter__(self) -> Iterator[Example]:
        return chain.from_iterable(map(self._read, self._sources))

    def chunks(self, shard: int, shards: int) -> Iterator[list[tuple[int, Example]]]:
        """Every `shards`-th run of examples, with their positions."""
        numbered = enumerate(self)
        return islice(iter(lambda: list(islice(numbered, CHUNK)), []), shard, None, shards)
