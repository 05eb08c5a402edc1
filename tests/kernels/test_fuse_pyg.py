"""PyG's layers, fused, against the same layers in float64."""

import copy

import pytest
import torch
from hypothesis import strategies as st

from amgn_kernels import fuse
from amgn_kernels.adapters import rgat
from tests.kernels.cases import Target, examples, needs_tracing
from tests.kernels.fuse_cases import assert_same, calls, outcome, randomize
from tests.kernels.graph_cases import main_targets, random_edge_index

pyg = pytest.importorskip("torch_geometric")
conv = pyg.nn

CPP = Target("cpp", torch.device("cpu"))

_heads = {"heads": st.integers(1, 4), "concat": st.booleans(), "bias": st.booleans()}
_slope = {"negative_slope": st.sampled_from([0.2, 0.01])}
_edges = {"edge_dim": st.sampled_from([None, 1, 3, 40])}
_loops = {
    "add_self_loops": st.booleans(),
    "residual": st.booleans(),
    "fill_value": st.sampled_from(["mean", "max", "add", 0.5, torch.tensor([2.0])]),
}
OPTIONS = {
    "GATConv": _heads | _slope | _edges | _loops,
    "GATv2Conv": _heads | _slope | _edges | _loops | {"share_weights": st.booleans()},
    "TransformerConv": _heads | _edges | {"beta": st.booleans(), "root_weight": st.booleans()},
}
edge_list_layers = pytest.mark.parametrize("name", [*OPTIONS, "RGATConv"])


def random_features(edge_dim, edges):
    return None if edge_dim is None else torch.randn(edges, edge_dim) / edge_dim**0.5


def layer_and_call(name, nodes=9, edges=30, in_channels=8, **options):
    """A layer, and a dict of arguments for it."""
    call = {"x": torch.randn(nodes, 8), "edge_index": random_edge_index(nodes, nodes, edges)}
    if options.get("edge_dim"):
        call["edge_attr"] = torch.randn(edges, abs(options["edge_dim"]))
    if name == "RGATConv":
        options, call = options | {"num_relations": 3}, call | {"edge_type": torch.randint(3, (edges,))}
    return getattr(conv, name)(in_channels, 4, **options), call


@main_targets
@pytest.mark.parametrize("name", OPTIONS)
def test_random_options_and_graphs(target, name):
    flags = st.sampled_from([None, True, False])

    @examples(target, st.fixed_dictionaries(OPTIONS[name]), st.sampled_from(["one", "pair", "sizes"]), flags)
    def check(options, nodes, weights):
        senders, receivers = 9, 9 if nodes == "one" else 6
        widths = (8, 5) if nodes == "sizes" and not options.get("share_weights") else (8, 8)
        x = (
            torch.randn(senders, 8)
            if nodes == "one"
            else (torch.randn(senders, 8), torch.randn(receivers, widths[1]))
        )
        layer = getattr(conv, name)(widths if nodes == "sizes" else 8, 3, **options)
        edge_index, edge_attr = (
            random_edge_index(senders, receivers, 30),
            random_features(options["edge_dim"], 30),
        )
        assert_same(layer, target, x, edge_index, edge_attr, return_attention_weights=weights)


@main_targets
def test_random_rgat_options_and_graphs(target, monkeypatch):
    options = (
        _heads
        | _slope
        | _edges
        | {"attention_mechanism": st.sampled_from(["across-relation", "within-relation"])}
    )
    multiplicative = {"attention_mode": "multiplicative-self-attention"}
    modes = st.sampled_from([{}, multiplicative, multiplicative | {"dim": 2}])
    decompositions = st.sampled_from([{}, {"num_bases": 2}, {"num_blocks": 2}])

    @examples(
        target,
        st.fixed_dictionaries(options),
        modes,
        decompositions,
        st.sampled_from([3, 38, 200]),
        st.booleans(),
        st.sampled_from([None, True, False]),
    )
    def check(options, mode, decomposition, relations, skips_unused, weights):
        monkeypatch.setattr(rgat, "skips_unused", lambda *_: skips_unused)
        layer = conv.RGATConv(4, 2, relations, **options, **mode, **decomposition)
        edges = (
            random_edge_index(6, 6, 30),
            torch.randint(relations, (30,)),
            random_features(options["edge_dim"], 30),
        )
        assert_same(layer, target, torch.randn(6, 4), *edges, return_attention_weights=weights)


