"""The relations of AMGN and AMGN+ (Section 3.2), with the paper's numbers."""

import numpy as np

from amgn.graph.nodes import QuestionNodes
from amgn.graph.relations import relation


@relation("entity", "entity")
def same_sentence(nodes: QuestionNodes) -> np.ndarray:
    """(i) Two entities of one sentence."""
    return nodes.share_sentence("entity", "entity")


@relation("entity", "entity")
def same_mention(nodes: QuestionNodes) -> np.ndarray:
    """(ii) Two mentions of one name."""
    return nodes.same_name


@relation("entity", "sentence")
def belongs_to(nodes: QuestionNodes) -> np.ndarray:
    """(iii) An entity and its sentence."""
    return nodes.share_sentence("entity", "sentence")


@relation("entity", "sentence")
def mentioned_in(nodes: QuestionNodes) -> np.ndarray:
    """(iv) An entity and the other sentences that mention it."""
    return nodes.mentioned & ~nodes.share_sentence("entity", "sentence")


@relation("sentence", "sentence")
def adjacent(nodes: QuestionNodes) -> np.ndarray:
    """(v) Adjacent sentences of a paragraph."""
    position = nodes.sentences("sentence")
    return nodes.share_paragraph("sentence", "sentence") & (position[:, None] - position == 1)


@relation("sentence", "sentence")
def shared_mention(nodes: QuestionNodes) -> np.ndarray:
    """(vi) Two sentences that mention one name."""
    return nodes.share_sentence("sentence", "entity") @ nodes.mentioned


@relation("sentence", "sentence")
def same_paragraph(nodes: QuestionNodes) -> np.ndarray:
    """AMGN+'s form of (v): any two sentences of a paragraph."""
    return nodes.share_paragraph("sentence", "sentence")


@relation("entity", "entity")
def question_entity(nodes: QuestionNodes) -> np.ndarray:
    """AMGN+: an entity that the question names, and the other entities of its paragraph."""
    return nodes.asked[:, None] & nodes.share_paragraph("entity", "entity")
