"""A run's output folder, which belongs to one recipe and one set of training data."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from amgn.errors import UserError
from amgn.saving import checkpoint
from amgn.utils.atomic import PARTIAL, write_text
from amgn.utils.json_text import load_object
from amgn_train.recipe import RUN, flatten

_LOCK = ".lock"
LOCK_SECONDS = 10  # Time for a killed job to let go. Its workers take up to five seconds to notice.

# Settings of prediction that the packaged recipes have changed since version 0.3: then, and now. A run of
# that version goes on with today's value.
_CHANGED_DEFAULTS: dict[str, tuple[tuple[Any, ...], Any]] = {
    "reader.max_answer_tokens": ((16, 24), 50),
    "reader.cpu_precision": (("fp32",), "bf16"),
    "selector.cpu_precision": (("int8",), "bf16,int8"),
    "selector.screen": ((0,), 0.002),
}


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
            theirs = flatten(load_object(self.path / RUN))
            ours, defaults = flatten(self.identity), flatten(self.defaults)
            changed = {} if "selector.screen" in theirs else _CHANGED_DEFAULTS  # Later versions record it.
            theirs = theirs and dict.fromkeys(ours) | defaults | theirs
            for key, (former, present) in changed.items():
                if theirs.get(key) in former and ours[key] == present:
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
            for stale in self.path.rglob(f".*{PARTIAL}"):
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
        if self.work.exists():
            shutil.rmtree(self.work)