@main_targets
def test_random_dense_gat_options_and_graphs(target):
    @examples(
        target,
        st.fixed_dictionaries(_heads | _slope),
        st.sampled_from(["batch", "one adj", "one"]),
        st.booleans(),
        st.booleans(),
    )
    def check(options, form, masked, add_loop):
        graphs = 1 if form == "one" else 2
        x, adj = torch.randn(graphs, 7, 8), torch.randint(-1, 2, (graphs, 7, 7))
        adj[..., 3] = 1  # Without any edge or loop, a node's result is NaN in PyG.
        x, adj = x[0] if form == "one" else x, adj if form == "batch" else adj[0]
        mask = torch.rand(graphs, 7) < 0.7 if masked else None
        assert_same(conv.DenseGATConv(8, 3, **options), target, x, adj, mask, add_loop=add_loop)


def test_dense_gat_past_512_nodes():
    assert_same(conv.DenseGATConv(4, 3, heads=2), CPP, torch.randn(2, 520, 4), torch.rand(2, 520, 520) < 0.01)


@pytest.mark.parametrize("heads", [1, 4])
def test_dense_gat_declines_where_its_own_products_are_faster(heads):
    layer, x, adj = conv.DenseGATConv(4, 3, heads=heads), torch.randn(1, 40, 4), torch.ones(1, 40, 40)
    expected = layer(x, adj)
    torch.testing.assert_close(fuse(layer)(x, adj), expected)
    assert calls(layer) == [(0, 1) if heads == 1 else (1, 0)]


@needs_tracing
def test_compiled_rgat_declines_a_graph_whose_pairs_would_outgrow_the_original():
    torch.compiler.reset()
    layer, call = layer_and_call("RGATConv", nodes=6000, edges=10)
    expected = layer(**call)
    torch.testing.assert_close(fuse(layer)(**call), expected)
    torch.testing.assert_close(torch.compile(layer, backend="eager")(**call), expected)
    assert calls(layer) == [(1, 1)]


@edge_list_layers
@pytest.mark.parametrize(("nodes", "edges"), [(1, 0), (5, 0), (1, 3), (3000, 9000)])
def test_tiny_and_large_graphs(name, nodes, edges):
    layer, call = layer_and_call(name, nodes, edges, heads=2)
    if nodes < 3000:
        return assert_same(layer, CPP, **call)
    # Sums this long round differently, so they are compared as a whole.
    expected = outcome(copy.deepcopy(layer), **call)
    found = outcome(fuse(layer), **call)
    assert calls(layer) == [(1, 0)]
    for got, want in zip([found[0], *found[1]], [expected[0], *expected[1]], strict=True):
        assert got is want is None or (got - want).norm() < 1e-4 * want.norm().clamp(min=1)


@pytest.mark.parametrize("size", [None, (9, 6)])
@pytest.mark.parametrize("with_target", [False, True])
def test_gat_takes_a_size_and_no_receivers_features(size, with_target):
    x = torch.randn(9, 8), torch.randn(6, 8) if with_target else None
    assert_same(conv.GATConv((8, 8), 4, residual=True), CPP, x, random_edge_index(9, 6, 30), size=size)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "RGATConv"])
def test_one_feature_for_each_edge_may_be_a_vector(name):
    layer, call = layer_and_call(name, edge_dim=1)
    assert_same(layer, CPP, **call | {"edge_attr": torch.randn(30)})


def test_gat_ignores_edge_features_without_an_edge_dim():
    layer, call = layer_and_call("GATConv")
    assert_same(layer, CPP, **call, edge_attr=torch.randn(30, 2))


@edge_list_layers
def test_pygs_own_edge_index_class(name):
    layer, call = layer_and_call(name, edge_dim=2)
    call["edge_index"] = pyg.EdgeIndex(call["edge_index"], sparse_size=(9, 9))
    expected = layer(**call), layer(**call, return_attention_weights=True)
    fuse(layer)
    torch.testing.assert_close((layer(**call), layer(**call, return_attention_weights=True)), expected)
    assert calls(layer) == [(2, 0)]


