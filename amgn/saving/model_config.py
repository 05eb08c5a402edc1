"""A whole model's settings. Which ones its reader has depends on the reader's kind."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, ValidationInfo

from amgn.config import EncoderConfig, GraphConfig, ReaderConfig, SelectorConfig, Settings
from amgn.graph.schema import Schema
from amgn.readers import DEFAULT_READER, READER_TYPES, reader_type


def reader_config_type(kind: object) -> type[ReaderConfig]:
    """The class of the settings of the reader that `reader.kind` names."""
    if not isinstance(kind, str) or kind not in READER_TYPES:
        raise ValueError(
            f"kind must be one of {', '.join(READER_TYPES.names())}, got {kind!r:.80}. If another package "
            "adds that reader, install it"
        )
    return reader_type(kind).config_type


def _of_its_kind(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return reader_config_type(settings.get("kind", DEFAULT_READER)).model_validate(settings)


def _for_its_graph(reader: ReaderConfig, info: ValidationInfo) -> ReaderConfig:
    if "graph" not in info.data:  # It has been refused already.
        return reader
    graph = reader_type(reader.kind).graph_settings(info.data["graph"])
    Schema(graph)  # Refuses a missing relation or node kind before any work is done.
    return reader.for_graph(graph)


class ModelConfig(Settings):
    selector: SelectorConfig = SelectorConfig()
    graph: GraphConfig = GraphConfig()
    reader: Annotated[
        SerializeAsAny[ReaderConfig], BeforeValidator(_of_its_kind), AfterValidator(_for_its_graph)
    ] = Field(default_factory=lambda: _of_its_kind({}), validate_default=True)
    judge: EncoderConfig | None = None  # Settles yes or no. Without one, the reader does.

    @property
    def encoders(self) -> dict[str, EncoderConfig]:
        """Each component's settings, by the name of its folder and its weights, in the order of training."""
        named = {"selector": self.selector, "judge": self.judge, "reader": self.reader}
        return {name: config for name, config in named.items() if config}

    def graph_schema(self) -> Schema:
        """The schema of the graph that this model's reader uses."""
        return Schema(reader_type(self.reader.kind).graph_settings(self.graph))
