"""A whole model's settings. Which ones its reader has depends on the reader's kind."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializeAsAny

from amgn.config import GraphConfig, ReaderConfig, SelectorConfig, Settings
from amgn.readers import DEFAULT_READER, READERS, reader_type


def reader_config_type(kind: object) -> type[ReaderConfig]:
    if not isinstance(kind, str) or kind not in READERS:
        raise ValueError(f"kind must be one of {', '.join(READERS)}, got {kind!r:.80}")
    return reader_type(kind).config_type


def _of_its_kind(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return reader_config_type(settings.get("kind", DEFAULT_READER)).model_validate(settings)


class ModelConfig(Settings):
    selector: SelectorConfig = SelectorConfig()
    graph: GraphConfig = GraphConfig()
    reader: Annotated[SerializeAsAny[ReaderConfig], BeforeValidator(_of_its_kind)] = Field(
        default_factory=lambda: _of_its_kind({})
    )
