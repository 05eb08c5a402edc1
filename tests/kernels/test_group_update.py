import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from amgn_kernels import MAX_NODES, group_update, parity
from tests.kernels.cases import check_update, random_edges, update_inputs


def test_the_papers_shape(target, dtype):
    check_update(target, random_edges(1 if target.interpreted else 2, 110, 0.02), 300, (2, 3), dtype)


def test_real_graphs(target, real_data):
    if target.interpreted:
        pytest.skip("the hop's test has these graphs")
    edges = torch.from_numpy(np.load(real_data / "graphs_256.npz")["edges"][: target.graphs(16)])
    for relations in ((0, 1), (2, 3), (4, 5)):
        check_update(target, edges, 300, relations)


def test_enough_graphs_to_change_tiles_and_take_several_rounds(target, dtype):
    if target.interpreted:
        pytest.skip("too slow in the interpreter")
    check_update(
        target,
        random_edges(target.graphs(160), 110, 0.01),
        300 if target.device.type == "cuda" else 20,
        (0, 1),
        dtype,
    )


@given(
    graphs=st.integers(1, 3),
    nodes=st.sampled_from([1, 2, 7, 8, 17, 31]),
    dim=st.sampled_from([1, 7, 33]),
    relations=st.lists(st.integers(0, 7), min_size=1, max_size=8, unique=True),
    density=st.sampled_from([0, 0.02, 0.2, 1]),
    slope=st.sampled_from([0.0, 0.2, 1.5]),
)
def test_any_shape(target, graphs, nodes, dim, relations, density, slope):
    torch.manual_seed(0)
    check_update(target, random_edges(graphs, nodes, density), dim, relations, slope=slope)


def test_the_node_limit(target, dtype):
    check_update(target, random_edges(1, MAX_NODES, 0.01), 24, (7,), dtype)


def test_wide_nodes(target, dtype):
    check_update(target, random_edges(1, 20, 0.1), 520, (0, 1), dtype)


def test_complete_graphs(target, dtype):
    check_update(target, random_edges(2, 45, 1), 40, tuple(range(8)), dtype)


def test_a_directed_star_takes_its_softmax_at_the_receiver(target):
    edges = torch.zeros(1, 4, 4, dtype=torch.uint8, device=target.device)
    edges[0, 0, 1:] = 1
    nodes = torch.tensor([[[10.0], [1.0], [2.0], [6.0]]], device=target.device)
    weights = nodes.new_zeros(1, 2, 1), nodes.new_ones(1, 1)
    for graph, expected in ((edges, [13, 1, 2, 6]), (edges.mT, [10, 11, 12, 16])):
        out = group_update(nodes, graph, *weights, relations=(0,), backend=target.name)
        assert out.flatten().tolist() == pytest.approx(expected, rel=1e-6)


def test_without_edges_in_the_group_nothing_changes_and_weights_get_zero_gradients(target, dtype):
    nodes, edges, score, proj = update_inputs(
        random_edges(2, 17, 0.5) & 0b11111100, 33, 2, dtype, target.device
    )
    upstream = torch.randn_like(nodes)
    op = parity.bind_update(edges, (0, 1), backend=target.name)
    out, grad_nodes, grad_score, grad_proj = parity.results(op, (nodes, score, proj), upstream)
    assert torch.equal(out, nodes) and torch.equal(grad_nodes, upstream)
    assert not grad_score.any() and not grad_proj.any()


@pytest.mark.parametrize(("graphs", "nodes", "dim"), [(0, 5, 4), (2, 0, 4), (2, 5, 0)])
def test_empty_tensors(target, graphs, nodes, dim):
    check_update(target, random_edges(graphs, nodes, 0.5), dim, (0, 1))


def test_any_strides_and_alignment(target, dtype):
    nodes, edges, score, proj = update_inputs(random_edges(2, 17, 0.1), 33, 2, dtype, target.device)
    upstream = torch.randn_like(nodes[:1, :, :1]).expand_as(nodes)

    def run(change, upstream):
        op = parity.bind_update(change(edges), (0, 1), backend=target.name)
        return parity.results(op, [change(tensor) for tensor in (nodes, score, proj)], upstream)

    expected = run(lambda tensor: tensor, upstream.contiguous())
    for change in (
        lambda t: t.mT.contiguous().mT,
        lambda t: torch.cat([t.flatten()] * 2)[t.numel() - 1 : -1].copy_(t.flatten()).view_as(t),
    ):
        torch.testing.assert_close(run(change, upstream), expected, rtol=0, atol=0)


def test_the_same_bits_on_every_run(target, dtype):
    graphs, count, dim = (2, 31, 33) if target.interpreted else (target.graphs(16), 110, 300)
    nodes, edges, score, proj = update_inputs(random_edges(graphs, count, 0.03), dim, 2, dtype, target.device)
    op, upstream = parity.bind_update(edges, (0, 1), backend=target.name), torch.randn_like(nodes)
    first, *others = (parity.results(op, (nodes, score, proj), upstream) for _ in range(3))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_inference_equals_training(target, dtype):
    nodes, edges, score, proj = update_inputs(random_edges(2, 17, 0.1), 33, 2, dtype, target.device)
    op = parity.bind_update(edges, (0, 1), backend=target.name)
    assert torch.equal(op(nodes, score, proj), op(nodes.clone().requires_grad_(), score, proj))


def test_padding_and_companions_do_not_matter(target):
    nodes, edges, score, proj = update_inputs(random_edges(3, 31, 0.05), 33, 2, device=target.device)
    edges[1, 17:], edges[1, :, 17:] = 0, 0
    whole = group_update(nodes, edges, score, proj, relations=(0, 1), backend=target.name)
    alone = group_update(
        nodes[1:2, :17], edges[1:2, :17, :17], score, proj, relations=(0, 1), backend=target.name
    )
    torch.testing.assert_close(whole[1:2, :17], alone)


@pytest.mark.parametrize("density", [0.05, 1])
def test_huge_scores_stay_finite(target, density):
    nodes, edges, score, proj = update_inputs(random_edges(2, 17, density), 33, 2, device=target.device)
    op = parity.bind_update(edges, (0, 1), backend=target.name)
    found = parity.results(op, (nodes, score * 1e12, proj), torch.ones_like(nodes))
    assert all(tensor.isfinite().all() for tensor in found)
    torch.testing.assert_close(
        found[0], group_update(nodes, edges, score * 1e12, proj, relations=(0, 1), backend="reference")
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("density", [0.05, 1])
def test_nan_reaches_the_nodes_that_hear_it(target, dtype, density):
    nodes, edges, score, proj = update_inputs(random_edges(2, 17, density), 33, 2, dtype, target.device)
    nodes[0, 3, 0], edges[0, 5, 3] = torch.nan, 1
    out = group_update(nodes, edges, score, proj, relations=(0, 1), backend=target.name)
    assert out[0, 5].isnan().all() and out[1].isfinite().all()


def test_no_float_matrix_over_pairs_is_saved(target):
    def saved_floats(count):
        nodes, edges, score, proj = update_inputs(random_edges(1, count, 0.2), 7, 2, device=target.device)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            group_update(nodes.requires_grad_(), edges, score, proj, relations=(0, 1), backend=target.name)
        return sum(tensor.numel() for tensor in saved if tensor.is_floating_point())

    small, middle, large = map(saved_floats, (16, 32, 48))
    assert large - middle == middle - small > 0
