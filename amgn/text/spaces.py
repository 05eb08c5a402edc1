"""White space and other characters that cannot be seen."""

import re

_WHITESPACE = re.compile(r"[^\S ]")
_VISIBLE = re.compile(r"[^\s\x00-\x1f\xad\u200b-\u200f\u2060\ufeff]")


def plain_spaces(text: str) -> str:
    """The same offsets, with all white space plain: no-break spaces give HotpotQA's distractors away."""
    return _WHITESPACE.sub(" ", text)


def is_blank(text: str) -> bool:
    return _VISIBLE.search(text) is None


def squeezed(text: str) -> str:
    """In lower case, and without white space."""
    return "".join(text.lower().split())
