"""The graph over a question's nodes: its schema of node kinds, relations and groups, and its builder."""

from amgn.graph.nodes import QUESTION, Node, QuestionNodes
from amgn.graph.relations import Relation, relation
from amgn.graph.schema import Schema, register_node_kind, register_relation

__all__ = [
    "QUESTION",
    "Node",
    "QuestionNodes",
    "Relation",
    "Schema",
    "register_node_kind",
    "register_relation",
    "relation",
]
