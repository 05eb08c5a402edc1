"""Finding entity mentions: paragraph titles first, then a tagger's names and numbers."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from amgn.errors import UserError
from amgn.text.hub_tagger import HubTagger
from amgn.text.names import subject
from amgn.text.sentences import english
from amgn.text.words import Span

Tagger = Callable[[Sequence[str]], list[list[Span]]]

_CAPITALISED = r"^[A-Z\u00c0-\u00d6\u00d8-\u00de\u0391-\u03a9\u0400-\u042f]"
_JOINERS = ["of", "the", "de", "del", "la", "van", "von", "der", "&", "-"]
MONTHS = [
    *("January", "February", "March", "April", "May", "June", "July"),
    *("August", "September", "October", "November", "December"),
]

_UNUSED_PIPES = ["tagger", "parser", "attribute_ruler", "lemmatizer"]
# spaCy's functions that only build layers or score. Its callbacks and readers can load any package by name.
_PLAIN_REGISTRIES = ("@architectures", "@layers", "@tokenizers", "@scorers", "@vectors", "@misc")


@contextmanager
def _loading(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged pipeline gives any class of error.
        raise UserError(f"cannot load the mention tagger {source!r}: {error}") from error


def load_hub_tagger(source: str) -> HubTagger | None:
    """The model of a source "hf:NAME_OR_PATH", in float32 on the CPU. Other sources have none."""
    kind, _, name = source.partition(":")
    with _loading(source):
        return HubTagger(name) if kind == "hf" else None


class MentionFinder:
    """`source` is "rules", "spacy:NAME_OR_PATH" or "hf:NAME_OR_PATH". `hub` is its model, if loaded."""

    def __init__(self, source: str, hub: HubTagger | None = None) -> None:
        kind, _, name = source.partition(":")
        hub = hub or load_hub_tagger(source)
        with _loading(source):
            if hub:
                self._taggers: list[Tagger] = [hub, _rule_tagger(names=False)]
            else:
                self._taggers = [_spacy_tagger(name) if kind == "spacy" else _rule_tagger(names=True)]

    def __call__(self, texts: Sequence[str], titles: Iterable[str]) -> list[list[Span]]:
        """For each text, the character spans of its mentions: sorted, and not overlapping."""
        names = sorted({subject(title).rstrip() for title in titles} - {""}, key=lambda n: (-len(n), n))
        tagged = zip(*(tagger(texts) for tagger in self._taggers), strict=True)
        return [
            _without_overlaps([*_occurrences(names, text), *(s for spans in found for s in spans)], len(text))
            for text, found in zip(texts, tagged, strict=True)
        ]


def _occurrences(names: Sequence[str], text: str) -> Iterator[Span]:
    for name in names:
        # A one-word title keeps its case, or the film "It" would match every "it".
        flags = re.IGNORECASE if " " in name else re.NOFLAG
        yield from (match.span() for match in re.finditer(rf"(?<!\w){re.escape(name)}(?!\w)", text, flags))


def _without_overlaps(spans: Iterable[Span], length: int) -> list[Span]:
    """Earlier spans win."""
    taken = bytearray(length)
    kept = []
    for start, end in spans:
        if not any(taken[start:end]):
            taken[start:end] = b"\1" * (end - start)
            kept.append((start, end))
    return sorted(kept)


def _rule_tagger(*, names: bool) -> Tagger:
    """Numbers and dates and, with `names`, runs of capitalised words."""
    from spacy.matcher import Matcher

    nlp = english()
    month, digits = {"ORTH": {"IN": MONTHS}}, {"IS_DIGIT": True}
    matcher = Matcher(nlp.vocab)
    matcher.add(
        "number",
        [
            [month, digits, {"ORTH": ","}, digits],
            [digits, month, {**digits, "OP": "?"}],
            [month, digits],
            [{"LIKE_NUM": True, "IS_ALPHA": False}],
        ],
    )
    if names:
        # Short links that are chained below: an open-ended "+" is quadratic in the length of a name.
        word = {"ORTH": {"REGEX": _CAPITALISED}}
        first = {**word, "IS_STOP": False}
        joiner = {"ORTH": {"IN": _JOINERS}}
        matcher.add("name", [[first], [first, word], [first, joiner, word], [first, joiner, joiner, word]])
    number = nlp.vocab.strings["number"]

    def tag(texts: Sequence[str]) -> list[list[Span]]:
        results = []
        for doc in map(nlp.make_doc, texts):
            numbers: list[Span] = []
            runs: list[Span] = []
            for label, start, end in sorted(matcher(doc), key=lambda match: (match[1], -match[2])):
                if label == number:
                    numbers.append((start, end))
                elif runs and start < runs[-1][1]:
                    runs[-1] = (runs[-1][0], max(end, runs[-1][1]))
                else:
                    runs.append((start, end))
            results.append([(doc[a].idx, doc[b - 1].idx + len(doc[b - 1])) for a, b in numbers + runs])
        return results

    return tag


def _check_spacy_settings(settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        plain = key in _PLAIN_REGISTRIES and str(value).startswith(("spacy.", "spacy-legacy."))
        if key == "source" or (key.startswith("@") and not plain):
            raise UserError(f"its config.cfg sets {key} to {value!r:.80}, which may load other code")
        if isinstance(value, dict):
            _check_spacy_settings(value)


def _spacy_pipeline(name: str) -> str | Path:
    """What to hand to `spacy.load`, which would import any installed package of the name that it is given."""
    import spacy

    if name in entry_points(group="spacy_models").names:
        return name
    if not (Path(name) / "config.cfg").is_file():
        raise UserError("it is neither an installed spaCy pipeline nor the folder of one")
    settings = spacy.util.load_config(Path(name) / "config.cfg", interpolate=True)
    _check_spacy_settings({section: settings[section] for section in ("nlp", "components")})
    return Path(name)


def _spacy_tagger(name: str) -> Tagger:
    import spacy

    nlp = spacy.load(_spacy_pipeline(name), exclude=_UNUSED_PIPES)
    if not any("doc.ents" in nlp.get_pipe_meta(pipe).assigns for pipe in nlp.pipe_names):
        raise ValueError("the pipeline has no component that finds entities")
    return lambda texts: [[(e.start_char, e.end_char) for e in doc.ents] for doc in nlp.pipe(texts)]
