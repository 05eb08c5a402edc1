import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn.config import GraphConfig
from amgn.errors import UserError
from amgn.graph import Node, QuestionNodes, Schema
from amgn.graph.build import build_edges
from amgn.text.mentions import MentionFinder
from amgn.text.names import same_name

# Sentences 0-2 are one paragraph, and 3 is another. Sentence s is node 5 + s.
ENTITIES = [("Marie Curie", 0), ("Warsaw", 0), ("Curie", 2), ("the Sorbonne", 2), ("SORBONNE", 3)]
PARAGRAPHS = [0, 0, 0, 1]


def edges_of(entities, asked, plus):
    by_kind = {
        "entity": [Node(text, PARAGRAPHS[s], s, 0, 0) for text, s in entities],
        "sentence": [Node("", p, s, 0, 0) for s, p in enumerate(PARAGRAPHS)],
    }
    (edges,) = build_edges(QuestionNodes("", [asked], {}, by_kind), Schema(GraphConfig(plus=plus)))
    return edges


def links(edges):
    return [{(i, j) for i, j in np.argwhere(edges >> bit & 1).tolist() if i < j} for bit in range(8)]


@pytest.mark.parametrize("plus", [False, True])
def test_every_relation_of_the_paper_on_a_worked_case(plus):
    assert links(edges_of(ENTITIES, "warsaw", plus)) == [
        {(0, 1), (2, 3)},
        {(0, 2), (3, 4)},
        {(0, 5), (1, 5), (2, 7), (3, 7), (4, 8)},
        {(0, 7), (2, 5), (3, 8), (4, 7)},
        {(5, 6), (6, 7)} | ({(5, 7)} if plus else set()),
        {(5, 7), (7, 8)},
        {(0, 1), (1, 2), (1, 3)} if plus else set(),
        set(),
    ]


@given(st.lists(st.tuples(st.sampled_from(["A b", "b", "C", "the c", "?"]), st.integers(0, 3)), max_size=10))
def test_edges_are_symmetric_loop_free_and_keep_to_their_groups(entities):
    edges, first = edges_of(entities, "C", plus=True), len(entities)
    assert len(edges) == first + 4 and (edges == edges.T).all() and not edges.diagonal().any()
    assert not (edges[:first, :first] & 0b0111100).any() and not (edges[:first, first:] & 0b1110011).any()
    assert not (edges[first:, first:] & 0b1001111).any()


@pytest.mark.parametrize(
    ("left", "right", "same"),
    [
        ("The Beatles", "beatles", True),
        ("Robert W. McElroy", "McElroy's", True),
        ("Marie Curie", "Pierre Curie", False),
        ("Marie Curie", "Marie", False),
        ("Bank of America", "America", False),
        ("February 5, 1954", "1954", False),
        ("The", "A", False),
    ],
)
def test_same_name(left, right, same):
    assert same_name([left], [right]).item() == same_name([right], [left]).item() == same


def mentions(source, text, titles=()):
    return [text[start:end] for start, end in MentionFinder(source)([text], titles)[0]]


def test_rules_find_titles_names_dates_and_numbers():
    text = "A film, Some like it hot (March 29, 1959): it ran at the Bank of the West in New York 121 times"
    assert mentions("rules", text, ["Some Like It Hot (film)", "It"]) == [
        *("Some like it hot", "March 29, 1959", "Bank of the West", "New York", "121")
    ]


def test_a_spacy_pipeline_by_path(tmp_path):
    import spacy

    nlp = spacy.blank("en")
    nlp.to_disk(tmp_path / "blank")
    nlp.add_pipe("entity_ruler").add_patterns([{"label": "ANIMAL", "pattern": "red fox"}])
    nlp.to_disk(tmp_path / "ruler")
    assert mentions(f"spacy:{tmp_path}/ruler", "A red fox in Rome and Oslo", ["Oslo"]) == ["red fox", "Oslo"]
    for name, cause in (("blank", "no component"), ("absent", "cannot load")):
        with pytest.raises(UserError, match=cause):
            MentionFinder(f"spacy:{tmp_path}/{name}")


def test_a_hugging_face_tagger_reads_past_its_window(tmp_path):
    from transformers import BertConfig, BertForTokenClassification, BertTokenizer

    vocabulary = {
        word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "fox", "a"])
    }
    BertTokenizer(vocab=vocabulary, model_max_length=32).save_pretrained(tmp_path)
    shape = {"vocab_size": 7, "hidden_size": 2, "num_hidden_layers": 0, "num_attention_heads": 1}
    model = BertForTokenClassification(
        BertConfig(**shape, max_position_embeddings=32, id2label={0: "O", 1: "B-X"})
    )
    with torch.no_grad():  # It tags the word "fox" and no other.
        model.bert.embeddings.word_embeddings.weight.copy_(torch.eye(2)[(torch.arange(7) == 5).long()])
        model.classifier.weight.copy_(torch.eye(2))
    model.save_pretrained(tmp_path)
    text = "a fox " + "a " * 60 + "fox 1889 a Oslo"
    assert mentions(f"hf:{tmp_path}", text, ["Oslo"]) == ["fox", "fox", "1889", "Oslo"]
