"""AMGNConv against HopUpdate on the same graph, and against the same layer written on PyG."""

import copy

import pytest
import torch
from hypothesis import strategies as st

from amgn_kernels import AMGNConv, GroupUpdate, HopUpdate
from amgn_kernels.ops.bitmask import list_links
from tests.kernels.cases import examples, random_edges
from tests.kernels.fuse_cases import outcome
from tests.kernels.graph_cases import graph_targets, random_edge_index

GROUPS = {"ee": (1, 0), "es": (2, 3, 7), "ss": (0, 5)}  # Two share a relation, and two relations are in none.


def hop_and_conv(dim, backend, **options):
    hop = HopUpdate(
        {name: GroupUpdate(dim, bits, backend="reference", **options) for name, bits in GROUPS.items()}
    )
    layer = AMGNConv(dim, GROUPS, backend=backend, **options)
    layer.load_state_dict(hop.state_dict())
    hop.load_state_dict(layer.state_dict())
    return hop, layer


@graph_targets
def test_it_equals_a_hop_with_the_same_weights(target):
    @examples(
        target,
        st.integers(1, 3),
        st.integers(1, 9),
        st.integers(1, 20),
        st.sampled_from([0, 0.02, 0.2]),
        st.booleans(),
    )
    def _(graphs, nodes, dim, density, project):
        hop, layer = hop_and_conv(dim, target.name, project=project, negative_slope=0.1)
        x, edges = (
            torch.randn(graphs, nodes, dim).to(target.device),
            random_edges(graphs, nodes, density).to(target.device),
        )
        edge_index, edge_type = list_links(edges, 8)
        order = torch.randperm(len(edge_type))

        def run(x, _):
            return layer(x.flatten(0, 1), edge_index[:, order], edge_type[order]).view_as(x)

        expected = outcome(hop.to(target.device, torch.float64), x, edges)
        found = outcome(layer.to(target.device), x, edges, run=run)
        torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4, check_dtype=False)


def test_its_attention_weights_are_the_hops():
    (hop, layer), x, edges = hop_and_conv(5, "cpp"), torch.randn(9, 5), random_edges(1, 9, 0.2)
    (sender, receiver), edge_type = edge_list = list_links(edges, 8)
    out, found = layer(x, *edge_list, return_attention_weights=True)
    torch.testing.assert_close(out, layer(x, *edge_list))
    for name, weights in hop.attention_weights(x[None], edges).items():
        by_bit = torch.zeros(8, 9, 9).index_copy(0, torch.tensor(GROUPS[name]), weights[0])
        torch.testing.assert_close(found[name], by_bit[edge_type, receiver, sender])


@pytest.mark.parametrize(("nodes", "edges", "types"), [(30, 400, 38), (900, 60, 500), (3, 5000, 4)])
def test_many_relations_and_repeated_edges_match_pyg(nodes, edges, types):
    layer = AMGNConv(6, [range(types // 2), range(types // 2, types)])
    plain = pytest.importorskip("bench.kernels.relational_layers").AMGNOnPyG(copy.deepcopy(layer)).double()
    call = torch.randn(nodes, 6), random_edge_index(nodes, nodes, edges).int(), torch.randint(types, (edges,))
    found, expected = outcome(layer, *call), outcome(plain, call[0], call[1].long(), call[2])
    torch.testing.assert_close(found[:2], expected[:2], rtol=2e-4, atol=2e-4, check_dtype=False)


def test_a_row_with_no_edge_may_hold_nan():
    layer, x = AMGNConv(3, [[0], [1]]), torch.randn(3, 3).index_fill(0, torch.tensor(1), torch.nan)
    out = layer(x, torch.tensor([[0, 2], [2, 0]]), torch.tensor([0, 1]))[::2]
    assert all(t.isfinite().all() for t in (out, *torch.autograd.grad(out.sum(), list(layer.parameters()))))


def test_second_derivatives_autocast_and_compiling():
    call, found = (
        (torch.randn(7, 4, requires_grad=True), random_edge_index(7, 7, 30), torch.randint(8, (30,))),
        [],
    )
    layer = AMGNConv(4, GROUPS)
    for layer.backend in ("reference", "cpp"):
        (grad,) = torch.autograd.grad(layer(*call).square().sum(), call[0], create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), list(layer.parameters())))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(layer(*call), copy.deepcopy(layer).half()(call[0].half(), *call[1:]))
    torch.compiler.reset()
    torch.testing.assert_close(
        outcome(layer, *call, run=torch.compile(layer, backend="eager")), outcome(layer, *call)
    )


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"x": torch.ones(1, 3, 4)}, ValueError, r"x must have shape \(nodes, 4\)"),
        ({"edge_index": torch.tensor([[0], [3]])}, IndexError, "receivers in edge_index"),
        ({"edge_type": torch.tensor([-1])}, IndexError, "negative"),
        ({"edge_type": torch.ones(1)}, ValueError, "edge_type must hold integers"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, error, text):
    call = {"x": torch.ones(3, 4), "edge_index": torch.tensor([[0], [1]]), "edge_type": torch.tensor([0])}
    with pytest.raises(error, match=text):
        AMGNConv(4, GROUPS)(**call | change)


@pytest.mark.parametrize("groups", [[], [[]], [[1, 1]], [[-1]], [0, 1]])
def test_bad_groups_are_refused_at_once(groups):
    with pytest.raises(ValueError, match="group"):
        AMGNConv(4, groups)


def test_a_bitmask_layer_refuses_many_relations_at_once_and_names_the_layer_that_takes_them():
    with pytest.raises(ValueError, match="AMGNConv"):
        GroupUpdate(4, range(38))
