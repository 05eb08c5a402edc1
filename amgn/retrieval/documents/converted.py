"""PDF and Word -> blocks, by way of the Markdown that xberg makes of them."""

import asyncio
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate
from typing import Any

from amgn.errors import UserError
from amgn.retrieval.documents.blocks import Block
from amgn.retrieval.documents.markdown import markdown_blocks
from amgn.text.spaces import is_blank

PDF = "application/pdf"
WORD = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"

_PAGE_BREAK = "\n\n***\n\n"  # It ends any list or table, so that no block spans two pages.


def _convert(content: bytes, media_type: str) -> Any:
    try:
        import xberg
    except ModuleNotFoundError:
        raise UserError('PDF and Word need amgn\'s extra "documents". Run: pip install xberg') from None

    config = xberg.ExtractionConfig(
        output_format="markdown",
        pages=xberg.PageConfig(extract_pages=True),
        # Text that recurs is as often one form for each product as a running head.
        content_filter=xberg.ContentFilterConfig(strip_repeating_text=False, include_footnotes=True),
        disable_ocr=True,  # It would fetch a model.
        use_cache=False,  # It would keep a copy of the user's text.
    )
    work = xberg.extract(xberg.ExtractInput("bytes", bytes=content, mime_type=media_type), config)
    try:
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
            (document,) = thread.submit(asyncio.run, work).result().results
    except (RuntimeError, xberg.XbergError) as error:
        cause = " ".join(str(error).split())
        raise UserError(
            "it needs a password" if "password" in cause else f"it is damaged: {cause:.200}"
        ) from None
    return document


def convert(content: bytes, media_type: str) -> list[str]:
    """The Markdown of each page of a PDF, or of the whole of a Word file, which has no fixed pages."""
    document = _convert(content, media_type)
    if media_type == PDF:
        texts = {page.page_number: page.content for page in document.pages or ()}
        pages = [texts.get(number, "") for number in range(1, max(texts, default=0) + 1)]
    else:
        pages = [document.content]
    if all(map(is_blank, pages)):
        raise UserError("it holds no text. A scan needs OCR first")
    return [unicodedata.normalize("NFC", "\n".join(page.replace("\0", "").splitlines())) for page in pages]


def converted_blocks(pages: list[str], *, numbered: bool) -> Iterator[Block]:
    """The Markdown's lines mean nothing to users, so a block has only its page, if those are `numbered`."""
    starts = list(accumulate(((page + _PAGE_BREAK).count("\n") for page in pages), initial=1))
    for block in markdown_blocks(_PAGE_BREAK.join(pages)):
        page = bisect_right(starts, block.lines[0] or 1) if numbered else None
        yield replace(block, lines=(None,) * len(block.lines), page=page)
