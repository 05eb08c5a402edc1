"""AMGN's settings. Defaults are the paper's."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from amgn.config import MAX_HOPS, CitingConfig, Group


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


class AMGNConfig(CitingConfig):
    kind: Literal["amgn"] = "amgn"
    hops: int = Field(default=2, ge=0, le=MAX_HOPS)
    update_order: Annotated[tuple[Group, ...], BeforeValidator(_split_commas)] = ("ee", "es", "ss")
    simultaneous: bool = False
    projection: Literal["group", "global", "none"] = "group"
    reformulate: Literal["sentences", "entities", "all", "none"] = "sentences"
    normalize_nodes: bool = False  # Not in the paper; it helps when there is little training data.

    @model_validator(mode="after")
    def _groups_are_distinct(self) -> Self:
        if not self.update_order or len(set(self.update_order)) < len(self.update_order):
            raise ValueError("update_order must name at least one group, and each at most once")
        return self
