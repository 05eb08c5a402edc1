"""AMGN's settings. Defaults are the paper's."""

from typing import Literal, Self

from pydantic import Field
from torch import nn

from amgn.config import MAX_GROUPS, MAX_HOPS, PAPER_GROUPS, CitingConfig, GraphConfig, Names
from amgn.graph.schema import Schema

_MAX_PROJECTION_WEIGHTS = 500_000_000  # Each setting has its own limit, but they multiply.


class AMGNConfig(CitingConfig):
    kind: Literal["amgn"] = "amgn"
    hops: int = Field(default=2, ge=0, le=MAX_HOPS)
    # By default every group, once. A group that is named again uses the same weights again.
    update_order: Names = Field(default=tuple(PAPER_GROUPS), min_length=1, max_length=MAX_GROUPS)
    # The groups that have a projection for each relation. By default those with a directed relation.
    per_relation: Names = ()
    simultaneous: bool = False
    projection: Literal["group", "global", "none"] = "group"  # Of the groups that have one projection.
    reformulate: Literal["sentences", "entities", "all", "none"] = "sentences"
    normalize_nodes: bool = False  # Not in the paper; it helps when there is little training data.
    flow_back: bool = False  # Not in the paper: the final nodes are added to their tokens.
    chain_weight: float = Field(default=0.0, ge=0)  # Not in the paper: of the loss on the attention.

    def for_graph(self, graph: GraphConfig) -> Self:
        schema = Schema(graph)
        groups = {name: group.relations for name, group in schema.groups.items()}
        directed = (name for name in groups if any(schema.relations[r].directed for r in groups[name]))
        defaults = {"update_order": tuple(groups), "per_relation": tuple(directed)}
        fitted = self.model_copy(update={k: v for k, v in defaults.items() if k not in self.model_fields_set})
        for key in defaults:
            if unknown := [name for name in getattr(fitted, key) if name not in groups]:
                raise ValueError(f"{key} names {unknown[0]!r}, and graph.groups has {', '.join(groups)}")
        if taken := [name for name in groups if hasattr(nn.ModuleDict(), name)]:
            raise ValueError(f"a group cannot be called {taken[0]!r}, which PyTorch's modules use")
        if self.chain_weight and not self.hops:
            raise ValueError("chain_weight needs a graph, so set it to 0 with hops=0")
        matrices = sum(len(groups[g]) if g in fitted.per_relation else 1 for g in set(fitted.update_order))
        if self.hops * matrices * self.node_dim**2 > _MAX_PROJECTION_WEIGHTS:
            raise ValueError(f"the graph's projections may have at most {_MAX_PROJECTION_WEIGHTS:,} weights")
        return fitted
