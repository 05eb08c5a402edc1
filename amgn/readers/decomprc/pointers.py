"""From pointers into a question to its sub-questions."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

ROUTES = ("original", "bridge", "intersection", "comparison")
# Whether each of a route's pointers marks where a word ends, or else where one starts.
POINTERS = {
    "bridge": (False, False, True),  # A description, and its head word between its two ends.
    "intersection": (False, True),  # The first of two conditions.
    "comparison": (False, True, False, True),  # Two entities.
}
POINTER_COUNT = sum(map(len, POINTERS.values()))

_DETERMINER = re.compile(r"\b(?:the|an?|this)\s+(?=(?:(?!(?:the|an?)\s)\S+\s+){0,5}$)", re.IGNORECASE)
_RELATIVE = re.compile(r"^,?\s+(?:who|that|which)(?=\s)")
_ASKS = re.compile(r"(?:wh(?:at|ich|o|om|ose|ere|en)|how)\b", re.IGNORECASE)
_JOINER = re.compile(r"^[\s,]*(?:(?:and|but)\b\s*)?(?:also\b\s*)?", re.IGNORECASE)


def columns(route: str) -> slice:
    """Where a route's pointers are among all of them."""
    first = sum(len(POINTERS[name]) for name in ROUTES[1 : ROUTES.index(route)])
    return slice(first, first + len(POINTERS[route]))


def in_order(logits: Tensor) -> list[int]:
    """Choose a position in each row of (C, L) logits, in rising order, for the highest total."""
    total, came_from = logits[0], []
    for row in logits[1:]:
        best, where = total.cummax(0)
        total = best + row
        came_from.append(where)
    positions = [int(total.argmax())]
    for where in reversed(came_from):
        positions.append(int(where[positions[-1]]))
    return positions[::-1]


def point(route: str, question: str, offsets: Sequence[tuple[int, int]], logits: Tensor) -> list[int] | None:
    """A route's pointers as characters, at the edges of words. `logits` is (C, L) over these offsets."""

    def at_edge(character: int) -> bool:
        return character in (0, len(question)) or not question[character - 1 : character + 1].isalnum()

    ends = POINTERS[route]
    allowed = torch.tensor([[span[1] > span[0] and at_edge(span[end]) for span in offsets] for end in ends])
    tokens = in_order(torch.where(allowed, logits, -torch.inf))
    characters = [offsets[token][end] for token, end in zip(tokens, ends, strict=True)]
    usable = allowed[range(len(ends)), tokens].all() and characters == sorted(characters)
    return characters if usable else None


def as_question(*parts: str) -> str:
    """Join pieces of text into one question, with a capital and a question mark."""
    text = re.sub(r" (?=[,'])", "", " ".join(" ".join(parts).split())).strip(" ,:?.")
    return f"{text[:1].upper()}{text[1:]}?"


def bridge_question(question: str, pointers: Sequence[int]) -> str:
    """The description, with "which" for the head word's article: "Which actor played Bond?"."""
    start, head, end = pointers
    before, found = _DETERMINER.subn("which ", question[start:head], count=1)
    noun, space, after = question[head:end].partition(" ")
    return as_question("" if found else "Which is", before + noun, _RELATIVE.sub("", space + after))


def bridged_question(question: str, pointers: Sequence[int], answer: str) -> str:
    """The question with the description's answer in its place."""
    start, _, end = pointers
    return as_question(
        question[:start], answer, question[end:] if start else _RELATIVE.sub("", question[end:])
    )


def intersection_questions(question: str, pointers: Sequence[int]) -> tuple[str, str]:
    """The part that asks is shared: the marked one if it opens with a question word, else the first."""
    before, marked, after = question[: pointers[0]], question[slice(*pointers)], question[pointers[1] :]
    shared = marked if _ASKS.match(marked) and before.strip() else before
    return as_question(before, marked), as_question(shared, _JOINER.sub("", _RELATIVE.sub("", after)))
