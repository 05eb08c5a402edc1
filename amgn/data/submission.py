"""Prediction files, in each data set's official format."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from glob import glob
from itertools import islice
from pathlib import Path
from typing import Any

from amgn.data.example import Convention, Fact
from amgn.data.fields import parse_facts, whole
from amgn.data.files import file_values, read
from amgn.errors import UserError

DEV_PREDICTIONS = "dev_predictions.json"  # In a run's folder.


@dataclass(frozen=True)
class Submission:
    answer: dict[str, str]
    sp: dict[str, tuple[Fact, ...]]
    convention: Convention = "hotpotqa"

    def to_json(self) -> str:
        if self.convention == "musique":
            lines = (
                {
                    "id": id,
                    "predicted_answer": answer,
                    "predicted_support_idxs": self.sp[id],
                    "predicted_answerable": True,
                }
                for id, answer in self.answer.items()
            )
            return "".join(json.dumps(line) + "\n" for line in lines)
        if self.convention == "squad":
            return json.dumps(self.answer) + "\n"
        # 2Wiki's scorer fails without this key, though amgn predicts no triples.
        triples = {"evidence": dict.fromkeys(self.answer, ())} if self.convention == "2wiki" else {}
        return json.dumps({"answer": self.answer, "sp": self.sp, **triples}) + "\n"

    @staticmethod
    def load(path: Path) -> "Submission":
        try:
            data, *more = list(islice(file_values(path), 2)) or [None]
        except UserError as error:
            raise UserError(f"cannot read the prediction file: {error}") from None
        if more or (isinstance(data, dict) and "predicted_answer" in data):
            return _load_lines(path)
        if isinstance(data, dict) and data and all(isinstance(answer, str) for answer in data.values()):
            return Submission(data, {}, "squad")
        if isinstance(data, dict) and data.keys() == {"answer"}:
            data["sp"] = {}
        if not isinstance(data, dict) or not all(isinstance(data.get(key), dict) for key in ("answer", "sp")):
            raise UserError(f'{path} must be a prediction file: an object whose "answer" and "sp" map ids')
        for id, answer in data["answer"].items():
            if not isinstance(answer, str):
                raise UserError(f"{path}: the answer for id {id!r:.80} must be text, got {answer!r:.80}")
        facts = {id: parse_facts(value, f"{path}: sp of {id!r:.80}") for id, value in data["sp"].items()}
        return Submission(data["answer"], {**facts})


def prediction_files(path: Path) -> list[Path]:
    """One for each seed, from a file, a run's folder, a folder of runs, or a pattern for any of these."""
    if not path.exists():
        matches = sorted(glob(str(path)))
        return [file for match in matches for file in prediction_files(Path(match))] or [path]
    if not path.is_dir():
        return [path]
    found = [*path.glob(DEV_PREDICTIONS)] or sorted(path.glob(f"*/{DEV_PREDICTIONS}"))
    if not found:
        raise UserError(f"{path} holds no {DEV_PREDICTIONS}, which a run writes if it is trained with --dev")
    return found


def _load_lines(path: Path) -> Submission:
    def parse(id: str, record: Mapping[str, Any]) -> tuple[str, str, tuple[int, ...]]:
        answer, numbers = record.get("predicted_answer"), record.get("predicted_support_idxs")
        if not (isinstance(answer, str) and isinstance(numbers, list) and None not in map(whole, numbers)):
            raise UserError(
                'it must be a prediction file, with text as "predicted_answer" '
                'and whole numbers as "predicted_support_idxs"'
            )
        return id, answer, tuple(map(int, numbers))

    rows = list(read(path, parse))
    return Submission({id: answer for id, answer, _ in rows}, {id: sp for id, _, sp in rows}, "musique")


def is_submission(path: Path, ids: Collection[str]) -> bool:
    """Whether a file holds predictions. Any object of texts looks like SQuAD's, so that must share `ids`."""
    try:
        found = Submission.load(path)
    except UserError:
        return False
    return found.convention != "squad" or not found.answer.keys().isdisjoint(ids)