@pytest.mark.parametrize("name", OPTIONS)
def test_lazy_sizes_start_from_the_same_weights(name):
    found = []
    for prepare in (lambda layer: layer, fuse):
        torch.manual_seed(0)
        layer, call = layer_and_call(name, in_channels=(-1, -1), edge_dim=-1, heads=2)
        found.append([prepare(layer)(**call), layer(**call), layer.state_dict()])
    torch.testing.assert_close(*found)
    assert calls(layer) == [(2, 0)]


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("fuse_first", [False, True])
def test_to_hetero(name, fuse_first):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = getattr(conv, name)((-1, -1), 4, **{"add_self_loops": False} if "GAT" in name else {})

        def forward(self, x, edge_index):
            return self.conv(x, edge_index).relu()

    x = {"a": torch.randn(5, 3), "b": torch.randn(7, 6)}
    edges = {(s, "to", r): random_edge_index(len(x[s]), len(x[r]), 12) for s, r in ("ab", "ba", "aa")}
    found = []
    for prepare in (lambda model: model, fuse):
        torch.manual_seed(0)
        model = conv.to_hetero(prepare(Model()) if fuse_first else Model(), (list(x), list(edges)))
        found.append((model if fuse_first else prepare(model))(x, edges))
    torch.testing.assert_close(*found)
    assert calls(model) == [(1, 0)] * 3


@edge_list_layers
def test_hooks_on_a_layers_projections_still_run(name):
    layer, call = layer_and_call(name, edge_dim=2)
    for module in layer.modules():
        if isinstance(module, conv.Linear):
            module.register_forward_hook(lambda module, inputs, output: output.tanh())
    assert_same(layer, CPP, **call)


@edge_list_layers
def test_autocast_gives_the_originals_dtype(name):
    layer, call = layer_and_call(name, edge_dim=2, heads=2)
    with torch.autocast("cpu", torch.bfloat16):
        expected = randomize(layer)(**call)
        out = fuse(layer)(**call)
    torch.testing.assert_close(out, expected, rtol=0.05, atol=0.1)
    out.sum().backward()
    assert calls(layer) == [(1, 0)] and layer.lin_edge.weight.grad.dtype == torch.float32


@edge_list_layers
def test_dropout_matches_in_distribution(name):
    layer, call = layer_and_call(name, dropout=0.4)
    copies = 3000
    call = {key: torch.cat([value] * copies) for key, value in call.items() if key != "edge_index"} | {
        "edge_index": (call["edge_index"][:, None] + 9 * torch.arange(copies)[:, None]).flatten(1)
    }
    theirs = torch.std_mean(layer(**call).view(copies, -1), 0)
    ours = torch.std_mean(fuse(layer)(**call).view(copies, -1), 0)
    assert theirs[0].max() > 0.1 and calls(layer) == [(1, 0)]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.08 * theirs[0].max().item())


def test_gat_returns_the_weights_that_it_used_after_dropout():
    layer, call = layer_and_call("GATConv", dropout=0.5, bias=False)
    out, ((sender, receiver), weights) = fuse(layer)(**call, return_attention_weights=True)
    assert (weights == 0).any()
    torch.testing.assert_close(
        out, torch.zeros_like(out).index_add(0, receiver, weights * layer.lin(call["x"])[sender])
    )


@pytest.mark.parametrize("name", ["GATConv", "RGATConv"])
@pytest.mark.parametrize("skips_unused", [False, True])
def test_a_bad_index_is_an_error(name, skips_unused, monkeypatch):
    monkeypatch.setattr(rgat, "skips_unused", lambda *_: skips_unused)
    layer, call = layer_and_call(name, edges=4)
    faults = [("edge_index", (end, 1), bad) for end in (0, 1) for bad in (-1, 9)]
    for key, place, bad in faults + [("edge_type", 1, bad) for bad in (-1, 3)] * (name == "RGATConv"):
        wrong = call[key].clone()
        wrong[place] = bad
        with pytest.raises((IndexError, RuntimeError)):
            fuse(layer)(**call | {key: wrong})


@pytest.mark.parametrize(
    ("name", "backend_name"), [*((name, "cpp") for name in (*OPTIONS, "RGATConv")), ("GATv2Conv", "triton")]
)
def test_it_stays_fused_as_one_compiled_graph(target, name):
    torch.compiler.reset()
    layer, call = layer_and_call(name, heads=2, edge_dim=2)
    assert_same(layer, target, **call, compiler="aot_eager")


def test_dense_gat_stays_fused_as_one_compiled_graph():
    for nodes in (7, 520):
        torch.compiler.reset()
        x, adj = torch.randn(1, nodes, 4), torch.rand(1, nodes, nodes) < 4 / nodes
        assert_same(conv.DenseGATConv(4, 3, heads=2), CPP, x, adj, compiler="aot_eager")
