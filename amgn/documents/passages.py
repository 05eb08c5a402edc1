"""Files and folders -> passages that are short enough for the encoders to read whole."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from amgn.data.example import Paragraph, is_blank
from amgn.data.sentences import split_sentences, wrap
from amgn.documents.blocks import Block, markdown_blocks, text_blocks
from amgn.errors import UserError

MAX_BYTES = 100_000_000
MAX_PASSAGES = 500_000
PASSAGE_CHARS = 700  # Three of these and a question fit 512 tokens.

_MARKDOWN = (".md", ".markdown")
_SUFFIXES = (".txt", ".text", *_MARKDOWN)
_FORMATTED = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".htm", ".html", ".epub")
_TITLE_CHARS = 100
_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # As saved from a terminal.


@dataclass(frozen=True)
class Passage:
    title: str
    parts: tuple[str, ...]  # No sentence spans two.
    file: str
    line: int  # Where its block starts.

    @property
    def text(self) -> str:
        return " ".join(self.parts)

    def paragraph(self) -> Paragraph:
        """Sentences are split only now, since few passages are ever read."""
        sentences = tuple(sentence for part in self.parts for sentence in split_sentences(part))
        return Paragraph(self.title, sentences, file=self.file, line=self.line)


def _fail(error: OSError) -> None:
    raise error


def find_files(sources: Iterable[str | Path]) -> tuple[list[Path], int]:
    """The documents, each once, and the number of other files in their folders. Hidden ones do not count."""
    found: dict[Path, Path] = {}
    skipped = size = 0
    for source in map(Path, sources):
        if not source.exists():
            raise UserError(f"{source}: no such file or folder")
        if source.is_file() and source.suffix.lower() in _FORMATTED:
            raise UserError(f"{source} is not plain text or Markdown. Convert it first.")
        for path in _walk(source) if source.is_dir() else [source]:
            if path != source and not (path.suffix.lower() in _SUFFIXES and path.is_file()):
                skipped += 1
            elif not path.is_file():
                raise UserError(f"{path} is not a regular file")
            elif path.resolve() not in found:
                found[path.resolve()] = path
                if (size := size + path.stat().st_size) > MAX_BYTES:
                    raise UserError(f"the documents are over the limit of {MAX_BYTES // 10**6} MB")
    return list(found.values()), skipped


def _walk(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder, onerror=_fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(root, name) for name in sorted(names) if not name.startswith("."))


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise UserError(f"{path} is not valid Unicode text ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path} is not a text file: it holds NUL characters")
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", _COLOUR.sub("", text)))


def _title(headings: tuple[str, ...], text: str) -> str:
    """As in an encyclopedia: "Marie Curie (Early life)", but "Paris (Notes)" if the text names Paris."""
    top, inner = (" ".join(headings[i][:_TITLE_CHARS].split()) for i in (0, -1))
    if top == inner:
        return top
    return f"{inner} ({top})" if inner in text else f"{top} ({inner})"


def _short_enough(block: Block) -> Iterator[tuple[str, ...]]:
    """The block, or pieces of it that are about equal and end with a sentence."""
    parts = [" ".join(part.split()) for part in block.parts if not is_blank(part)]
    length = len(" ".join(parts))
    if length <= PASSAGE_CHARS:
        yield tuple(parts)
        return
    even = length / -(-length // PASSAGE_CHARS)
    piece: list[str] = []
    filled = 0
    for text in (t for part in parts for s in split_sentences(part) for t in wrap(s, PASSAGE_CHARS)):
        if filled >= even or filled + len(text) > PASSAGE_CHARS:
            yield tuple(piece)
            piece, filled = [], 0
        piece.append(text)
        filled += len(text) + 1
    yield tuple(piece)


def read_passages(files: Iterable[Path]) -> list[Passage]:
    """In order. Of passages with one title and text, the first is kept."""
    passages: dict[tuple[str, tuple[str, ...]], Passage] = {}
    for path in files:
        name = os.fsencode(path).decode(errors="replace")
        stem = unicodedata.normalize("NFC", re.sub("[_-]+", " ", Path(name).stem))
        for block in (markdown_blocks if path.suffix.lower() in _MARKDOWN else text_blocks)(_read_text(path)):
            title = _title(block.headings or (stem,), " ".join(block.parts))
            for parts in _short_enough(block):
                if not all(map(is_blank, parts)):
                    passages.setdefault((title, parts), Passage(title, parts, name, block.line))
                if len(passages) > MAX_PASSAGES:
                    raise UserError(f"the documents are over the limit of {MAX_PASSAGES:,} paragraphs")
    return list(passages.values())
