"""Narrowing many passages to the few dozen that the selector reads."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from amgn.data.example import Example, subject
from amgn.data.records import parse_question
from amgn.documents.passages import Passage, find_files, read_passages
from amgn.errors import UserError

CANDIDATES = 50
# A second hop often shares no word with the question, but the first hop names its title.
_FOLLOWED, _LINKED = 5, 10
_TITLE_WORDS = 8


def _terms(texts: list[str]) -> list[list[str]]:
    import bm25s

    return bm25s.tokenize(texts, stopwords="en", return_ids=False, show_progress=False)


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.casefold()))


class Collection:
    """Documents that are read and indexed once, for any number of questions."""

    def __init__(self, passages: Sequence[Passage], skipped: int = 0) -> None:
        if not passages:
            raise UserError("the documents hold no text. In folders, amgn reads .txt and .md files.")
        self.passages, self.skipped = passages, skipped
        self._index: Any = None
        self._by_subject = defaultdict(list)
        if len(passages) > CANDIDATES:
            import bm25s

            self._index = bm25s.BM25()
            # Its scores divide by the mean length, so no passage may be empty.
            terms = [row or [""] for row in _terms([f"{p.title} {p.text}" for p in passages])]
            self._index.index(terms, show_progress=False)
            for position, passage in enumerate(passages):
                self._by_subject[_words(subject(passage.title))].append(position)

    @classmethod
    def read(cls, sources: str | Path | Iterable[str | Path]) -> Self:
        """From text and Markdown files, and folders of them."""
        files, skipped = find_files([sources] if isinstance(sources, str | Path) else sources)
        return cls(read_passages(files), skipped)

    def search(self, question: str) -> list[int]:
        """Positions of the best passages by BM25, then of those whose titles the very best mention."""
        if self._index is None:
            return list(range(len(self.passages)))
        scores = self._index.get_scores_from_ids(self._index.get_tokens_ids(_terms([question])[0]))
        best = np.argsort(-scores, kind="stable")[:CANDIDATES].tolist()
        phrases = {
            words[start : start + count]
            for words in (_words(self.passages[position].text) for position in best[:_FOLLOWED])
            for start in range(len(words))
            for count in range(1, _TITLE_WORDS + 1)
        }
        named = (self._by_subject[phrase] for phrase in phrases & self._by_subject.keys())
        linked = {max(positions, key=scores.__getitem__) for positions in named} - set(best)
        return best + sorted(linked, key=lambda position: (-scores[position], position))[:_LINKED]

    def example(self, question: str, id: str = "0") -> Example:
        question = unicodedata.normalize("NFC", parse_question(question))
        return Example(id, question, tuple(self.passages[i].paragraph() for i in self.search(question)))
