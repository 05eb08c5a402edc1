"""A question -> the few dozen candidates that the selector reads, by searching once for each hop."""

import unicodedata
from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np

from amgn.data.example import Example, Paragraph
from amgn.errors import UserError
from amgn.retrieval.clues import search_clues
from amgn.retrieval.retriever import Retriever

MAX_HOPS = 4

_RANKED, _KEPT = 50, 18  # Of the first search's results.
# For each later hop: how many paragraphs are taken after the best path so far, the next best, and so on.
_BEAMS = ((8, 6, 4, 4, 3, 2, 2, 1), (4, 3, 2, 2, 1, 1), (3, 2, 2, 1))
_NAMESAKES = 5

Path = tuple[Paragraph, ...]


def _key(paragraph: Paragraph) -> Hashable:
    return paragraph.layout()[0], paragraph.file, paragraph.id


def _readable(found: Iterable[Paragraph], without: Iterable[Paragraph] = ()) -> list[Paragraph]:
    """Each once. The retriever may be a user's."""
    kept: dict[Hashable, Paragraph] = {}
    for paragraph in found:
        if not (
            isinstance(paragraph, Paragraph)
            and isinstance(paragraph.sentences, list | tuple)
            and all(isinstance(sentence, str) for sentence in paragraph.sentences)
        ):
            raise UserError(f"a retriever must return Paragraph(title, sentences), got {paragraph!r:.80}")
        if not paragraph.is_blank:
            kept.setdefault(_key(paragraph), paragraph)
    skipped = set(map(_key, without))
    return [paragraph for key, paragraph in kept.items() if key not in skipped]


def _search(retriever: Retriever, question: str, hops: int) -> tuple[list[Paragraph], np.ndarray | None]:
    """A beam search. A path's weight is the product of the reciprocal ranks of its steps."""
    ranked = _readable(retriever.search(question, _RANKED))[:_RANKED]
    paths: list[tuple[Path, float]] = [((paragraph,), 1 / rank) for rank, paragraph in enumerate(ranked, 1)]
    candidates = ranked[:_KEPT]
    for beam in _BEAMS[: hops - 1]:
        paths = [
            ((*path, paragraph), weight / rank)
            for (path, weight), limit in zip(sorted(paths, key=lambda item: -item[1]), beam, strict=False)
            for rank, paragraph in enumerate(
                _readable(retriever.follow(question, path, limit), path)[:limit], 1
            )
        ]
        candidates += (path[-1] for path, _ in paths)
    if not (candidates := _readable(retriever.narrow(question, _readable(candidates)))):
        return [], None
    ranks = {_key(paragraph): rank for rank, paragraph in enumerate(ranked, 1)}
    own = [ranks.get(_key(paragraph), _RANKED) for paragraph in candidates]
    return candidates, search_clues(question, candidates, own, retriever.rarity)


def retrieve(retriever: Retriever, example: Example, hops: int = 2) -> Example:
    """Find a question's paragraphs. No model is run.

    Args:
        retriever: What is searched.
        example: Any paragraphs that it has are replaced.
        hops: The most paragraphs that an answer may need, from 1 to `MAX_HOPS`. Each takes a round of search.

    Returns:
        The example with the candidates for the selector, and with the means to look up more. It has none if
        nothing matches the question.
    """
    if not 1 <= hops <= MAX_HOPS:
        raise UserError(f"hops must be from 1 to {MAX_HOPS}, got {hops!r:.20}")
    question = unicodedata.normalize("NFC", example.question)
    example = replace(
        example,
        question=question,
        retrieved=True,
        look_up=lambda name: _readable(retriever.look_up(name, question, _NAMESAKES)),
    )
    if everything := _readable(retriever.everything()):
        return replace(example, paragraphs=tuple(retriever.narrow(question, everything)), clues=None)
    candidates, clues = _search(retriever, question, hops)
    return replace(example, paragraphs=tuple(candidates), clues=clues)
