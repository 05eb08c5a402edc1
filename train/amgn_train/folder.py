"""A run's output folder, which belongs to one recipe and one set of training data."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from amgn.config import gather_rules
from amgn.errors import UserError
from amgn.saving import checkpoint
from amgn.saving.locate import PACKAGED, RUN, digest_model
from amgn.utils.atomic import PARTIAL, write_text
from amgn.utils.json_text import load_object
from amgn_train.recipe import flatten, merge

_LOCK = ".lock"
LOCK_SECONDS = 10  # Time for a killed job to let go. Its workers take up to five seconds to notice.

_PART, _STAGE = "(?:selector|judge|reader)", r"(?:selector|judge|reader(?:\.[a-z_]+)?)"
_ENCODER = rf"(?:candidate/{_PART}|{_PART}-encoder)"
_OUR_FOLDERS = re.compile(rf"\.|{_STAGE}|candidate|{_ENCODER}")
_OUR_FILES = re.compile(
    rf"{_STAGE}(?:-best|/step-\d{{9}})?\.(?:safetensors|damaged)|{_STAGE}-best\.json"
    rf"|candidate/(?:config\.json|model\.safetensors)|{_ENCODER}/[^/]+"
)

Changes = dict[str, tuple[tuple[Any, ...], tuple[Any, ...]]]

# Settings of prediction that the packaged recipes have changed since version 0.3: then, and now. A run of
# that version goes on with today's value.
_CHANGED_DEFAULTS: Changes = {
    "reader.rules.max_answer_tokens": ((16, 24), (50,)),
    "reader.cpu_precision": (("fp32",), ("bf16",)),
    "selector.cpu_precision": (("int8",), ("bf16,int8",)),
    "selector.screen": ((0,), (0.002,)),
}
_FORMER_PACKAGED = {
    "@starter": "5877e02f050d8c4b58bb1c8c6b706d35ad7a547f38626261b99a1dbe85e13444",
    "@fast": "f6306cc022d88577f4702b2b8870de3c31ab83648f9bfe4039508217426197a7",
}


def _changed_since_0_4(init: object) -> Changes:
    """The packaged models have the same weights, but other files and thresholds."""
    settings = (load_object(model / checkpoint.CONFIG) for model in PACKAGED.values())
    thresholds = tuple(saved["reader"]["rules"]["no_answer_threshold"] for saved in settings)
    now = tuple(digest_model(PACKAGED[name]) for name, former in _FORMER_PACKAGED.items() if former == init)
    return {"reader.rules.no_answer_threshold": ((0.25, 0.45), thresholds), "init": ((init,), now)}


@dataclass(frozen=True)
class RunFolder:
    path: Path
    identity: dict[str, Any]
    defaults: dict[str, Any]  # What a folder meant by the settings that were added since it was written.

    @property
    def work(self) -> Path:
        """What only an unfinished run needs."""
        return self.path / "checkpoints"

    @property
    def finished(self) -> bool:
        return (self.path / checkpoint.CONFIG).exists()

    def check(self) -> None:
        """Refuse a folder that holds anything but this run."""
        if (self.path / RUN).exists():
            record = load_object(self.path / RUN)
            if isinstance(reader := record.get("reader"), dict):
                # A run of an earlier format goes on with today's value of each rule that it does not name.
                record["reader"] = merge({"rules": self.identity["reader"]["rules"]}, gather_rules(reader))
            theirs = flatten(record)
            ours, defaults = flatten(self.identity), flatten(self.defaults)
            changed = {} if "selector.screen" in theirs else _CHANGED_DEFAULTS  # Later versions record it.
            changed = changed | ({} if "batch_scale" in theirs else _changed_since_0_4(theirs.get("init")))
            theirs = theirs and dict.fromkeys(ours) | defaults | theirs
            for key, (former, present) in changed.items():
                if theirs.get(key) in former and ours.get(key) in present:
                    del theirs[key]
            differences = [
                f"{k} is {v!r} there and {ours.get(k)!r} here" for k, v in theirs.items() if ours.get(k) != v
            ]
            if differences or not theirs:
                raise UserError(
                    f"{self.path} holds a different run ({'; '.join(differences)}). Choose another --out."
                )
        elif self.path.exists() and any(p.name != _LOCK and p.suffix != PARTIAL for p in self.path.iterdir()):
            raise UserError(f"{self.path} is not empty and holds no run. Choose another --out.")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder against other jobs, and clear what a killed one left half written."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK)
        try:
            lock.acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise UserError(f"another job is training in {self.path}") from None
        try:
            self.check()
            for stale in self.path.rglob(f".*.{'[0-9a-f]' * 12}{PARTIAL}"):
                stale.unlink()
            if not (self.path / RUN).exists():
                write_text(self.path / RUN, json.dumps(self.identity, indent=2) + "\n")
            yield
        finally:
            lock.release()

    def keep_encoder(self, name: str, architecture: Any, tokenizer: Any) -> None:
        """Save an encoder's configuration and tokenizer, unless an earlier start did."""
        if not (self.path / name).exists():
            staged = self.work / f"{name}-encoder"
            try:
                architecture.save_pretrained(staged)
                tokenizer.save_pretrained(staged)
                tokenizer.backend_tokenizer.save(
                    str(staged / "tokenizer.json"), pretty=False
                )  # Half the size.
            except Exception as error:  # On a full disk, `tokenizers` raises a bare Exception.
                raise UserError(f"cannot write {self.path / name}: {error}") from error
            staged.rename(self.path / name)

    def clear_work(self) -> None:
        """Delete what training has written there, and nothing that anyone else has."""
        for folder, _, names in os.walk(self.work, topdown=False):
            ours = [path for name in names if _is_ours((path := Path(folder, name)).relative_to(self.work))]
            for path in ours:
                path.unlink()
            if _OUR_FOLDERS.fullmatch(Path(folder).relative_to(self.work).as_posix()) and not os.listdir(
                folder
            ):
                os.rmdir(folder)


def _is_ours(path: Path) -> bool:
    return bool(_OUR_FILES.fullmatch(path.as_posix()))
