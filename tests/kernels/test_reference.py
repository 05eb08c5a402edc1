"""The oracle itself, against the equations written out one edge at a time."""

import math
from itertools import product

import pytest
import torch

from amgn_kernels import attention_weights, group_update, parity, relation_attention
from tests.kernels.cases import Target, attention_inputs, check_update, random_edges, update_inputs


def leaky(x):
    return x if x > 0 else 0.2 * x


def test_group_update_follows_equations_7_to_9():
    relations = (5, 2, 0)
    nodes, edges, score, proj = update_inputs(random_edges(2, 7, 0.2), 4, 3, torch.float64)
    expected = nodes.clone()
    for b, i in product(range(2), range(7)):
        links = [(r, j) for r, j in product(range(3), range(7)) if edges[b, i, j] >> relations[r] & 1]
        powers = [
            math.exp(leaky(score[r].flatten() @ torch.cat([nodes[b, i], nodes[b, j]]))) for r, j in links
        ]
        if links:
            terms = [
                power / sum(powers) * proj @ nodes[b, j] for power, (_, j) in zip(powers, links, strict=True)
            ]
            expected[b, i] += sum(terms).relu()
    out = group_update(nodes, edges, score, proj, relations=relations, backend="reference")
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("normalize", "per_relation"), list(product(["receiver", "sender"], [False, True])))
def test_relation_attention_edge_by_edge(normalize, per_relation):
    receiver, sender, values, edges = attention_inputs(
        random_edges(2, 6, 0.2), 2, 3, 4, per_relation, torch.float64
    )
    alpha, expected = torch.zeros(2, 2, 3, 6, 6).double(), torch.zeros(2, 2, 6, 4).double()
    owner = 1 if normalize == "receiver" else 2
    for b, h in product(range(2), range(2)):
        links = [(r, i, j) for r, i, j in product(range(3), range(6), range(6)) if edges[b, i, j] >> r & 1]
        power = {(r, i, j): math.exp(leaky(receiver[b, h, r, i] + sender[b, h, r, j])) for r, i, j in links}
        for link in links:
            r, i, j = link
            weight = power[link] / sum(power[other] for other in links if other[owner] == link[owner])
            alpha[b, h, r, i, j] = weight
            expected[b, h, i] += weight * (values[b, h, r, j] if per_relation else values[b, h, j])
    torch.testing.assert_close(attention_weights(receiver, sender, edges, normalize=normalize), alpha)
    out = relation_attention(receiver, sender, values, edges, normalize=normalize, backend="reference")
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-12)


def test_group_update_gradcheck():
    nodes, edges, score, proj = update_inputs(random_edges(2, 5, 0.3), 3, 2, torch.float64)
    op = parity.bind_update(edges, (1, 3), backend="reference")
    assert torch.autograd.gradcheck(op, [tensor.requires_grad_() for tensor in (nodes, score, proj)])


@pytest.mark.parametrize("normalize", ["receiver", "sender"])
def test_relation_attention_gradcheck(normalize):
    *inputs, edges = attention_inputs(random_edges(1, 5, 0.3), 2, 2, 3, True, torch.float64)
    assert torch.autograd.gradcheck(
        lambda *leaves: relation_attention(*leaves, edges, normalize=normalize, backend="reference"),
        [tensor.clone().requires_grad_() for tensor in inputs],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", ["direction", "slope", "score gradient", "nan"])
def test_the_parity_check_catches_a_wrong_op(fault, dtype):
    inputs = update_inputs(random_edges(2, 20, 0.2), 16, 2, dtype)
    edges = inputs[1].mT if fault == "direction" else inputs[1]
    right = parity.bind_update(
        edges, (0, 1), negative_slope=0.5 if fault == "slope" else 0.2, backend="reference"
    )

    def wrong(nodes, score, proj):
        out = right(nodes, score.detach() if fault == "score gradient" else score, proj)
        return out * torch.nan if fault == "nan" else out

    with pytest.raises(AssertionError, match="differs from the reference"):
        parity.require(parity.update_check(*inputs, (0, 1))(wrong))


def test_the_reference_has_no_node_limit():
    check_update(Target("auto", torch.device("cpu")), random_edges(1, 513, 0.01), 4, (0,))
