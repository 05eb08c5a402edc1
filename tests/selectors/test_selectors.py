import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn.config import Rules
from amgn.data.example import Paragraph
from amgn.data.records import parse_unlabelled
from amgn.features.tokens import PairEncoder
from amgn.selectors.candidates import collate_candidates, encode_candidates
from amgn.selectors.lexical import LexicalFeatures
from amgn.selectors.two_hop import choose
from amgn_train.recipe_loading import load_recipe
from tests import samples


@pytest.fixture(scope="module")
def encode():
    return PairEncoder(samples.tokenizer().backend_tokenizer, 128)


@pytest.fixture(scope="module")
def selector():
    return samples.selector(load_recipe("tiny", ["selector.kind=two-hop"])).eval()


def batch_of(encode, examples, counts):
    rows = (
        encode_candidates(encode, e, (e.gold() + e.distractors())[:n])
        for e, n in zip(examples, counts, strict=True)
    )
    return collate_candidates([row for (row,) in rows], samples.CPU)


def test_the_second_paragraphs_score_depends_on_the_first(selector, encode):
    alone, chains = selector(batch_of(encode, samples.examples()[:1], [4]))
    given_first = (chains - alone[..., None])[0]
    assert abs((given_first[0, 2] - given_first[0, 3]) - (given_first[1, 2] - given_first[1, 3])) > 1e-3


def test_prediction_scores_pairs_as_training_does_whatever_the_batch(selector, encode):
    examples = samples.examples()[:6]
    for example, found in zip(examples, selector.score_pairs(examples, Rules()), strict=True):
        order = example.gold() + example.distractors()
        logits = selector(batch_of(encode, [example], [None]))[1][0].detach()
        expected = logits.fill_diagonal_(-math.inf).flatten().softmax(0).view_as(logits)
        assert found == pytest.approx(
            {(i, j): expected[order.index(i), order.index(j)].item() for i, j in found}, abs=1e-6
        )
        assert sum(found.values()) == pytest.approx(1)


@given(seed=st.integers(0, 99))
def test_a_searchs_priors_are_added_to_the_logits(selector, encode, seed):
    example = samples.examples()[0]
    clues = torch.randn([3, *2 * [len(example.paragraphs)]], generator=torch.Generator().manual_seed(seed))
    rules, priors = (
        Rules(rank_weight=1, coverage_weight=0.5, bridge_weight=-1),
        clues[0] + clues[1] / 2 - clues[2],
    )
    plain, found = selector.score_pairs([example, replace(example, clues=clues.numpy())], rules)
    odds = {pair: probability * priors[pair].exp().item() for pair, probability in plain.items()}
    assert found == pytest.approx(
        {pair: value / sum(odds.values()) for pair, value in odds.items()}, abs=1e-5
    )


@pytest.mark.parametrize(("top_k", "prior", "count"), [(3, 30.0, 2), (3, 4.0, 3), (4, 30.0, 2)])
def test_a_search_spares_a_reader_the_third_paragraph_only_if_certain(encode, top_k, prior, count):
    settings = ["selector.kind=two-hop", "selector.coverage=0.1", f"selector.top_k={top_k}"]
    example = samples.examples()[0]
    slots = range(len(example.paragraphs))
    clues = np.array(
        [[[prior / 2.5 * (i + j == 1) * (k == 0) for j in slots] for i in slots] for k in range(3)]
    )
    asked = replace(example, retrieved=True, clues=clues)
    (chosen,) = samples.selector(load_recipe("tiny", settings)).eval().select([asked], Rules())
    assert len(chosen.paragraphs) == count


def test_padding_changes_no_loss(selector, encode):
    examples, counts = samples.examples()[:4], [4, 1, 2, 3]

    def losses(*arguments):
        batch = batch_of(encode, *arguments)
        return selector.loss(selector(batch), batch)

    singly = torch.cat([losses([example], [count]) for example, count in zip(examples, counts, strict=True)])
    torch.testing.assert_close(losses(examples, counts), singly)


def test_the_loss_counts_both_orders_of_the_gold_pair(selector, encode):
    chains = torch.zeros(1, 3, 3)
    chains[0, 1, 0] = math.log(5)  # With 1 for the other order, the pair has 6 of 10.
    loss = selector.loss((torch.zeros(1, 3), chains), batch_of(encode, samples.examples()[:1], [3]))
    assert loss.item() == pytest.approx(-math.log(0.6) + 2 * math.log(2))


@pytest.mark.parametrize(
    ("top_k", "coverage", "expected"),
    [(4, 0.5, [2, 1]), (4, 0.7, [2, 1, 3]), (4, 0.9, [2, 1, 3, 0]), (3, 1, [2, 1, 3]), (1, 1, [2])],
)
def test_paragraphs_are_added_until_the_pair_is_likely_among_them(top_k, coverage, expected):
    chains = {(1, 2): 0.25, (2, 1): 0.3, (0, 3): 0.05, (1, 0): 0.15, (3, 1): 0.15, (2, 3): 0.1}
    assert choose(chains, top_k, coverage).paragraphs == expected


def test_clues_see_a_title_named_anywhere_in_the_other_paragraph():
    first = Paragraph("Louvre", ("Filler. " * 500, "It is in Paris."))
    clues = LexicalFeatures(
        "Where is the Louvre?", [first, Paragraph("Paris (city)", ("Old.",)), Paragraph("Par", ("Golf.",))]
    )
    assert [clues.link(*pair)[0] for pair in ((0, 1), (1, 0), (0, 2))] == [100, 0, 0]
    assert [clues.own(i)[0] for i in range(3)] == [100, 0, 0]


@given(context=samples.messy_context, question=samples.messy_text, copies=st.integers(1, 5))
def test_any_text_gives_distinct_readable_paragraphs(selector, encode, context, question, copies):
    example = parse_unlabelled("id", {"question": f"{question}?", "context": context * copies})
    (selection,) = selector.select([example], Rules())
    assert set(selection.paragraphs) <= set(example.readable())
    assert len(example.distinct(selection.paragraphs)) == min(3, len(example.distinct(example.readable())))


def test_only_ten_first_paragraphs_are_followed(selector, encode):
    paragraphs = tuple(Paragraph(f"T{n}", (f"Text {n}.",)) for n in range(30))
    (pairs,) = selector.score_pairs([replace(samples.examples()[0], paragraphs=paragraphs)], Rules())
    assert len(pairs) == 10 * 29


@pytest.mark.parametrize("screen", [1e-9, 0.2, 0.9])
def test_the_screen_drops_what_a_silent_encoder_would_find_unlikely(selector, encode, screen):
    paragraphs = tuple(p for example in samples.examples()[:3] for p in example.paragraphs)
    example = replace(samples.examples()[0], paragraphs=paragraphs[:10])
    silent, screening = copy.deepcopy(selector), copy.deepcopy(selector)
    for parameter in silent.classifier.parameters():
        parameter.data.zero_()
    (by_words,) = silent.score_pairs([example], Rules())
    chance = {i: sum(p for pair, p in by_words.items() if i in pair) for i, _ in by_words}
    kept = {i for i in chance if chance[i] >= screen} | set(sorted(chance, key=chance.get)[-3:])
    assert (len(kept) == len(chance)) == (screen < 0.1)

    screening.config = selector.config.model_copy(update={"screen": screen})
    (found,), (whole,) = (s.score_pairs([example], Rules()) for s in (screening, selector))
    left = {pair: p for pair, p in whole.items() if kept.issuperset(pair)}
    assert found == pytest.approx({pair: p / sum(left.values()) for pair, p in left.items()}, abs=1e-5)
