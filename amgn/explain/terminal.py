"""A prediction as `amgn ask` prints it."""

import json
from dataclasses import asdict

from amgn.errors import printable
from amgn.prediction import Prediction, Quote, place


def _line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _where(quote: Quote) -> str:
    return place(quote.file, quote.line, quote.page) if quote.file else quote.title or quote.id or ""


def _cited(prediction: Prediction) -> list[str]:
    return [f"  {e.probability:.2f}  {e.text}  [{_where(e)}]" for e in prediction.evidence]


def _not_found(prediction: Prediction) -> list[str]:
    if not (closest := prediction.closest):
        return ["Not found: no passage has any word of the question"]
    return [
        *("Not found in the text that was read", f"confidence {prediction.confidence:.2f}", ""),
        *(f"Closest answer, which the model doubts: {closest.answer}", *_cited(closest), ""),
        *("Read", *(f"  {title or '(no title)'}" for title in dict.fromkeys(prediction.paragraphs))),
    ]


def as_text(prediction: Prediction) -> str:
    """The answer, its evidence and its chain as lines, with control characters escaped."""
    if not prediction.found:
        return "\n".join(map(_line, _not_found(prediction)))
    lines = [prediction.answer, f"confidence {prediction.confidence:.2f}", "", "Supporting sentences"]
    lines += _cited(prediction)
    if prediction.chain:
        lines += [
            "",
            "Chain, with each step's weight" + (f" ({prediction.route})" if prediction.route else ""),
        ]
    for step in prediction.chain:
        weight = "from" if step.weight is None else f"{step.weight:.2f}"
        lines.append(f"  {weight}  {step.question or step.kind:<8}  {step.text}  [{_where(step)}]")
    return "\n".join(map(_line, lines))


def as_json(question: str, prediction: Prediction, indent: int | None = 2) -> str:
    """The question and the main fields of its prediction, as `amgn ask --json` prints them."""
    fields = asdict(prediction)
    wanted = ("answer", "found", "confidence", "source", "evidence", "chain", "route")
    closest = fields["closest"] and {
        n: fields["closest"][n] for n in ("answer", "confidence", "source", "evidence")
    }
    shown = {"question": question, **{name: fields[name] for name in wanted}, "closest": closest}
    return json.dumps(shown, indent=indent)
