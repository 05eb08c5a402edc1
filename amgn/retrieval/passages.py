"""Documents -> passages that are short enough for the encoders to read whole."""

from collections.abc import Iterator
from dataclasses import dataclass

from amgn.data.example import Paragraph
from amgn.errors import UserError
from amgn.retrieval.documents.blocks import Block
from amgn.retrieval.documents.files import Found, display_name, read_blocks
from amgn.retrieval.titles import file_name, telling_names, title
from amgn.text.sentences import split_sentences, wrap
from amgn.text.spaces import is_blank

MAX_PASSAGES = 500_000
PASSAGE_CHARS = 700  # Three of these and a question fit 512 tokens.

_BETWEEN_PARTS = "\n"


@dataclass(frozen=True, slots=True)
class Passage:
    places: tuple[str, ...]  # The names of folders and of the file that tell it from the other documents.
    headings: tuple[str, ...]  # Outermost first. The file's name, where there are none.
    body: str  # A line for each part. No sentence spans two.
    file: str
    line: int

    @property
    def text(self) -> str:
        return self.body.replace(_BETWEEN_PARTS, " ")

    @property
    def title(self) -> str:
        return title(self.places, self.headings, self.text)

    def paragraph(self) -> Paragraph:
        """Sentences are split only now, since few passages are ever read."""
        sentences = tuple(s for part in self.body.split(_BETWEEN_PARTS) for s in split_sentences(part))
        return Paragraph(self.title, sentences, file=self.file, line=self.line)


def _units(block: Block) -> Iterator[tuple[str, int]]:
    """Its parts with their lines, and a long one's sentences in its place."""
    for part, line in zip(block.parts, block.lines, strict=True):
        if len(part) <= PASSAGE_CHARS:
            yield part, line
        else:
            yield from ((text, line) for s in split_sentences(part) for text in wrap(s, PASSAGE_CHARS))


def _short_enough(block: Block) -> Iterator[tuple[str, int]]:
    """The block's body and line, or those of pieces of it that are about equal and end with a sentence."""
    length = sum(map(len, block.parts)) + len(block.parts) - 1
    even = length / -(-length // PASSAGE_CHARS)
    piece: list[str] = []
    filled, first = 0, block.lines[0]
    for text, line in _units(block):
        if filled > even or filled + len(text) > PASSAGE_CHARS:
            yield _BETWEEN_PARTS.join(piece), first
            piece, filled, first = [], 0, line
        piece.append(text)
        filled += len(text) + 1
    yield _BETWEEN_PARTS.join(piece), first


def read_passages(found: Found) -> list[Passage]:
    """In order, and each once in its file. A document that cannot be read is added to those left out."""
    passages: list[Passage] = []
    count = 0
    for path, places in zip(found.documents, telling_names(found.documents), strict=True):
        name, unheaded = display_name(path), (file_name(path),)
        lines: dict[tuple[tuple[str, ...], str], int] = {}
        try:
            pieces = (
                (block.headings, *piece) for block in read_blocks(path) for piece in _short_enough(block)
            )
            for headings, body, line in pieces:
                if (count := count + 1) > MAX_PASSAGES:
                    break
                if not is_blank(body):
                    lines.setdefault((headings or unheaded, body), line)
        except UserError as error:
            found.leave_out(path, str(error))
            continue
        if count > MAX_PASSAGES:
            raise UserError(f"with {name}, the documents are over the limit of {MAX_PASSAGES:,} paragraphs")
        passages += (Passage(places, headings, body, name, line) for (headings, body), line in lines.items())
    return passages
