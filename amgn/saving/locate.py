"""Finding a model's folder: a packaged one, a local one, or one on the Hugging Face hub."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from amgn.errors import UserError
from amgn.utils.checksums import digest_files
from amgn.utils.json_text import load_object

PACKAGED = {f"@{name}": Path(__file__).parents[1] / name for name in ("starter", "fast")}
STARTER = PACKAGED["@starter"]
RUN = "run.json"  # Beside a model: the recipe that it was trained with.

_ENCODER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")


def model_files(parts: Iterable[str] = ("selector", "reader", "judge")) -> list[str]:
    """The files of a model that has these parts."""
    return ["config.json", "model.safetensors", *(f"{p}/{name}" for p in parts for name in _ENCODER_FILES)]


def locate(model: str | Path | None) -> Path:
    """The folder of a path, of a packaged name, or of a name on the hub. None is "@starter"."""
    name = "@starter" if model is None else str(model)
    if name in PACKAGED:
        return PACKAGED[name]
    if name.startswith("@") and not Path(name).exists():
        raise UserError(f"there is no packaged model {name!r:.80}: choose {' or '.join(PACKAGED)}")
    hub = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    # With a folder "runs" here, "runs/smal" is a slip and not a stranger's model.
    if hub is None or Path(hub[1]).exists():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub[0], allow_patterns=[*model_files(), RUN]))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{model} is not a folder here, and the hub does not give it: {cause}") from None


def digest_model(folder: Path) -> str:
    """One name for the content of all of a model's files."""
    return digest_files(folder / name for name in model_files() if (folder / name).exists())


def run_record(folder: Path) -> dict[str, Any]:
    """The recipe that a run or a model in this folder was trained with. Empty if it has none."""
    return load_object(folder / RUN) if (folder / RUN).exists() else {}
