"""Word -> blocks, by way of the HTML that mammoth makes of the text that Word shows."""

import io
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from xml.parsers.expat import ExpatError

import mammoth
from lxml import etree

from amgn.errors import UserError
from amgn.retrieval.documents.blocks import Block
from amgn.retrieval.documents.html import html_blocks
from amgn.retrieval.documents.limits import Allowance

_UNSHOWN = ("vanish", "strike", "dstrike")
_OFF = ("0", "false", "off")
_STYLES = "p[style-name='Title'] => h1:fresh"
# A note's mark in the text, and the link back from the note.
_NOTE_LINK = re.compile(r'<a href="#(?:foot|end)note-[^"]*"[^>]*>[^<]*</a>')
_DAMAGE = (zipfile.BadZipFile, zlib.error, etree.XMLSyntaxError, ExpatError, EOFError, OSError)
_MALFORMED = (LookupError, ValueError, TypeError, AttributeError, RuntimeError)  # What mammoth then raises.


def _attribute(element: Any, name: str) -> str | None:
    return None if element is None else element.get(f"{{{etree.QName(element).namespace}}}{name}")


def _marks(owner: Any) -> dict[str, bool]:
    """Which of the properties that keep text from being read a run or a style turns on or off."""
    found = ((name, owner.find(f"{{*}}rPr/{{*}}{name}")) for name in _UNSHOWN)
    return {name: _attribute(mark, "val") not in _OFF for name, mark in found if mark is not None}


def _styles(parts: list[Any]) -> dict[str | None, dict[str, bool]]:
    """Each style's marks, with those that it inherits."""
    styles = {_attribute(s, "styleId"): s for part in parts for s in part.iterchildren("{*}style")}
    found: dict[str | None, dict[str, bool]] = {}
    for name in styles:
        line: dict[str | None, None] = {}
        while name in styles and name not in line and name not in found:
            line[name], name = None, _attribute(styles[name].find("{*}basedOn"), "val")
        marks = found.get(name, {})
        for heir in reversed(line):
            marks = found[heir] = marks | _marks(styles[heir])
    return found


def _as_shown(content: bytes, allowance: Allowance) -> io.BytesIO:
    """The same file without its hidden and struck runs, which mammoth would read, and without its images."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        wanted = [item for item in archive.infolist() if item.filename.endswith((".xml", ".rels"))]
        allowance.take_bytes(sum(item.file_size for item in wanted))
        parser = etree.XMLParser(resolve_entities=False)
        parts = {item.filename: etree.fromstring(archive.read(item), parser) for item in wanted}
    styles, shown = _styles(list(parts.values())), io.BytesIO()
    with zipfile.ZipFile(shown, "w") as archive:
        for name, part in parts.items():
            for run in list(part.iter("{*}r")):
                paragraph = next(run.iterancestors("{*}p"), run)
                inherited = paragraph.find("{*}pPr/{*}pStyle"), run.find("{*}rPr/{*}rStyle")
                outer, inner = (styles.get(_attribute(style, "val"), {}) for style in inherited)
                if any((outer | inner | _marks(run)).values()):
                    run[:] = run.findall("{*}fldChar")  # The ends of a field must still pair up.
            etree.strip_tags(part, "{*}fldSimple")  # mammoth would drop the value that it shows.
            archive.writestr(name, etree.tostring(part))
    return shown


def word_blocks(content: bytes, allowance: Allowance) -> Iterator[Block]:
    """They have no lines or pages, since Word's depend on where it is opened. Comments are not read."""
    try:
        converted = mammoth.convert_to_html(
            _as_shown(content, allowance),
            style_map=_STYLES,
            include_embedded_style_map=False,
            convert_image=lambda image: [],
        )
    except (*_DAMAGE, *_MALFORMED) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"it is damaged, or needs a password: {cause:.200}") from None
    for block in html_blocks(unicodedata.normalize("NFC", _NOTE_LINK.sub("", converted.value))):
        yield replace(block, lines=(None,) * len(block.lines))
