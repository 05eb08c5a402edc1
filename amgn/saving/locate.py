"""Finding a model's folder: the packaged starter, a local one, or one on the Hugging Face hub."""

import re
from pathlib import Path

from amgn.errors import UserError
from amgn.utils.checksums import digest_files

STARTER = Path(__file__).parents[1] / "starter"

_ENCODER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
MODEL_FILES = (
    "config.json",
    "model.safetensors",
    *(f"{part}/{name}" for part in ("selector", "reader") for name in _ENCODER_FILES),
)
_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")


def locate(model: str | Path | None) -> Path:
    """The folder of a path, of a name on the hub, which is downloaded, or of the starter for None."""
    if model is None:
        return STARTER
    hub = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    # With a folder "runs" here, "runs/smal" is a slip and not a stranger's model.
    if hub is None or Path(hub[1]).exists():
        return Path(model)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub[0], allow_patterns=list(MODEL_FILES)))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{model} is not a folder here, and the hub does not give it: {cause}") from None


def digest_model(folder: Path) -> str:
    """One name for the content of all of a model's files."""
    return digest_files(folder / name for name in MODEL_FILES)
