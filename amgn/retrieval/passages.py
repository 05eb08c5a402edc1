"""Documents -> passages that are short enough for the encoders to read whole."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from amgn.data.example import Paragraph
from amgn.retrieval.documents.blocks import Block
from amgn.retrieval.documents.limits import Allowance
from amgn.retrieval.titles import title, words
from amgn.text.sentences import split_sentences, wrap
from amgn.text.words import is_blank

PASSAGE_CHARS = 700  # Three of these and a question fit 512 tokens.
SPLIT_CHARS = 10_000  # Of a record that brings its own sentences. HotpotQA's longest has 8,300.

_BETWEEN_PARTS = "\n"
_MOST_REMEMBERED = 500_000  # Passages of one file, so that memory stays flat while repeats are dropped.


@dataclass(frozen=True, slots=True)
class Passage:
    places: tuple[str, ...]  # The names of folders and of the file that tell it from the other documents.
    headings: tuple[str, ...]  # Outermost first. The file's name, where there are none.
    body: str  # A line for each part. No sentence spans two.
    file: str | None = None  # The index adds it, since a file's name depends on where it is opened from.
    member: str = ""  # The file that holds it, within an archive.
    line: int | None = None
    page: int | None = None
    id: str | None = None
    cited_as: tuple[str, int] | None = None  # Only a corpus's records have this. See `Paragraph`.
    is_split: bool = False  # Whether each part is one sentence.
    stands_alone: bool = False  # See `Record`.

    @property
    def names(self) -> tuple[str, ...]:
        return self.places + self.headings

    @property
    def text(self) -> str:
        return self.body.replace(_BETWEEN_PARTS, " ")

    @property
    def title(self) -> str:
        return self.headings[0] if len(self.names) == 1 else title(self.places, self.headings, self.text)

    def paragraph(self) -> "PassageParagraph":
        """Sentences are split only now, since few passages are ever read."""
        parts = self.body.split(_BETWEEN_PARTS)
        return PassageParagraph(
            self.title,
            tuple(parts if self.is_split else (s for part in parts for s in split_sentences(part))),
            file=f"{self.file}/{self.member}" if self.member else self.file,
            line=self.line,
            page=self.page,
            id=self.id,
            cited_as=self.cited_as,
            passage=self,
        )


@dataclass(frozen=True, kw_only=True)
class PassageParagraph(Paragraph):
    """What a collection's search gives: a paragraph that remembers its headings and folders."""

    passage: Passage = field(compare=False, repr=False)


def _sentences(text: str, most: int) -> list[str]:
    return [piece for sentence in split_sentences(text) for piece in wrap(sentence, most)]


def _pieces(block: Block) -> Iterator[tuple[list[str], int | None, bool]]:
    """About equal pieces that end with a sentence: each one's parts and line, and if it was cut."""
    most = SPLIT_CHARS if block.record and block.record.is_split else PASSAGE_CHARS
    length = sum(map(len, block.parts)) + len(block.parts) - 1
    if length <= most:
        yield list(block.parts), block.lines[0], False
        return
    # A record's sentences are counted across its pieces, so each part must be one.
    whole = 0 if block.record and not block.record.is_split else most
    even = length / -(-length // most)
    piece: list[str] = []
    filled, first = 0, block.lines[0]
    for part, line in zip(block.parts, block.lines, strict=True):
        for text in [part] if len(part) <= whole else _sentences(part, most):
            if filled > even or filled + len(text) > most:
                yield piece, first, True
                piece, filled, first = [], 0, line
            piece.append(text)
            filled += len(text) + 1
    yield piece, first, True


def _passages(block: Block, places: tuple[str, ...], unheaded: str) -> Iterator[Passage]:
    record, headings, count = (
        block.record,
        block.headings if block.headings and block.is_titled else (unheaded, *block.headings),
        0,
    )
    for parts, line, was_cut in _pieces(block):
        where = _BETWEEN_PARTS.join(parts), None, block.member, line, block.page
        if record:
            alone, cited_as = record.stands_alone, (record.title or record.id or "", count)
            # The files of such records are only shards, whose names say nothing.
            yield Passage(
                () if alone else places,
                headings,
                *where,
                record.id,
                cited_as,
                record.is_split or was_cut,
                alone,
            )
        else:
            yield Passage(places, headings, *where)
        count += len(parts)


def split_passages(
    blocks: Iterable[Block], places: tuple[str, ...], unheaded: str, allowance: Allowance
) -> Iterator[Passage]:
    """One document's passages, in order, and each once.

    Args:
        blocks: Its text.
        places: The names that tell it from the other documents.
        unheaded: The heading of a block that has none.
        allowance: Is charged for each passage.
    """
    seen: set[int] = set()
    for block in blocks:
        for passage in _passages(block, places, unheaded):
            allowance.take_passages(1)
            key = hash((passage.headings, passage.body, passage.id))
            if key not in seen and not is_blank(passage.body):
                if len(seen) == _MOST_REMEMBERED:
                    seen.clear()
                seen.add(key)
                yield passage


_MOST_NAMED = 10


def without_copies(question: str, passages: Sequence[Passage]) -> list[Passage]:
    """The first of each. A copy stays if the question or another passage names what tells it apart."""
    firsts: dict[tuple[tuple[str, ...], str], Passage] = {}
    pairs = [(passage, firsts.setdefault((passage.headings, passage.body), passage)) for passage in passages]
    said = set(words(" ".join([question, *(body for _, body in firsts)])))
    names = cache(lambda places: said.intersection(words(" ".join(places))))
    named = dict.fromkeys(copy for copy, first in pairs if names(copy.places) - names(first.places))
    kept = list(named)[:_MOST_NAMED]
    # The quote should be of the file that was asked about.
    asked = set(words(question))
    outdone = {firsts[copy.headings, copy.body] for copy in kept if names(copy.places) & asked}
    return [*(first for first in firsts.values() if first not in outdone or names(first.places)), *kept]
