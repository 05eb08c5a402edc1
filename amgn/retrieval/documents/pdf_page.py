"""One page of a PDF -> the runs of text that it shows, with their places. PDFium reads the characters."""

import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pypdfium2.raw as pdfium

# In units of the font's size.
_COLUMN_GAP = 1.0
_SAME_LINE, _RAISED = 0.55, 0.2
_STRIKE_HEIGHTS = (0.15, 0.55)
_THIN = 2.5  # In points.
_INVISIBLE = pdfium.FPDF_TEXTRENDERMODE_INVISIBLE


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    def holds(self, x: float, y: float) -> bool:
        return self.left <= x <= self.right and self.bottom <= y <= self.top


@dataclass
class Run:
    """Text along one line, with no wide gap in it."""

    text: str
    left: float
    right: float
    baseline: float
    size: float


class _Style(NamedTuple):
    size: float
    direction: tuple[float, float]
    has_ink: bool  # Whether it would show on white paper.


class _Graphics:
    """What a page draws besides its text."""

    def __init__(self, page: Any) -> None:
        self.area = Box(*page.get_bbox())
        self.rules: dict[int, list[Box]] = {}  # Thin level lines, by their height.
        self.grounds: list[Box] = []  # Images and shapes, which may lie behind text that has no ink.
        self.has_image = False
        for item in page.get_objects([pdfium.FPDF_PAGEOBJ_PATH, pdfium.FPDF_PAGEOBJ_IMAGE]):
            box, is_image = Box(*item.get_bounds()), item.type == pdfium.FPDF_PAGEOBJ_IMAGE
            self.has_image |= is_image
            if item.level:  # Its bounds are a figure's own, and not the page's.
                continue
            if box.top - box.bottom <= _THIN:
                self.rules.setdefault(round((box.top + box.bottom) / 2), []).append(box)
            elif is_image or _is_painted(item):
                self.grounds.append(box)
        forms = page.get_objects([pdfium.FPDF_PAGEOBJ_FORM], max_depth=1)
        self.grounds += (Box(*form.get_bounds()) for form in forms)
        self.struck = list(_struck_out(page))

    def strikes(self, left: float, right: float, baseline: float, size: float) -> bool:
        low, high = (baseline + share * size for share in _STRIKE_HEIGHTS)
        middle = (left + right) / 2
        rules = (
            rule for height in range(math.ceil(low), int(high) + 1) for rule in self.rules.get(height, ())
        )
        crossed = any(rule.left <= middle <= rule.right for rule in rules)
        return crossed or any(box.holds(middle, (low + high) / 2) for box in self.struck)


def _colour(item: Any) -> list[int]:
    channels = [ctypes.c_uint() for _ in "rgba"]
    pdfium.FPDFPageObj_GetFillColor(item, *channels)
    return [channel.value for channel in channels]


def _shows_on_white(item: Any) -> bool:
    *colour, alpha = _colour(item)
    return min(colour) < 250 and (alpha > 0 or not pdfium.FPDFPageObj_HasTransparency(item))


def _is_painted(path: Any) -> bool:
    mode, stroked = ctypes.c_int(), ctypes.c_int()
    pdfium.FPDFPath_GetDrawMode(path, mode, stroked)
    return mode.value != pdfium.FPDF_FILLMODE_NONE and _shows_on_white(path)


def _struck_out(page: Any) -> Iterator[Box]:
    """What a reviewer's annotations strike out."""
    for number in range(pdfium.FPDFPage_GetAnnotCount(page)):
        note, quad = pdfium.FPDFPage_GetAnnot(page, number), pdfium.FS_QUADPOINTSF()
        if pdfium.FPDFAnnot_GetSubtype(note) == pdfium.FPDF_ANNOT_STRIKEOUT:
            for at in range(pdfium.FPDFAnnot_CountAttachmentPoints(note)):
                pdfium.FPDFAnnot_GetAttachmentPoints(note, at, quad)
                xs, ys = (quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y2, quad.y3, quad.y4)
                yield Box(min(xs), min(ys), max(xs), max(ys))
        pdfium.FPDFPage_CloseAnnot(note)


