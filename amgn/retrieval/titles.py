"""A passage's title, from the names of its folders, its file and its headings."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from amgn.retrieval.documents.blocks import shorten, single_spaced
from amgn.retrieval.documents.files import display_name
from amgn.text.names import subject
from amgn.text.words import WORD, fold
from amgn.utils import compressed

_SEPARATOR = re.compile(r"_|(?<!\d)-|-(?!\d)")  # But not the hyphens of a date.
_BRACKETS = str.maketrans("()", "[]")


def words(text: str) -> tuple[str, ...]:
    return tuple(WORD.findall(fold(text)))


def _readable(name: str) -> str:
    return shorten(single_spaced(_SEPARATOR.sub(" ", unicodedata.normalize("NFC", name))))


def file_name(path: Path) -> str:
    name = Path(display_name(path))
    return _readable((Path(name.stem) if name.suffix.lower() in compressed.SUFFIXES else name).stem)


def telling_names(files: Sequence[Path]) -> list[tuple[str, ...]]:
    """For each file, its folders below the one that holds them all, and its own name if others differ."""
    folders = [Path(display_name(Path(os.path.abspath(file)))).parent for file in files]
    shared = len(Path(os.path.commonpath(folders)).parts) if files else 0
    names = list(map(file_name, files))
    differ = len(set(names)) > 1
    return [
        tuple(filter(None, [*map(_readable, folder.parts[shared:]), name if differ else ""]))
        for folder, name in zip(folders, names, strict=True)
    ]


def title(places: Sequence[str], headings: Sequence[str], text: str) -> str:
    """As in an encyclopedia: what the text is about, then the other names in brackets, outermost first.

    It is "Marie Curie (Early life)", but "Paris (Cities)" if the text names Paris. Three or more names, of
    which the text has none, make a path: "Guide: Falcon: Warranty". So do two headings if the second has a
    number, as a version or a date does: readers seldom answer from within brackets. A name is left out if a
    later one has all its words.
    """
    names = list(dict.fromkeys([*places, *headings]))
    said = {name: set(words(name)) for name in names}
    names = [
        name
        for at, name in enumerate(names)
        if not said[name] or not any(said[name] <= said[later] for later in names[at + 1 :])
    ]
    own = [name for name in names if name in headings]
    named = [name for name in own if subject(name) in text]
    numbered = len(own) > 1 and any(map(str.isdigit, own[-1]))
    if (len(names) > 2 or numbered) and not named:
        return ": ".join(names)
    lead = named[-1] if named else own[0]
    others = [name.translate(_BRACKETS) for name in names if name != lead]
    if not others:
        return lead
    qualifier = lead.removeprefix(subject(lead))[2:-1]
    return f"{subject(lead)} ({', '.join(filter(None, [qualifier, *others]))})"
