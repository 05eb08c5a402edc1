from functools import lru_cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from amgn_kernels import MAX_NODES, GroupUpdate, HopUpdate, hop_update, parity
from amgn_kernels.ops.hop import cpp as hop_cpp
from amgn_kernels.ops.hop import op as hop_op
from amgn_kernels.runtime import fallback
from amgn_kernels.runtime.torch_private import COMPILER_TRACES
from tests.kernels.cases import (
    FUSED,
    HAS_TRITON,
    Target,
    check_hop,
    check_padding,
    hop_check,
    hop_inputs,
    needs_tracing,
    random_edges,
)
from tests.kernels.fuse_cases import KernelSpy

PAPER = (0, 1), (2, 3), (4, 5)


@pytest.fixture(params=[*FUSED, "triton-per-graph"])
def backend_name(request, monkeypatch):
    """Triton comes twice. The second time it has a program for each graph, whatever the batch."""
    if request.param != "triton-per-graph" or not HAS_TRITON:
        return request.param.removesuffix("-per-graph")

    from amgn_kernels.backends.triton import tiles
    from amgn_kernels.ops.hop import triton as triton_hop

    def tile_for(kernel, features, graphs, nodes):
        if kernel != "forward" or nodes > 128:
            return tiles.tile_for(kernel, features, graphs, nodes)
        return tiles.Tile(64 if nodes > 64 else 16, 32, 64, 4, 2, per_graph=True)

    monkeypatch.setattr(triton_hop, "tile_for", tile_for)
    return "triton"


@lru_cache(3)
def large_check(file, graphs, dim, dtype, device):
    """Its reference takes seconds, so the instruction sets share it."""
    edges = torch.from_numpy(np.load(file)["edges"][:graphs]) if file else random_edges(graphs, 110, 0.01)
    return hop_check(edges, dim, PAPER, dtype, device)


@pytest.mark.xdist_group("real graphs")
def test_real_graphs_at_the_papers_shape(target, dtype, real_data):
    graphs, dim = (1, 20) if target.interpreted else (target.graphs(16), 300)
    large_check(real_data / "graphs_256.npz", graphs, dim, dtype, target.device)(target.name)


@pytest.mark.xdist_group("many graphs")
def test_enough_graphs_to_change_tiles_and_take_several_rounds(target, dtype):
    if target.interpreted:
        pytest.skip("too slow in the interpreter")
    dim = 300 if target.device.type == "cuda" else 9
    large_check(None, target.graphs(161), dim, dtype, target.device)(target.name)


def test_the_node_limit(target):
    if target.interpreted:
        pytest.skip("too slow in the interpreter")
    check_hop(target, random_edges(1, MAX_NODES, 0.01), 24, [(7,), (0, 7)])


@pytest.mark.parametrize(
    ("backend_name", "nodes", "density", "listed"),
    [
        ("cpp", MAX_NODES + 1, 0.002, False),
        ("cpp", MAX_NODES + 1, 1, False),
        ("cuda", MAX_NODES + 1, 0.002, False),
        ("triton", MAX_NODES + 1, 0.002, True),
    ],
)
def test_past_512_nodes_it_stays_on_kernels(target, nodes, density, listed, monkeypatch):
    if target.interpreted:
        nodes, density = 7, 0.2
        monkeypatch.setattr(hop_op, "MAX_NODES", 6)
    spy = KernelSpy(monkeypatch)
    monkeypatch.setattr(hop_op, "warn_once", pytest.fail)
    check_hop(target, random_edges(1, nodes, density), 12, [(7,), (3, 0, 7)])
    assert spy.backends == ({target.name} if listed else set())


@pytest.mark.parametrize(("beyond", "listed"), [(0, False), (1, True)])
def test_either_side_of_the_cpp_kernels_own_limit(beyond, listed, monkeypatch):
    """A ring, in which node 0 also hears every node. Scores of zero make each update a plain mean."""
    count, spy = hop_cpp.MOST_NODES + beyond, KernelSpy(monkeypatch)
    edges = torch.eye(count, dtype=torch.uint8).roll(1, 0)[None]
    edges[0, 0] = 1
    nodes = torch.rand(1, count, 2)
    out = hop_update(nodes, edges, [torch.zeros(1, 2, 2)], [torch.eye(2)], groups=[(0,)])
    torch.testing.assert_close(out, nodes + torch.cat([nodes.mean(1, keepdim=True), nodes[:, :-1]], 1))
    assert spy.backends == ({"cpp"} if listed else set())


@pytest.fixture
def past_the_limit(monkeypatch):
    """A number of nodes that is listed as edges."""
    monkeypatch.setattr(hop_op, "MAX_NODES", 6)
    monkeypatch.setattr(hop_cpp, "MOST_NODES", 6)
    return 9


