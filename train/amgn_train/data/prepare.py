"""Preparation: examples become each component's training rows, once and in parallel."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import amgn
from amgn.data.example import Example
from amgn.errors import UserError
from amgn.nn.component import Component, DatasetSpec
from amgn.saving.components import place_tagger
from amgn.text.hub_tagger import HubTagger
from amgn.utils.checksums import digest_files
from amgn.utils.plugins import digest_plugin
from amgn.utils.progress import progress
from amgn_train.data.cache import Cache, Rows, fingerprint
from amgn_train.data.choices import Choice
from amgn_train.data.loading import unchanged
from amgn_train.data.questions import CHUNK, Questions
from amgn_train.data.rows import Prepared, schema_of
from amgn_train.data.tagging import tag_texts
from amgn_train.ranks import Ranks
from amgn_train.recipe import Recipe

T = TypeVar("T")

_ROOT = Path(amgn.__file__).parent
_MAX_DEFAULT_WORKERS = 16


class _Converted(IterableDataset):
    def __init__(self, questions: Questions, convert: Callable[[int, Example], Sequence[Any]]) -> None:
        self._questions, self._convert = questions, convert

    def __iter__(self) -> Iterator[tuple[int, Rows] | UserError]:
        worker = get_worker_info()
        try:
            for chunk in self._questions.chunks(*((worker.id, worker.num_workers) if worker else (0, 1))):
                yield len(chunk), [vars(row) for item in chunk for row in self._convert(*item)]
        except UserError as error:
            yield error  # Raised here, it would reach the user wrapped in the worker's traceback.


@dataclass
class _Text:
    text: str


@cache
def code_digest(*, readers: bool = True) -> list[str]:
    """Any change to amgn's code changes the cache's keys, since every reader prepares its own rows.

    Without `readers`, for what a selector decides, a change to a reader or to the graph does not.
    """
    apart = () if readers else (_ROOT / "readers", _ROOT / "graph")
    sources = [path for path in sorted(_ROOT.rglob("*.py")) if not any(map(path.is_relative_to, apart))]
    sources += sorted(Path(__file__).parent.glob("*.py"))
    return [digest_files(sources), version("spacy"), version("tokenizers")]


def _tagger(mentions: str) -> str:
    """A tagger is told apart by its content where it is a folder, and by its version where a package."""
    kind, _, name = mentions.partition(":")
    if name and Path(name).is_dir():
        return digest_files(sorted(path for path in Path(name).rglob("*") if path.is_file()))
    installed = entry_points(group="spacy_models", name=name) if kind == "spacy" else ()
    return next((point.dist.version for point in installed if point.dist), mentions)


class Preparation:
    def __init__(self, questions: Questions, recipe: Recipe, ranks: Ranks | None = None) -> None:
        self.questions, self._recipe = questions, recipe
        self._ranks = ranks or Ranks(torch.device("cpu"))
        self.cache = Cache(recipe.cache_dir)

    def key(self, kind: str, *settings: Any, readers: bool = True) -> str:
        questions, code = self.questions, code_digest(readers=readers)
        return f"{kind}-{fingerprint(questions.digest, questions.answer_places, code, settings)}"

    def rows(
        self, name: str, component: Component, spec: DatasetSpec, choice: Choice, learnt: Sequence[Path] = ()
    ) -> Prepared[Any]:
        """A component's training rows. All ranks call this together.

        Args:
            name: The component's.
            component: It has the tokenizer, and any tagger.
            spec: Of the part that is to be trained.
            choice: Each question's paragraphs. One that has none is left out.
            learnt: The weights of any earlier parts, which run to make the rows.
        """

        def convert(position: int, example: Example) -> Sequence[Any]:
            chosen = choice.paragraphs(position, example)
            return spec.rows(example, position, chosen) if chosen else []

        def texts(position: int, example: Example) -> list[_Text]:
            chosen = choice.paragraphs(position, example)
            return list(map(_Text, spec.texts_to_tag(example, chosen))) if chosen else []

        kind = type(component)
        settings = [
            *(kind.__qualname__, digest_plugin(kind)),
            *(component.tokenizer.to_str(), component.config.max_length),
            component.uses_mentions and _tagger(self._recipe.graph.mentions),
            *(spec.settings, choice.settings, digest_files(learnt)),
        ]
        key = self.key(name, *settings)
        if component.tagger and not all(self._ranks.gather(self.cache.find(key) is not None)):
            self._tag(component.tagger, self._prepare(self.key("tagger", *settings), _Text, texts))
        # A model on a GPU does not survive a fork.
        return self._prepare(key, spec.row_type, convert, forks=not learnt)

    def _tag(self, tagger: HubTagger, texts: Prepared[_Text]) -> None:
        """Before any fork, so that the workers only look the mentions up."""
        device = self._ranks.device
        reader = self._recipe.reader
        place_tagger(tagger, reader, device)
        name = fingerprint(
            _tagger(self._recipe.graph.mentions), device.type, reader.cpu_precision, code_digest()
        )
        cache = self.cache.within(f"mentions-{name}")
        tagger.known = tag_texts(tagger, texts.table["text"].to_pylist(), cache, self._ranks)
        tagger.model.cpu()

    def _prepare(
        self, key: str, row_type: type[T], convert: Callable[[int, Example], Sequence[T]], forks: bool = True
    ) -> Prepared[T]:
        workers = self._recipe.workers or min(os.cpu_count() or 1, _MAX_DEFAULT_WORKERS)
        workers = min(workers, -(-len(self.questions) // CHUNK)) if forks else 1

        def build() -> Iterator[Rows]:
            # The loader takes from its workers in turn, which keeps the file's order.
            loader = DataLoader(
                _Converted(self.questions, convert),
                batch_size=None,
                collate_fn=unchanged,
                num_workers=workers if workers > 1 else 0,
                multiprocessing_context="fork" if workers > 1 else None,
            )
            with progress(f"preparing for the {key.partition('-')[0]}", len(self.questions)) as bar:
                for item in loader:
                    if isinstance(item, UserError):
                        raise item
                    bar.update(item[0])
                    yield item[1]

        return Prepared(self.cache.table(key, schema_of(row_type), build), row_type)
