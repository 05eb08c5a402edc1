"""amgn's own retriever: documents or texts, searched by BM25 in memory or in a saved index."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from tantivy import Query

from amgn.data.example import Example, Paragraph
from amgn.data.records import parse_question
from amgn.errors import UserError
from amgn.retrieval import indexing
from amgn.retrieval.access import barred
from amgn.retrieval.documents.files import (
    INDEX_MARKER,
    Source,
    describe_by_cause,
    describe_left_out,
    display_name,
    existing_paths,
    find_files,
    is_index,
)
from amgn.retrieval.documents.in_memory import Texts, held_blocks
from amgn.retrieval.documents.limits import Allowance, OverLimitError
from amgn.retrieval.folder import converted, open_index, write_index
from amgn.retrieval.hops import retrieve
from amgn.retrieval.index import Index, content_key, copy_passages, one_of, summed, weighted
from amgn.retrieval.manifest import FORMAT_VERSION, Manifest
from amgn.retrieval.passages import Passage, PassageParagraph, split_passages, without_copies
from amgn.retrieval.retriever import Retriever, take_turns, unanswered
from amgn.retrieval.terms import asked_small_names, mentions, names, phrases, terms
from amgn.text.names import subject

FEW = 50  # The selector reads all of so many passages, with no search.

# Weights in the searches, where a word of the question in a passage's text has 1.
_ANSWERED, _MENTIONED_WORD, _MENTIONED_NAME = 0.3, 0.4, 0.55
_MOST_MENTIONS = 100
_COPIES = 200

Warn = Callable[[str], object]
_warn = partial(warnings.warn, stacklevel=2)


class Collection(Retriever):
    """Documents that are read and indexed once, for any number of questions.

    Make one with `read`, `from_texts` or `open`. `left_out` gives the cause for each file or folder that was
    not read, by its name.
    """

    def __init__(self, index: Index, manifest: Manifest, private: int = 0) -> None:
        """`private` has the mode bits that a saved copy must not have."""
        self._index, self._manifest, self._private = index, manifest, private
        self.left_out, self.edition, index.files = manifest.left_out, manifest.edition, manifest.names()

    @classmethod
    def read(cls, sources: Source | Iterable[Source], warn: Warn = _warn) -> Self:
        """Read files and folders into memory, or `open` the one saved index that is named.

        `warn` is given one line that names any files that were left out.
        """
        paths = list(existing_paths(sources))
        if len(paths) == 1 and is_index(paths[0]):
            return cls.open(paths[0], warn)
        found, index = find_files(paths, stream=False), Index.in_memory()
        with index.writing() as writer:
            update = indexing.index_files(index, writer, paths, found, Manifest(), Allowance.in_memory())
            writer.describe({})
            writer.commit()
        if found.left_out:
            warn(describe_left_out(found.left_out))
        return cls(index, update.manifest, barred(found.documents))

    @classmethod
    def from_texts(
        cls, texts: Texts, *, titles: Iterable[str] | None = None, ids: Iterable[str | int] | None = None
    ) -> Self:
        """Index texts in memory.

        Args:
            texts: Each is a string or a list of its sentences. A mapping gives them by their ids.
            titles: One for each text. The model reads them, and a second hop follows them.
            ids: One for each text, which its quotes carry as a string. By default, its position.
        """
        index, allowance = Index.in_memory(), Allowance.in_memory()
        passages = split_passages(held_blocks(texts, titles, ids, allowance), (), "", allowance)
        with index.writing() as writer:
            try:
                if not indexing.add_passages(writer, passages, source=1):
                    raise UserError("the texts are all blank")
            except OverLimitError as error:
                raise UserError(str(error)) from None
            writer.describe({})
            writer.commit()
        return cls(index, Manifest())

    @classmethod
    def open(cls, folder: Source, warn: Warn = _warn) -> Self:
        """Open what `amgn index` or `save` wrote. `warn` is given one line if its files have changed."""
        index, manifest = open_index(Path(folder))
        name = display_name(Path(folder))
        if manifest.version != FORMAT_VERSION:
            warn(f"the index {name} is converted each time it is opened, until `amgn index` updates it.")
            index, manifest = converted(index), replace(manifest, version=FORMAT_VERSION)
        if changed := indexing.changes(manifest):
            files = describe_by_cause(changed)
            warn(f"the files of the index {name} have changed: {files}. Run `amgn index` again.")
        return cls(index, manifest, barred([Path(folder, INDEX_MARKER)]))

    def save(self, folder: Source) -> None:
        """Write it as `amgn index` would. Only an index or an empty folder is replaced."""
        with write_index(Path(folder), lambda _: self._private) as (index, _), index.writing() as writer:
            copy_passages(self._index, writer)
            writer.describe(self._manifest.to_json(Path(folder)))
            writer.commit()

    def __len__(self) -> int:
        """The number of passages."""
        return len(self._index)

    def __iter__(self) -> Iterator[Passage]:
        return (passage for _, passage in self._index.in_order())

    def example(self, question: str, id: str = "0", hops: int = 2) -> Example:
        """The question with its candidates, for `Pipeline.predict` or `Pipeline.explain`."""
        return retrieve(self, Example(id, parse_question(question), ()), hops)

    def search(self, query: str, limit: int) -> list[Paragraph]:
        """The best passages by BM25."""
        asked = terms(query)
        # With no other word, as in "who is will", any small word may be a name.
        spelt = weighted("heading", asked_small_names(query, any_case=not asked))
        return self._best(summed(weighted("text", asked) + spelt), limit)

    def follow(self, question: str, path: Sequence[Paragraph], limit: int) -> list[Paragraph]:
        """As for any retriever, but with the mentions matched against titles."""
        asked, rest, text = terms(question), terms(unanswered(question, path)), " ".join(path[-1].sentences)
        own, said = terms(subject(path[-1].display_title)), set(phrases(text))
        mentioned = [term for term in terms(mentions(text)) if term not in asked + own][:_MOST_MENTIONS]
        proper = self._index.known("name", (phrase for phrase, capital in said if capital))
        common = self._index.known("heading", (phrase for phrase, capital in said if not capital))
        onward = [
            *weighted("text", rest),
            *weighted("text", (term for term in asked if term not in rest), _ANSWERED),
            *weighted("title", mentioned, _MENTIONED_WORD),
            *weighted("name", sorted({*proper, *common}), _MENTIONED_NAME),
        ]
        onward_found, back_found = (
            [paragraph for paragraph in self._best(summed(query), limit + len(path)) if paragraph not in path]
            for query in (onward, weighted("text", dict.fromkeys(rest + own)))
        )
        return take_turns(onward_found[::2], onward_found[1::2], back_found)

    def look_up(self, name: str, question: str, limit: int) -> list[Paragraph]:
        """Those with that very title, or else those whose titles have most of its words."""
        titled = self._best(summed(weighted("text", terms(question)), one_of("name", names(name))), limit)
        return titled or self._best(summed(weighted("title", terms(name))), limit)

    def rarity(self, stem: str) -> float:
        return 1 - math.log(min(max(self._index.count("text", stem), 1), len(self))) / math.log(len(self) + 1)

    def everything(self) -> list[Paragraph]:
        return [passage.paragraph() for passage in self] if len(self) <= FEW else []

    def narrow(self, question: str, candidates: Sequence[Paragraph]) -> list[Paragraph]:
        """Settle which copies of a passage stay."""
        found = {
            paragraph.passage: paragraph
            for paragraph in candidates
            if isinstance(paragraph, PassageParagraph)
        }
        passages = without_copies(question, [*found, *self._copies(question, list(found))])
        return [found.get(passage) or passage.paragraph() for passage in passages]

    def _best(self, query: Query, limit: int) -> list[Paragraph]:
        return [passage.paragraph() for passage in self._index.best(query, limit)]

    def _copies(self, question: str, passages: Sequence[Passage]) -> list[Passage]:
        """Those of other files. The ones whose names are in the question or the passages are first."""
        if not (placed := [content_key(passage) for passage in passages if passage.places]):
            return []
        said = terms(" ".join([question, *(passage.body for passage in passages)]))
        query = summed(weighted("title", self._index.known("title", said)), one_of("content", placed))
        return self._index.best(query, _COPIES, copies=True)