def _style(text: Any, index: int, item: Any) -> _Style:
    matrix = pdfium.FS_MATRIX()
    pdfium.FPDFText_GetMatrix(text, index, matrix)
    size = abs(pdfium.FPDFText_GetFontSize(text, index)) * math.hypot(matrix.c, matrix.d)
    along = math.hypot(matrix.a, matrix.b) or 1.0
    has_ink = pdfium.FPDFTextObj_GetTextRenderMode(item) != _INVISIBLE and _shows_on_white(item)
    return _Style(size or 1.0, (matrix.a / along, matrix.b / along), has_ink)


def _characters(text: Any, graphics: _Graphics) -> Iterator[Run | None]:
    """Each in the order of the file, or None for a space. One that does not show has no text."""
    box, x, y, styles = pdfium.FS_RECTF(), ctypes.c_double(), ctypes.c_double(), dict[Any, _Style]()
    for index in range(pdfium.FPDFText_CountChars(text)):
        code = pdfium.FPDFText_GetUnicode(text, index)
        character = chr(min(code, 0x10FFFF))
        if character.isspace():
            yield from [None] * (character not in "\r\n")
            continue
        if code < 32 or code >= 0xFFFE:
            character = "-" if pdfium.FPDFText_IsHyphen(text, index) else character if code > 0xFFFF else ""
        item = pdfium.FPDFText_GetTextObject(text, index)
        if (address := ctypes.cast(item, ctypes.c_void_p).value) not in styles:
            styles[address] = _style(text, index, item)
        size, (cos, sin), has_ink = styles[address]
        pdfium.FPDFText_GetLooseCharBox(text, index, box)
        pdfium.FPDFText_GetCharOrigin(text, index, x, y)
        middle = (box.left + box.right) / 2, (box.top + box.bottom) / 2
        # A scan's recognised text has no ink either, and lies on its image.
        shows = graphics.area.holds(*middle) and (has_ink or any(g.holds(*middle) for g in graphics.grounds))
        if not shows or graphics.strikes(box.left, box.right, y.value, size):
            yield Run("", box.left, box.right, y.value, size)
            continue
        ends = box.left * cos + box.bottom * sin, box.right * cos + box.top * sin
        yield Run(character, min(ends), max(ends), y.value * cos - x.value * sin, size)


def read_page(page: Any) -> tuple[list[Run], bool]:
    """A page's runs in the order of the file, and whether it has an image."""
    graphics, text = _Graphics(page), page.get_textpage()
    runs: list[Run] = []
    space = raised = False
    for new in _characters(text.raw, graphics):
        if new is None:
            space = True
            continue
        run = runs[-1] if runs else None
        size = max(new.size, run.size if run else 0)
        # Text in a script that runs leftwards moves back, but stays beside its run.
        gap = max(new.left - run.right, run.left - new.right) if run else 0
        if run is None or abs(new.baseline - run.baseline) > _SAME_LINE * size or gap > _COLUMN_GAP * size:
            runs.append(new)
            space = raised = False
            continue
        was_raised, raised = raised, new.baseline - run.baseline > _RAISED * size and new.size < run.size
        if raised and not was_raised and run.text[-1:].isdigit() and new.text in "0123456789-\u2212":
            run.text += "^" * bool(new.text)
        elif space or gap > _RAISED * size:
            run.text += " "
        run.text += new.text
        if new.size > run.size and len(run.text) < 4:  # It began with a footnote's mark.
            run.baseline, run.size = new.baseline, new.size
        run.left, run.right, space = min(run.left, new.left), max(run.right, new.right), False
    text.close()
    for run in runs:  # PDFium may give a character beyond 16 bits as two halves.
        run.text = " ".join(run.text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").split())
    return [run for run in runs if run.text], graphics.has_image
