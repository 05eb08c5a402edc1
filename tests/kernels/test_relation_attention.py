from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn_kernels import MAX_NODES, parity, relation_attention
from tests.kernels.cases import attention_inputs, check_attention, random_edges

ends = pytest.mark.parametrize("normalize", ["receiver", "sender"])


@ends
@pytest.mark.parametrize("per_relation", [False, True])
def test_every_mode(target, dtype, normalize, per_relation):
    nodes = 20 if target.name != "cpp" and target.device.type == "cpu" else 105
    check_attention(
        target, random_edges(2, nodes, 0.04), 2, 3, 70, per_relation, dtype, normalize=normalize, dropout=0.25
    )


@given(
    graphs=st.integers(1, 2),
    heads=st.integers(1, 3),
    relations=st.integers(1, 8),
    nodes=st.sampled_from([1, 5, 16]),
    dim=st.sampled_from([1, 19]),
    density=st.sampled_from([0, 0.05, 0.3, 1]),
    per_relation=st.booleans(),
    normalize=st.sampled_from(["receiver", "sender"]),
)
def test_any_shape(target, graphs, heads, relations, nodes, dim, density, per_relation, normalize):
    torch.manual_seed(0)
    edges = random_edges(graphs, nodes, density)
    check_attention(target, edges, heads, relations, dim, per_relation, normalize=normalize)


def test_the_node_limit(target):
    check_attention(target, random_edges(1, MAX_NODES, 0.01), 1, 1, 16, dropout=0.5)


@pytest.mark.parametrize(
    ("graphs", "heads", "nodes", "dim"), [(0, 2, 5, 4), (2, 0, 5, 4), (2, 2, 0, 4), (2, 2, 5, 0)]
)
def test_empty_tensors(target, graphs, heads, nodes, dim):
    check_attention(target, random_edges(graphs, nodes, 0.5), heads, 2, dim)


@pytest.mark.parametrize("layout", ["nodes outermost", "features outermost", "shared by heads"])
def test_any_strides(target, layout):
    receiver, sender, values, edges = attention_inputs(
        random_edges(2, 16, 0.1), 2, 3, 19, True, device=target.device
    )
    values = {
        "nodes outermost": values.transpose(1, 3).contiguous().transpose(1, 3),
        "features outermost": values.mT.contiguous().mT,
        "shared by heads": values[:, :1].expand_as(values),
    }[layout]
    parity.require(
        parity.compare_attention(target.name, receiver.mT.contiguous().mT, sender, values, edges.mT)
    )


@ends
def test_the_same_bits_on_every_run(target, dtype, normalize):
    if target.interpreted:
        pytest.skip("the interpreter runs one program at a time")
    graphs, nodes = target.graphs(8), 105 if target.graphs(8) == 8 else 20
    *inputs, edges = attention_inputs(random_edges(graphs, nodes, 0.1), 2, 3, 70, False, dtype, target.device)
    upstream = torch.randn_like(inputs[2])

    def op(*leaves):
        torch.manual_seed(1)
        return relation_attention(*leaves, edges, normalize=normalize, dropout=0.25, backend=target.name)

    first, *others = (parity.results(op, inputs, upstream) for _ in range(3))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_dropout_drops_links_independently_at_its_rate_and_follows_the_seed(target):
    edges = torch.ones(2, 64, 64, dtype=torch.uint8, device=target.device)
    score = torch.zeros(2, 2, 1, 64, device=target.device)
    identity = torch.eye(64, device=target.device).expand(2, 2, 64, 64)

    def draw(dropout=0.25):
        return relation_attention(score, score, identity, edges, dropout=dropout, backend=target.name)

    torch.manual_seed(3)
    first, second = draw(), draw()
    torch.manual_seed(3)
    assert torch.equal(draw(), first)
    kept = first > 0
    torch.testing.assert_close(first, kept / 64 / 0.75)
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.015)
    for other in (second > 0, kept.flip(0), kept.flip(1), kept.roll(1, 2), kept.roll(1, 3), kept.mT):
        assert (kept & other).float().mean().item() == pytest.approx(0.75**2, abs=0.025)
    assert not draw(1.0).any()


@ends
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("reference", [False, True], ids=["fused", "reference"])
def test_nan_in_a_node_with_no_edge_reaches_nothing(target, normalize, reference):
    edges = random_edges(2, 9, 0.6)
    edges[:, 4] &= 0b11111100
    edges[:, :, 4] &= 0b11111100
    *inputs, edges = attention_inputs(edges, 2, 2, 5, device=target.device)
    backend, upstream = "reference" if reference else target.name, torch.randn_like(inputs[2])
    op = partial(relation_attention, edges=edges, normalize=normalize, backend=backend)
    expected = parity.results(op, inputs, upstream)
    inputs[0][..., 4] = inputs[1][..., 4] = inputs[2][:, :, 4] = torch.nan
    torch.testing.assert_close(parity.results(op, inputs, upstream), expected, rtol=0, atol=0)
