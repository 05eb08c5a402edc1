"""The schema that a model's settings name: node kinds, relations, and the groups that they form."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from amgn.config import GraphConfig
from amgn.graph import hierarchy, order, paper
from amgn.graph.nodes import NodeKind
from amgn.graph.relations import Relation
from amgn.utils.plugins import Registry, digest_plugin
from amgn_kernels import MAX_RELATIONS

BASE_KINDS = ("entity", "sentence")  # Every graph has these, first and in this order.

NODE_KINDS: Registry[NodeKind] = Registry(
    "node kind",
    "amgn.node_kinds",
    {
        "entity": lambda nodes: nodes["entity"],
        "sentence": lambda nodes: nodes["sentence"],
        "paragraph": hierarchy.paragraph_nodes,
        "question": hierarchy.question_nodes,
    },
    callable,
    "a function",
)
RELATIONS: Registry[Relation] = Registry(
    "relation",
    "amgn.relations",
    {
        name: value
        for module in (paper, hierarchy, order)
        for name, value in vars(module).items()
        if isinstance(value, Relation)
    },
    lambda thing: isinstance(thing, Relation),
    "a function under @amgn.graph.relation",
)


def register_relation(name: str, relation: Relation) -> None:
    """Let `graph.groups` name a relation in this process, as an entry point in `amgn.relations` would.

    Args:
        name: What settings and saved models call it.
        relation: A function under the decorator `relation`.
    """
    RELATIONS.register(name, relation)


def register_node_kind(name: str, find: NodeKind) -> None:
    """Let relations link a kind of node in this process, as an entry point in `amgn.node_kinds` would.

    Args:
        name: What relations call it.
        find: Takes `QuestionNodes`, and returns the nodes of this kind.
    """
    NODE_KINDS.register(name, find)


class Group(NamedTuple):
    """Relations that share one softmax, and where the edge mask has them."""

    relations: tuple[str, ...]
    plane: int
    bits: tuple[int, ...]


class Schema:
    """What `config` names, looked up. A relation or node kind that is missing is refused by name.

    Attributes:
        relations: Each relation of any group, by name.
        kinds: The function of each kind of node that the graph has, in the order of the nodes.
        planes: The relations of each (N, N) byte mask, by bit. A byte holds 8, and no group is split.
        groups: By name, in the settings' order.
        has_edges: If false, no relation links any nodes.
    """

    def __init__(self, config: GraphConfig) -> None:
        groups, self.has_edges = config.relations(), config.edges
        self.relations = {name: RELATIONS[name] for names in groups.values() for name in names}
        linked = (kind for r in self.relations.values() for kind in (r.receiver, r.sender))
        self.kinds = {kind: NODE_KINDS[kind] for kind in (*BASE_KINDS, *linked)}
        self.planes, homes = _pack(groups)
        self.groups = {
            name: Group(names, homes[name], tuple(map(self.planes[homes[name]].index, names)))
            for name, names in groups.items()
        }

    def describe(self) -> dict[str, Any]:
        """The schema as JSON, which a saved model keeps."""
        return {
            "node_kinds": list(self.kinds),
            "relations": {
                name: f"{r.receiver} {'<-' if r.directed else '<->'} {r.sender}"
                for name, r in self.relations.items()
            },
            "groups": {name: list(group.relations) for name, group in self.groups.items()},
        }

    def cache_key(self) -> list[Any]:
        """JSON that changes whenever the graphs that are built could, through a plug-in's code too."""
        functions = [*self.kinds.values(), *(relation.links for relation in self.relations.values())]
        return [self.describe(), self.planes, list(map(digest_plugin, functions))]


def _pack(groups: Mapping[str, Sequence[str]]) -> tuple[list[list[str]], dict[str, int]]:
    """The planes, and each group's: the first that has room for it."""
    planes: list[list[str]] = [[]]
    homes = {}
    for name, names in groups.items():
        fitting = (p for p, plane in enumerate(planes) if len({*plane, *names}) <= MAX_RELATIONS)
        homes[name] = next(fitting, len(planes))
        if homes[name] == len(planes):
            planes.append([])
        planes[homes[name]] += [relation for relation in names if relation not in planes[homes[name]]]
    # The paper's relations (i) to (vi) are bits 0 to 5 in AMGN+ too, as the kernels' benchmarks have them.
    return [sorted(plane, key="question_entity".__eq__) for plane in planes], homes