@pytest.mark.parametrize("backend_name", ["cpp", "triton"])
class TestOnTheEdgeList:
    def test_it_is_right(self, target, dtype, past_the_limit, monkeypatch):
        spy = KernelSpy(monkeypatch)
        check_hop(target, random_edges(2, past_the_limit, 0.1), 12, [(7,), (3, 0, 7)], dtype)
        assert spy.backends == {target.name}

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    def test_a_row_with_no_edge_reaches_nothing(self, target, past_the_limit):
        check_padding(target, random_edges(1, past_the_limit, 2 / past_the_limit), torch.nan)

    def test_no_edges(self, target, past_the_limit):
        check_hop(target, random_edges(1, past_the_limit, 0), 3, [(0,), (1,)])


@needs_tracing
def test_past_the_node_limit_a_compiled_hop_is_one_graph_and_says_that_it_is_slow(
    past_the_limit, caplog, monkeypatch
):
    monkeypatch.delattr(torch.Tensor, "new_empty")  # Tracing must see torch's own, not the poisoned one.
    fallback._warn.cache_clear()
    torch.compiler.reset()
    edges = random_edges(1, past_the_limit, 0.1)
    op, inputs = parity.bind_hop(edges, PAPER[:1]), hop_inputs(edges, 4, PAPER[:1])
    torch.testing.assert_close(
        torch.compile(op, backend="eager", fullgraph=COMPILER_TRACES)(*inputs), op(*inputs)
    )
    assert "past 6 nodes" in caplog.text


@settings(max_examples=10)
@given(
    graphs=st.integers(1, 2),
    nodes=st.sampled_from([1, 7, 31]),
    dim=st.sampled_from([1, 7, 33]),
    groups=st.lists(st.lists(st.integers(0, 7), min_size=1, max_size=3, unique=True), min_size=2, max_size=4),
    density=st.sampled_from([0, 0.02, 0.2, 1]),
    half=st.booleans(),
)
def test_it_is_its_updates_in_turn(target, graphs, nodes, dim, groups, density, half):
    torch.manual_seed(0)
    edges = random_edges(graphs, nodes, density).to(target.device)
    inputs = hop_inputs(edges, dim, groups, torch.float16 if half else torch.float32, target.device)
    options, upstream = {"backend": target.name, "negative_slope": 0.3}, torch.randn_like(inputs[0])
    in_turn = partial(parity.in_turn, [parity.bind_update(edges, group, **options) for group in groups])
    op = parity.bind_hop(edges, groups, **options)
    expected = parity.results(in_turn, inputs, upstream)
    exact = {} if target.device.type == "cuda" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(parity.results(op, inputs, upstream), expected, **exact)
    torch.testing.assert_close(op(*inputs), expected[0], **exact)


def test_odd_sizes_and_more_receivers_than_a_tile(target):
    check_hop(target, random_edges(1, 37, 0.1), 7, [(1,), (0, 1, 5), (1,)])


def test_the_same_bits_on_every_run_and_the_inputs_stay(target, dtype):
    graphs, count, dim = (1, 17, 9) if target.interpreted else (target.graphs(16), 110, 300)
    edges = random_edges(graphs, count, 0.03).to(target.device)
    inputs = hop_inputs(edges, dim, PAPER, dtype, target.device)
    op, upstream = parity.bind_hop(edges, PAPER, backend=target.name), torch.randn_like(inputs[0])
    before = [tensor.clone() for tensor in (*inputs, upstream)]
    first, second = ([op(*inputs), *parity.results(op, inputs, upstream)] for _ in range(2))
    assert all(map(torch.equal, first, second)) and all(map(torch.equal, (*inputs, upstream), before))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("density", "garbage"), [(0.05, torch.nan), (1, torch.nan), (1, -torch.inf)])
def test_a_row_with_no_edge_reaches_nothing(target, dtype, density, garbage):
    check_padding(target, random_edges(1, 17, density), garbage, dtype)


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, 3e38])
def test_a_row_with_no_edge_reaches_nothing_in_the_reference(garbage):
    check_padding(Target("reference", torch.device("cpu")), random_edges(2, 17, 0.3), garbage)


def test_a_shared_projection_sums_its_gradients(target):
    edges = random_edges(1, 9, 0.2).to(target.device)
    nodes, score, proj = hop_inputs(edges, 5, PAPER[:1], device=target.device)

    def op(backend, nodes, proj):
        return hop_update(nodes, edges, [score] * 2, [proj] * 2, groups=PAPER[:2], backend=backend)

    found = (parity.results(partial(op, name), (nodes, proj), nodes) for name in (target.name, "reference"))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("groups", "message"), [((), "at least one"), (PAPER, "got 3, 2 and 2"), ((0, 1), "a sequence of bit")]
)
def test_groups_must_match_the_weights(groups, message):
    edges = random_edges(1, 3, 0.5)
    with pytest.raises(ValueError, match=message):
        parity.bind_hop(edges, groups)(*hop_inputs(edges, 4, PAPER[:2]))


def test_the_module_refuses_updates_that_cannot_be_one_op():
    hop = HopUpdate({"a": GroupUpdate(4, (0,)), "b": GroupUpdate(4, (1,), negative_slope=0.1)})
    with pytest.raises(ValueError, match="one slope"):
        hop(torch.zeros(1, 3, 4), random_edges(1, 3, 0.5))
