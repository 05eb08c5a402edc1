"""The relation bitmask over entity and sentence nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from amgn.config import GraphConfig
from amgn.graph.relations import Relation
from amgn.text.names import same_name


@dataclass(frozen=True)
class Entity:
    text: str
    sentence: int  # The sentence node that holds it.


def build_edges(
    entities: Sequence[Entity],
    sentence_paragraphs: Sequence[int],
    question_mentions: Sequence[str],
    config: GraphConfig,
) -> np.ndarray:
    """(N, N) uint8, symmetric and without self loops. Sentences start at node `max_entities`.

    `sentence_paragraphs` gives each sentence node's paragraph, in reading order.
    """
    names = [entity.text for entity in entities]
    home = np.array([entity.sentence for entity in entities], dtype=int)
    paragraph = np.array(sentence_paragraphs, dtype=int)
    sentence = np.arange(len(paragraph))

    same = same_name(names, names)
    belongs = home[:, None] == sentence
    mentioned = same @ belongs
    nearby = paragraph[:, None] == paragraph
    if not config.plus:
        nearby &= abs(sentence[:, None] - sentence) == 1

    e = slice(0, len(entities))
    s = slice(config.max_entities, config.max_entities + len(paragraph))
    blocks = [
        (Relation.SAME_SENTENCE, e, e, home[:, None] == home),
        (Relation.SAME_MENTION, e, e, same),
        (Relation.BELONGS_TO, e, s, belongs),
        (Relation.MENTIONED_IN, e, s, mentioned & ~belongs),
        (Relation.NEARBY, s, s, nearby),
        (Relation.SHARED_MENTION, s, s, belongs.T @ mentioned),
    ]
    if config.plus:
        asked = same_name(names, question_mentions).any(axis=1, keepdims=True)
        together = paragraph[home][:, None] == paragraph[home]
        blocks.append((Relation.QUESTION_ENTITY, e, e, asked & together))

    edges = np.zeros((config.max_nodes, config.max_nodes), dtype=np.uint8)
    for relation, rows, columns, linked in blocks:
        edges[rows, columns] |= linked.astype(np.uint8) << int(relation)
    edges = edges | edges.T
    np.fill_diagonal(edges, 0)
    return edges
