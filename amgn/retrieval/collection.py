"""Narrowing many passages to the few dozen that the selector reads."""

import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Self

import numpy as np

from amgn.data.example import Example
from amgn.data.records import parse_question
from amgn.errors import UserError
from amgn.retrieval.documents.files import FORMATS, Source, describe_left_out, find_files
from amgn.retrieval.passages import Passage, read_passages
from amgn.retrieval.rivals import without_rivals
from amgn.retrieval.titles import words
from amgn.text.titles import subject
from amgn.text.words import TERM, fold

CANDIDATES = 50
# A second hop often shares no word with the question, but the first hop names its title.
_FOLLOWED, _LINKED = 5, 10
_TITLE_WORDS = 8

_warn = partial(warnings.warn, stacklevel=2)


def _terms(texts: Iterable[str], *, ids: bool) -> Any:
    import bm25s

    # The default pattern would lose the "2" of "Hall 2" and all of "2.0".
    return bm25s.tokenize(
        list(map(fold, texts)),
        token_pattern=TERM.pattern,
        stopwords="en",
        return_ids=ids,
        show_progress=False,
    )


class Collection:
    """Documents that are read and indexed once, for any number of questions.

    `left_out` gives the cause for each file or folder that was not read, by its name.
    """

    def __init__(self, passages: Sequence[Passage], left_out: Mapping[str, str] | None = None) -> None:
        self.passages, self.left_out = passages, dict(left_out or {})
        if not passages:
            hint = describe_left_out(left_out) if left_out else f"in folders, amgn reads {', '.join(FORMATS)}"
            raise UserError(f"the documents hold no text; {hint}")
        self._index: Any = None
        self._by_name = defaultdict(list)
        if len(passages) > CANDIDATES:
            import bm25s

            self._index = bm25s.BM25()
            # Its scores divide by the mean length, so each passage has at least the word "_".
            texts = (" ".join([*dict.fromkeys(p.places + p.headings), p.body, "_"]) for p in passages)
            self._index.index(_terms(texts, ids=True), show_progress=False)
            key = cache(lambda name: words(subject(name)))
            for position, passage in enumerate(passages):
                for name in passage.places + passage.headings:
                    self._by_name[key(name)].append(position)

    @classmethod
    def read(
        cls,
        sources: Source | Iterable[Source],
        warn: Callable[[str], object] = _warn,
    ) -> Self:
        """From files and folders. `warn` is given one line that names any files that were left out."""
        found = find_files(sources)
        collection = cls(read_passages(found), found.left_out)
        if found.left_out:
            warn(describe_left_out(found.left_out))
        return collection

    def search(self, question: str) -> list[int]:
        """Positions of the best passages by BM25, then of those whose titles the very best mention."""
        if self._index is None:
            return self._without_copies(question, range(len(self.passages)))
        scores = self._index.get_scores_from_ids(self._index.get_tokens_ids(_terms([question], ids=False)[0]))
        best = self._without_copies(question, np.argsort(-scores, kind="stable").tolist())
        phrases = {
            said[start : start + count]
            for said in (words(self.passages[position].body) for position in best[:_FOLLOWED])
            for start in range(len(said))
            for count in range(1, _TITLE_WORDS + 1)
        }
        named = (self._by_name[phrase] for phrase in phrases & self._by_name.keys())
        linked = {max(positions, key=scores.__getitem__) for positions in named} - set(best)
        return best + sorted(linked, key=lambda position: (-scores[position], position))[:_LINKED]

    def _without_copies(self, question: str, positions: Iterable[int]) -> list[int]:
        """The first `CANDIDATES`. Copies of a passage would crowd out a second hop.

        A copy stays if the question or another passage names what tells its file from the first's.
        """
        firsts: dict[tuple[tuple[str, ...], str], int] = {}
        copies = []
        for position in positions:
            passage = self.passages[position]
            if (first := firsts.setdefault((passage.headings, passage.body), position)) != position:
                copies.append((position, first))
            if len(firsts) == CANDIDATES:
                break
        kept = list(firsts.values())
        if copies:
            said = set(words(" ".join([question, *(body for _, body in firsts)])))
            names = cache(lambda places: said.intersection(words(" ".join(places))))
            kept += [c for c, f in copies if names(self.passages[c].places) - names(self.passages[f].places)][
                :_LINKED
            ]
        return kept

    def example(self, question: str, id: str = "0") -> Example:
        question = unicodedata.normalize("NFC", parse_question(question))
        found = [self.passages[i] for i in self.search(question)]
        paragraphs = tuple(found[i].paragraph() for i in without_rivals(question, found))
        return Example(id, question, paragraphs, retrieved=True)
