"""What a relation is: a function from a question's nodes to its links."""

from collections.abc import Callable
from dataclasses import dataclass

from numpy.typing import ArrayLike

from amgn.graph.nodes import QuestionNodes

Links = Callable[[QuestionNodes], ArrayLike]


@dataclass(frozen=True)
class Relation:
    """Made by the decorator `relation`."""

    links: Links
    receiver: str
    sender: str
    directed: bool


def relation(receiver: str, sender: str, *, directed: bool = False) -> Callable[[Links], Relation]:
    """Make a relation of a function that takes `QuestionNodes` and returns (receivers, senders) booleans.

    Args:
        receiver: The kind of node of the rows.
        sender: The kind of node of the columns. A true cell [i, j] means that i receives from j.
        directed: If false, every link also runs the other way. No node is ever linked to itself.

    Returns:
        The decorator.
    """
    return lambda links: Relation(links, receiver, sender, directed)
