"""The paper's relations, as bit numbers of the edge mask."""

from enum import IntEnum

from amgn.config import Group


class Relation(IntEnum):
    SAME_SENTENCE = 0  # (i) two entities of one sentence
    SAME_MENTION = 1  # (ii) two mentions of one name
    BELONGS_TO = 2  # (iii) an entity and its sentence
    MENTIONED_IN = 3  # (iv) an entity and another sentence that mentions it
    NEARBY = 4  # (v) adjacent sentences; in AMGN+, any two of a paragraph
    SHARED_MENTION = 5  # (vi) two sentences that mention one name
    QUESTION_ENTITY = 6  # AMGN+: an entity of the question and the others of its paragraph


def group_relations(group: Group, *, plus: bool) -> tuple[int, ...]:
    relations = {
        "ee": [Relation.SAME_SENTENCE, Relation.SAME_MENTION] + [Relation.QUESTION_ENTITY] * plus,
        "es": [Relation.BELONGS_TO, Relation.MENTIONED_IN],
        "ss": [Relation.NEARBY, Relation.SHARED_MENTION],
    }[group]
    return tuple(map(int, relations))
