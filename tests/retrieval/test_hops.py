"""Searching once for each hop, in a collection or through a user's own retriever."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amgn import Collection, Paragraph, Retriever
from amgn.config import Rules
from amgn.data.example import Example
from amgn.errors import UserError
from amgn.retrieval import retrieve
from tests import samples

QUESTION = "Which sea is near the museum of clocks?"
CHAIN = {
    "Larkfield": "This museum of clocks belongs to Norwick.",
    "Norwick": "She lives in Ostby.",
    "Ostby": "It lies on Vendel.",
    "Vendel": "That water flows north.",
}
TEXTS = {f"Hall {n}": f"A museum with {n} rooms." for n in range(100, 160)} | CHAIN


class ByWords(Retriever):
    """Ranks by the number of shared words."""

    def search(self, query, limit):
        words = set(query.lower().strip("?").split()) - {"the", "is", "of"}
        shared = {t: len(words & set(f"{t} {text}".lower().strip(".").split())) for t, text in TEXTS.items()}
        best = sorted(filter(shared.get, shared), key=shared.get, reverse=True)
        return [Paragraph(title, [TEXTS[title]], id=title) for title in best[:limit]]


@pytest.fixture(scope="module")
def collection():
    return Collection.from_texts(TEXTS, titles=TEXTS)


@pytest.mark.parametrize("hops", [1, 2, 3, 4])
def test_each_hop_finds_one_more_link_of_a_chain(collection, hops):
    for retriever in (collection, ByWords()):
        found = {
            paragraph.id for paragraph in retrieve(retriever, Example("0", QUESTION, ()), hops).paragraphs
        }
        assert [title for title in CHAIN if title in found] == list(CHAIN)[:hops]


def test_a_hop_also_finds_what_mentions_the_first_paragraph(collection):
    assert "Ostby" in {
        paragraph.id for paragraph in collection.example("Which water flows north?").paragraphs
    }


def test_the_clues_favour_the_linked_pair(collection):
    example = collection.example(QUESTION)
    priors = np.tensordot(
        [(rules := Rules()).rank_weight, rules.coverage_weight, rules.bridge_weight], example.clues, 1
    )
    np.fill_diagonal(priors, -np.inf)
    best = np.unravel_index(priors.argmax(), priors.shape)
    assert {example.paragraphs[i].id for i in best} == {"Larkfield", "Norwick"}


@given(question=samples.messy_text, hops=st.integers(1, 4))
def test_any_question_in_any_case_gets_the_same_few_distinct_candidates(collection, question, hops):
    lower, upper = (
        collection.example(case(f"{question} hall 107 clocks?"), hops=hops) for case in (str.lower, str.upper)
    )
    assert lower.paragraphs == upper.paragraphs and len(set(lower.paragraphs)) == len(lower.paragraphs) <= 70
    assert np.isfinite(lower.clues).all() and np.allclose(lower.clues, upper.clues.mT)


@pytest.mark.parametrize("question", ["?", "Is it the?", 'title:"a" AND (b'])
def test_a_question_with_no_known_word_has_no_candidates(collection, question):
    assert collection.example(question).paragraphs == ()


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        ([("A", ["B."])], "must return Paragraph"),
        ([Paragraph("A", "B.")], "must return Paragraph"),
    ],
)
def test_a_retriever_that_gives_something_else_is_told(found, cause):
    retriever = type("Fixed", (Retriever,), {"search": lambda *_: found})()
    with pytest.raises(UserError, match=cause):
        retrieve(retriever, Example("0", QUESTION, ()))


@pytest.mark.parametrize("found", [[], [Paragraph("A", (" ",))]])
def test_a_retriever_may_find_nothing(found):
    retriever = type("Fixed", (Retriever,), {"search": lambda *_: found})()
    assert retrieve(retriever, Example("0", QUESTION, ())).paragraphs == ()
