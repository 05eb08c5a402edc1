"""The ops as modules that own their weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amgn_kernels.ops.bitmask import MAX_RELATIONS, check_relations
from amgn_kernels.ops.graph_attention.checks import check_edge_index, check_edge_type, plain
from amgn_kernels.ops.graph_attention.op import Normalize, backend_for_call
from amgn_kernels.ops.hop.arguments import Update
from amgn_kernels.ops.hop.edge_list import update_rows
from amgn_kernels.ops.hop.op import group_update, hop_update
from amgn_kernels.ops.hop.reference import node_scores
from amgn_kernels.ops.relation_attention.arguments import Options
from amgn_kernels.ops.relation_attention.op import attention_weights, relation_attention
from amgn_kernels.runtime.arguments import cast, check_shape, common_device, compute_dtype
from amgn_kernels.runtime.torch_private import entry_point


def _uniform(*shape: int) -> nn.Parameter:
    """As nn.Linear starts, with the last axis as its input."""
    bound = shape[-1] ** -0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class GroupWeights(nn.Module):
    """The weights of one update, for these relations. With `project=False` the projection is the identity."""

    def __init__(self, dim: int, relations: Sequence[int], project: bool) -> None:
        super().__init__()
        self.relations = tuple(relations)
        self.score_weight = _uniform(len(self.relations), 2, dim)
        self.proj_weight: Tensor
        if project:
            self.proj_weight = _uniform(dim, dim)
        else:
            self.register_buffer("proj_weight", torch.eye(dim), persistent=False)

    def extra_repr(self) -> str:
        return f"{self.score_weight.shape[-1]}, relations={self.relations}"


class GroupUpdate(GroupWeights):
    """`group_update` over the bits `relations`. With `project=False` the projection is the identity."""

    def __init__(
        self,
        dim: int,
        relations: Sequence[int],
        *,
        negative_slope: float = 0.2,
        project: bool = True,
        backend: str = "auto",
    ) -> None:
        super().__init__(dim, relations, project)
        check_relations(self.relations)
        self.negative_slope, self.backend = negative_slope, backend

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """Update the nodes along this group.

        Args:
            nodes: (B, N, D).
            edges: (B, N, N) uint8, the relation bitmask.

        Returns:
            (B, N, D).
        """
        return group_update(
            nodes,
            edges,
            self.score_weight,
            self.proj_weight,
            relations=self.relations,
            negative_slope=self.negative_slope,
            backend=self.backend,
        )

    def attention_weights(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """The weights that `forward` gives the links of these inputs: (B, R, N, N), receiver then sender."""
        scores = node_scores(nodes, self.score_weight.to(nodes.dtype))
        return attention_weights(
            *scores, edges, negative_slope=self.negative_slope, relations=self.relations
        )[:, 0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, backend={self.backend!r}"


class HopUpdate(nn.ModuleDict):
    """`hop_update` with the weights of some named `GroupUpdate` modules, in their order.

    They must have the same slope and backend, because they run as one op.
    """

    def __init__(self, updates: Mapping[str, GroupUpdate]) -> None:
        super().__init__(updates)

    def _updates(self) -> list[GroupUpdate]:
        return list(self.values())  # type: ignore[arg-type]

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """Update the nodes along each group in turn.

        Args:
            nodes: (B, N, D).
            edges: (B, N, N) uint8, the relation bitmask.

        Returns:
            (B, N, D).
        """
        updates = self._updates()
        settings = {(update.negative_slope, update.backend) for update in updates}
        if len(settings) != 1:
            raise ValueError(f"a hop needs updates with one slope and one backend, got {sorted(settings)}")
        return hop_update(
            nodes,
            edges,
            [update.score_weight for update in updates],
            [update.proj_weight for update in updates],
            groups=[update.relations for update in updates],
            negative_slope=updates[0].negative_slope,
            backend=updates[0].backend,
        )

    def attention_weights(self, nodes: Tensor, edges: Tensor) -> dict[str, Tensor]:
        """The weights that `forward` gives the links, by update: (B, R, N, N), receiver then sender."""
        updates, states = self._updates(), [nodes]
        for update in updates[:-1]:
            states.append(update(states[-1], edges))
        return {
            name: update.attention_weights(state, edges)
            for name, update, state in zip(self, updates, states, strict=True)
        }


class AMGNConv(nn.Module):
    """AMGN's asynchronous update (Eq. 7-12) on an edge list, with any number of nodes and relations.

    It equals a `HopUpdate` with the same groups, and has the same state dict.

    Args:
        channels: The width of the nodes, going in and coming out.
        groups: The relations of each update, in order and by name. A list's groups are named "0", "1" and so
            on. Groups may share relations, and an edge whose type is in no group is not used.
        project: If false, each update's projection is the identity.
    """

    def __init__(
        self,
        channels: int,
        groups: Mapping[str, Sequence[int]] | Sequence[Sequence[int]],
        *,
        negative_slope: float = 0.2,
        project: bool = True,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.channels, self.negative_slope, self.backend = channels, negative_slope, backend
        if not groups:
            raise ValueError("groups must hold at least one group of relations")
        for name, group in groups.items() if isinstance(groups, Mapping) else enumerate(groups):
            relations = [int(relation) for relation in group] if isinstance(group, Iterable) else []
            if not relations or min(relations) < 0 or len(set(relations)) != len(relations):
                raise ValueError(f"group {name!r} must hold different relations from 0 up, got {group}")
            self.add_module(str(name), GroupWeights(channels, relations, project))

    @entry_point
    def forward(
        self, x: Tensor, edge_index: Tensor, edge_type: Tensor, return_attention_weights: bool = False
    ) -> Any:
        """Update the nodes along each group in turn.

        Args:
            x: (nodes, channels).
            edge_index: (2, edges), senders then receivers, as in PyG. A repeated edge counts twice.
            edge_type: (edges,) integers.

        Returns:
            (nodes, channels). With `return_attention_weights`, a pair of that and a dict with each group's
            (edges,) weights, which are zero for the edges of other groups.
        """
        if x.ndim != 2 or x.shape[1] != self.channels:
            raise ValueError(f"x must have shape (nodes, {self.channels}), got {tuple(x.shape)}")
        edge_index, dtype = plain(edge_index), compute_dtype("x", x)
        check_edge_index(edge_index)
        check_edge_type(edge_type, edge_index.shape[1])
        groups: dict[str, Any] = self._modules
        device = common_device(
            x,
            edge_index,
            edge_type,
            *[w for group in groups.values() for w in (group.score_weight, group.proj_weight)],
        )
        for group in groups.values():
            check_shape("score_weight", group.score_weight, (len(group.relations), 2, self.channels))
            check_shape("proj_weight", group.proj_weight, (self.channels, self.channels))
        updates = [
            Update(
                cast(group.score_weight, dtype),
                cast(group.proj_weight, dtype),
                Options(group.relations, slope=self.negative_slope),
            )
            for group in groups.values()
        ]
        backend = backend_for_call(self.backend, device, dtype, "graph_attention")
        out, weights = update_rows(
            cast(x, dtype), edge_index.long(), edge_type.long(), updates, backend, return_attention_weights
        )
        return (out, dict(zip(groups, weights, strict=True))) if return_attention_weights else out


class RelationAttention(nn.Module):
    """Multi-head graph attention over the first `num_relations` bits, with the heads concatenated.

    Nodes are projected to `heads` x `head_dim` values, by one matrix or by one a relation. Each head
    scores its own values.
    """

    def __init__(
        self,
        in_dim: int,
        head_dim: int,
        *,
        heads: int = 1,
        num_relations: int = 1,
        per_relation_values: bool = False,
        normalize: Normalize = "receiver",
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if not 1 <= num_relations <= MAX_RELATIONS:
            raise ValueError(
                f"num_relations must lie in 1..{MAX_RELATIONS}, got {num_relations}. "
                "For more, use graph_attention."
            )
        self.normalize, self.negative_slope, self.dropout, self.backend = (
            normalize,
            negative_slope,
            dropout,
            backend,
        )
        self.value_weight = _uniform(num_relations if per_relation_values else 1, heads, head_dim, in_dim)
        self.score_weight = _uniform(2, heads, num_relations, head_dim)

    def _scores(self, nodes: Tensor) -> Tensor:
        """Receiver and sender scores, (2, B, H, R, N). Folding the weights saves a pass over the values."""
        value_weight = self.value_weight.expand(self.score_weight.shape[2], -1, -1, -1)
        return torch.einsum(
            "bni,shri->sbhrn", nodes, torch.einsum("shrd,rhdi->shri", self.score_weight, value_weight)
        )

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """Attend over each node's incoming links.

        Args:
            nodes: (B, N, in_dim).
            edges: (B, N, N) uint8, the relation bitmask.

        Returns:
            (B, N, heads * head_dim).
        """
        values = nodes @ self.value_weight.flatten(0, 2).T
        values = values.unflatten(-1, self.value_weight.shape[:3]).transpose(1, 3).squeeze(2)
        receiver, sender = self._scores(nodes)
        out = relation_attention(
            receiver,
            sender,
            values,
            edges,
            normalize=self.normalize,
            negative_slope=self.negative_slope,
            dropout=self.dropout if self.training else 0.0,
            backend=self.backend,
        )
        return out.transpose(1, 2).flatten(2)

    def attention_weights(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """The weights that `forward` gives the links before dropout: (B, H, R, N, N), receiver first."""
        receiver, sender = self._scores(nodes)
        return attention_weights(
            receiver, sender, edges, normalize=self.normalize, negative_slope=self.negative_slope
        )
