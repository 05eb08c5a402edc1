from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn.readers.qfe.extractor import Extractor, Memory
from amgn.readers.qfe.inference import Extraction, inclusion, search
from amgn_train.recipe_loading import load_recipe
from tests import samples

END = 3


def case(seed):
    """Three sentences and two question words."""
    torch.manual_seed(seed)
    memory = Memory(
        3 * torch.randn(1, 3, 4), torch.ones(1, 3).bool(), torch.randn(1, 2, 4), torch.ones(1, 2).bool()
    )
    return Extractor(4), memory


@torch.no_grad()
def by_hand(model, memory, taken):
    """The log-probabilities and the glimpse after `taken`, by the paper's equations and torch's own GRU."""
    x, y, gru = memory.sentences[0], memory.question[0], torch.nn.GRUCell(4, 4)
    weights = [model.gru_input, model.gru_state, model.gru_bias, torch.zeros(12)]
    gru.load_state_dict(dict(zip(gru.state_dict(), weights, strict=True)))
    z = (x @ model.initial.T).amax(0)
    for sentence in taken:
        z = gru(x[sentence], z)
    words = y @ model.glimpse_word.T
    alpha = ((words + model.glimpse_state @ z).tanh() @ model.glimpse_score).softmax(0)
    wanted = model.point_state @ torch.cat([alpha @ words, z])
    u = (torch.cat([x, model.end[None]]) @ model.point_sentence.T + wanted).tanh() @ model.point_score
    u[list(taken) or END] = -torch.inf
    return u.log_softmax(0), alpha


@given(seed=st.integers(0, 99))
def test_training_follows_the_likeliest_gold_sentence_and_then_stops(seed):
    model, memory = case(seed)
    first, a = by_hand(model, memory, [])
    order = [0, 2] if first[0] > first[2] else [2, 0]
    (second, b), (third, c) = by_hand(model, memory, order[:1]), by_hand(model, memory, order)
    nll, coverage = model(memory, torch.tensor([[True, False, True]]), 2)
    torch.testing.assert_close(nll[0], -first[order[0]] - second[order[1]] - third[END])
    torch.testing.assert_close(coverage[0], (a.minimum(b) + (a + b).minimum(c)).sum())


def test_a_question_with_no_fact_in_sight_teaches_nothing():
    model, memory = case(0)
    nll, coverage = model(memory, torch.zeros(1, 3).bool(), 0)
    (nll + coverage).backward()
    assert nll == coverage == 0 and not any(p.grad.any() for p in model.parameters())


@given(seed=st.integers(0, 99))
@torch.no_grad()
def test_a_wide_beam_finds_the_best_of_all_sequences(seed):
    model, memory = case(seed)
    totals = {
        order: sum(float(by_hand(model, memory, order[:n])[0][step]) for n, step in enumerate((*order, END)))
        for size in (1, 2, 3)
        for order in permutations(range(3), size)
    }
    found = search(model, memory, 15)
    assert {sequence.sentences: sequence.log_prob for sequence in found} == pytest.approx(totals, abs=1e-4)
    assert found[0].sentences == max(totals, key=lambda order: totals[order] / (len(order) + 1))
    (greedy,) = search(model, memory, 1)
    assert [int(step.argmax()) for step in greedy.steps] == [*greedy.sentences, END]


def test_the_stop_is_learnt():
    """The same sentences, of which one question needs one and another needs all."""
    model, memory = case(0)
    memories = [memory, memory._replace(question=-memory.question)]
    gold = torch.tensor([[False, True, False], [True, True, True]])
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(80):
        optimizer.zero_grad()
        model(Memory(*map(torch.cat, zip(*memories, strict=True))), gold, 3)[0].sum().backward()
        optimizer.step()
    with torch.no_grad():
        assert [set(search(model, one, 3)[0].sentences) for one in memories] == [{1}, {0, 1, 2}]


def test_a_sentences_probability_is_its_share_of_the_beam():
    probs = torch.tensor([0.3, 0.1]).log().tolist()
    assert inclusion([Extraction((0, 1), probs[0]), Extraction((1,), probs[1])], 3) == pytest.approx(
        [0.75, 1, 0]
    )


def test_the_answer_and_the_evidence_train_one_sentence_layer():
    reader = samples.reader(load_recipe("tiny", ["reader.kind=qfe"]))
    output, nll, _ = reader(reader.collate(samples.features()[:1], samples.CPU))
    for loss in (output.start.max(), nll.sum()):
        assert torch.autograd.grad(loss, reader.sentence[0].weight, retain_graph=True)[0].any()
