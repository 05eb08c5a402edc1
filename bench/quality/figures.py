"""One question's figures, and printing their means with intervals."""

from collections.abc import Sequence

import numpy as np

from amgn.data.bootstrap import differences, intervals
from amgn.data.example import Example
from amgn.data.metrics import score_question
from amgn.features.labels import is_right
from amgn.prediction import Prediction

Figures = dict[str, float]

_CONFIDENCE_EDGES = (0.25, 0.5, 0.75)
_CALIBRATION_BINS = 10


def question_figures(example: Example, prediction: Prediction) -> Figures:
    assert example.labels
    scores = score_question(example.labels, prediction.answer, prediction.supporting_facts)
    figures = {"answer EM": scores["em"], "answer F1": scores["f1"]}
    figures["right"] = is_right(example.labels, prediction.answer)
    if kind := example.labels.type:
        figures[f"{kind}: answer F1"] = scores["f1"]
    if example.labels.answer.lower() in ("yes", "no"):
        figures["yes or no: answer F1"] = scores["f1"]
    if example.has_facts:
        figures |= {"support F1": scores["sp_f1"], "joint F1": scores["joint_f1"]}
        figures |= {f"{kind}: joint F1": scores["joint_f1"]} if kind else {}
        figures["gold paragraphs selected"] = example.is_covered_by(prediction.paragraph_indices)
    return figures | {
        "more than two selected": len(prediction.paragraph_indices) > 2,
        "more than two cited": len(prediction.cited_indices) > 2,
        "confidence": prediction.confidence,
    }


def calibration_error(rows: Sequence[Figures]) -> float:
    """The expected gap between the confidence and the share of right answers, in bins of equal width."""
    confidence, right = (np.array([row[key] for row in rows], dtype=float) for key in ("confidence", "right"))
    bins = np.minimum(confidence * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(rows))


def print_figures(name: str, rows: Sequence[Figures], baseline: Sequence[Figures] | None = None) -> None:
    print(f"\n{name}: {len(rows)} questions, in percent")
    gaps = differences([baseline], [rows]) if baseline else {}
    for key, interval in intervals(rows).items():
        line = "  {:<33}{:5.1f} [{:.1f}, {:.1f}]".format(key, *(100 * value for value in interval))
        if key in gaps:
            line += "   less the first: {:+.1f} [{:+.1f}, {:+.1f}]".format(*(100 * gap for gap in gaps[key]))
        print(line)
    print(f"  {'expected calibration error':<33}{100 * calibration_error(rows):5.1f}")
    bins = np.digitize([row["confidence"] for row in rows], _CONFIDENCE_EDGES)
    for index in sorted(set(bins)):
        scores = [row["answer F1"] for row, at in zip(rows, bins, strict=True) if at == index]
        edge = (0, *_CONFIDENCE_EDGES)[index]
        print(f"  confidence from {edge:.2f}: {len(scores)} questions, answer F1 {100 * np.mean(scores):.1f}")
