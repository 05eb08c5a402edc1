"""Lists and objects that a table holds as text: JSON, or as Python and NumPy print them."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from amgn.errors import UserError
from amgn.utils import json_text

# Prose such as "[1] Paris is" or "[[Paris]] is" opens with no quote.
_STRUCTURE = re.compile(r"""\s*[\[{](?:[\s\[{(]|array|list|np\.str_)*+["'\]}]""")
_ESCAPE = r"""\\[\\'"nrtxuU]"""
_TOKEN = re.compile(
    rf"""(?P<text>'[^'\\]*+(?:{_ESCAPE}[^'\\]*+)*+'|"[^"\\]*+(?:{_ESCAPE}[^"\\]*+)*+")
    | (?P<gap>[\s,:]+|dtype=[\w'<]+|shape=\([\d, ]*\))
    | (?P<open>[\[{{(]|(?:array|list|np\.\w+)\()
    | (?P<close>[\]}})])
    | (?P<number>-?[0-9]+(?:\.[0-9]*)?(?:e[+-]?[0-9]+)?)
    | (?P<name>(?:np\.)?(?:True|False|None|nan|true|false|null)_?)
    | (?P<other>.)""",
    re.VERBOSE,
)
_NAMES = {"True": True, "False": False, "None": None, "nan": None, "true": True, "false": False, "null": None}
_CLOSERS = {"[": "]", "{": "}", "(": ")"}


def holds_structure(value: Any) -> bool:
    """Whether a value is text that spells a list or an object."""
    return isinstance(value, str) and bool(_STRUCTURE.match(value))


def parse_cell(text: str) -> Any:
    """The list or object that `text` spells. Nothing in it is run."""
    try:
        return json_text.loads(text)
    except UserError:
        # `ast.literal_eval` knows no array(...), and would join NumPy's ['a' 'b'] into one string.
        values = _values(_TOKEN.finditer(text), "", 0)
    if len(values) != 1:
        raise UserError("more text follows the first list or object")
    return values[0]


def _values(tokens: Iterator[re.Match[str]], closer: str, depth: int) -> list[Any]:
    if depth > json_text.MAX_NESTING:
        raise UserError(json_text.TOO_DEEP)
    values: list[Any] = []
    for token in tokens:
        kind, text = token.lastgroup, token[0]
        if kind == "text":
            values.append(_unquoted(text))
        elif kind == "open":
            values.append(_container(text, _values(tokens, _CLOSERS[text[-1]], depth + 1)))
        elif kind == "number":
            values.append(json_text.number(text))
        elif kind == "name":
            values.append(_NAMES[text.removeprefix("np.").removesuffix("_")])
        elif text == closer:
            return values
        elif kind != "gap":
            raise UserError(f"it is cut off or damaged at {token.string[token.start() :][:30]!r}")
    if closer:
        raise UserError(f"it is cut off before its closing {closer}")
    return values


def _unquoted(text: str) -> str:
    try:
        return ast.literal_eval(text) if "\\" in text else text[1:-1]
    except (SyntaxError, ValueError):
        raise UserError(f"the text {text!r:.80} has a bad escape") from None


def _container(opener: str, values: list[Any]) -> Any:
    if opener in ("[", "("):
        return values
    if opener == "{" and len(values) % 2 == 0 and all(isinstance(key, str) for key in values[::2]):
        return dict(zip(values[::2], values[1::2], strict=True))
    if opener != "{" and len(values) == 1:
        return values[0]
    raise UserError(f"it is damaged after a {opener!r:.30}")
