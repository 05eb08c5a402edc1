"""The layers of knowledge graphs and heterogeneous graphs, fused, against the same layers in float64."""

import copy
import pickle
import sys

import pytest
import torch
from hypothesis import strategies as st

from amgn_kernels import fuse, fusion_report, unfuse
from amgn_kernels.adapters import hetero, rgcn
from tests.kernels.cases import Target, examples
from tests.kernels.fuse_cases import assert_same, calls, outcome, randomize
from tests.kernels.graph_cases import main_targets, random_edge_index

pyg = pytest.importorskip("torch_geometric")
layers = pytest.importorskip("bench.kernels.relational_layers")
conv, Relational = pyg.nn, layers.GeneralizedRelationalConv

CPP = Target("cpp", torch.device("cpu"))
KINDS = ["a", "b", "c"]
LINKS = [("a", "r", "b"), ("b", "s", "a"), ("a", "t", "a"), ("c", "u", "a")]
rgcns = pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv"])


def typed_edges(senders, receivers, edges, types):
    return random_edge_index(senders, receivers, edges), torch.randint(types, (edges,))


def hetero_call(sizes=(5, 4, 3), links=LINKS, edges=9, widths=(8, 8, 8)):
    nodes = dict(zip(KINDS, sizes, strict=True))
    x_dict = {kind: torch.randn(nodes[kind], width) for kind, width in zip(KINDS, widths, strict=True)}
    return x_dict, {link: random_edge_index(nodes[link[0]], nodes[link[2]], edges) for link in links}


def relational_call(nodes=7, edges=25, dim=4, batch=2):
    x, boundary = torch.randn(2, batch, nodes, dim).relu()  # Zeros make messages tie.
    return x, torch.randn(batch, dim), boundary, *typed_edges(nodes, nodes, edges, 3), (nodes, nodes)


def assert_runs_the_original(layer, reason, *args):
    fused = fuse(copy.deepcopy(randomize(layer)))
    torch.testing.assert_close(outcome(fused, *args), outcome(layer, *args), rtol=0, atol=0)
    (report,) = fusion_report(fused)
    assert report.fused_calls == 0 and reason in report.reasons[0]


@main_targets
@rgcns
@pytest.mark.parametrize("only_used_pairs", [False, True])
def test_rgcn(target, name, only_used_pairs, monkeypatch):
    monkeypatch.setattr(rgcn, "skips_unused", lambda *_: only_used_pairs)
    options = {"aggr": st.sampled_from(["mean", "add"]), "root_weight": st.booleans(), "bias": st.booleans()}
    forms = st.sampled_from([{}, {"num_bases": 2}, {"num_blocks": 2}])

    @examples(
        target,
        st.integers(1, 9),
        st.integers(1, 60),
        st.integers(1, 7),
        st.booleans(),
        forms,
        st.fixed_dictionaries(options),
    )
    def _(nodes, edges, types, bipartite, form, options):
        layer = getattr(conv, name)((4, 2) if bipartite else 4, 6, types, **form, **options)
        x = (torch.randn(nodes, 4), torch.randn(3, 2)) if bipartite else torch.randn(nodes, 4)
        # RGCNConv sums into the default dtype, so its float64 form is float64 by promotion.
        assert_same(layer, target, x, *typed_edges(nodes, 3 if bipartite else nodes, edges, types))


@rgcns
@pytest.mark.parametrize("options", [{}, {"num_bases": 2, "aggr": "add", "root_weight": False}])
def test_rgcn_without_features(name, options):
    assert_same(getattr(conv, name)(7, 5, 3, **options), CPP, None, *typed_edges(7, 7, 40, 3))


def test_what_rgcn_does_in_its_own_way_is_left_to_it(monkeypatch):
    x, (edge_index, edge_type) = torch.randn(5, 4), typed_edges(5, 5, 20, 3)
    assert_runs_the_original(conv.RGCNConv(4, 4, 3, aggr="max"), "MaxAggregation", x, edge_index, edge_type)
    assert_runs_the_original(conv.RGCNConv(4, 4, 2, num_blocks=2), "out of range", x, edge_index, edge_type)
    monkeypatch.setattr(pyg.typing, "WITH_SEGMM", True)
    monkeypatch.setattr(pyg.backend, "use_segment_matmul_heuristic", lambda **_: False)
    assert_runs_the_original(conv.RGCNConv(4, 4, 3), "pyg-lib", x, edge_index, edge_type)


@main_targets
@pytest.mark.parametrize("name", ["HGTConv", "HANConv"])
@pytest.mark.parametrize("few_values", [0, hetero._FEW_VALUES])
def test_heterogeneous_layers(target, name, few_values, monkeypatch):
    monkeypatch.setattr(hetero, "_FEW_VALUES", few_values)
    present = st.lists(st.booleans(), min_size=4, max_size=4).filter(any)

    @examples(
        target,
        st.tuples(*[st.integers(1, 6)] * 3),
        present,
        st.integers(1, 12),
        st.sampled_from([1, 2, 4]),
        st.sampled_from([(8, 8, 8), (3, 8, 5)]),
    )
    def _(sizes, present, edges, heads, widths):
        layer = getattr(conv, name)(dict(zip(KINDS, widths, strict=True)), 8, (KINDS, LINKS), heads=heads)
        links = [link for link, kept in zip(LINKS, present, strict=True) if kept]
        assert_same(layer, target, *hetero_call(sizes, links, edges, widths), *[True] * (name == "HANConv"))


@pytest.mark.parametrize("name", ["HGTConv", "HANConv"])
def test_lazy_sizes_and_a_type_with_no_nodes_or_edges(name):
    x_dict, edge_index_dict = hetero_call()
    x_dict["c"], edge_index_dict[LINKS[3]] = torch.empty(0, 8), torch.empty(2, 0, dtype=torch.long)
    found = []
    for prepare in (fuse, unfuse):
        torch.manual_seed(0)
        layer = prepare(getattr(conv, name)(-1, 8, (KINDS, LINKS), heads=2))
        found.append((layer(*hetero_call()), layer(x_dict, edge_index_dict), calls(layer)))
    torch.testing.assert_close(found[0][:2], found[1][:2])
    assert found[0][2] == [(2, 0)]


@pytest.mark.parametrize("bad", [-1, 4])
def test_han_takes_no_index_for_a_node_of_another_type(bad):
    x_dict, edge_index_dict = hetero_call()
    edge_index_dict[LINKS[1]][0, 0] = bad
    with pytest.raises(RuntimeError, match="out of range"):
        fuse(conv.HANConv(8, 8, (KINDS, LINKS)))(x_dict, edge_index_dict)


def test_hgt_keeps_what_pyg_gives_for_edge_types_out_of_order():
    layer, (x_dict, edge_index_dict) = conv.HGTConv(8, 8, (KINDS, LINKS), 2), hetero_call()
    backwards = dict(reversed(edge_index_dict.items()))
    assert_runs_the_original(layer, "order", x_dict, backwards)


@pytest.mark.parametrize("name", ["RGCNConv", "FastRGCNConv", "HGTConv", "HANConv", "relational"])
class TestEachLayer:
    @pytest.fixture(autouse=True)
    def _poisoned_buffers(self):
        """Tracing must see torch's own new_empty."""

    @pytest.fixture
    def case(self, name):
        if name == "relational":
            return Relational(4, 3), relational_call()
        if "RGCN" in name:
            return getattr(conv, name)(4, 6, 3), (torch.randn(7, 4), *typed_edges(7, 7, 30, 3))
        return getattr(conv, name)(8, 8, (KINDS, LINKS), heads=2), hetero_call()

    def test_it_compiles_as_one_graph(self, case):
        torch.compiler.reset()
        assert_same(case[0], CPP, *case[1], compiler="aot_eager")

    def test_autocast_gives_the_originals_dtypes(self, case):
        layer, call = case
        with torch.autocast("cpu", torch.bfloat16):
            found, expected = fuse(copy.deepcopy(layer))(*call), layer(*call)
        torch.testing.assert_close(found, expected, rtol=0.1, atol=0.1)


@main_targets
@pytest.mark.parametrize(
    ("message", "reduce", "relations"),
    [
        ("distmult", "sum", "own"),
        ("transe", "mean", "query"),
        ("transe", "max", "own"),
        ("distmult", "pna", "query"),
        ("rotate", "mean", "own"),
    ],
)
def test_the_relational_layer_on_its_kernels_path(target, message, reduce, relations):
    assert_same(Relational(4, 3, message, reduce, relations), target, *relational_call())


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_edge_weights_that_need_gradients_keep_pygs_direction(reduce):
    layer, call, weight = Relational(4, 3, reduce=reduce), relational_call(), torch.rand(25)
    assert_same(layer, CPP, *call, weight)
    assert not torch.allclose(layer(*call, weight), layer(*call, weight.requires_grad_()))
    assert_runs_the_original(Relational(4, 3, reduce="max"), "need gradients", *call, weight)


def test_a_model_that_hands_over_its_relations_is_fused_without_its_kernel(monkeypatch):
    model = randomize(layers.BellmanFord(3, dim=4, depth=2))
    call = *typed_edges(7, 7, 25, 3), 7, torch.tensor([0, 3]), torch.tensor([2, 1]), torch.randint(7, (2, 5))
    expected = outcome(model, *call)  # Its layers now hold a tensor with a history.
    monkeypatch.setitem(sys.modules, "bench.kernels.rspmm", None)
    torch.testing.assert_close(outcome(fuse(model), *call), expected, rtol=2e-4, atol=2e-4)
    assert calls(model) == [(1, 0)] * 2


def test_copies_of_a_fused_relational_layer_keep_its_own_propagate():
    layer, call = (
        Relational(4, 3).double(),
        [t.double() if torch.is_tensor(t) and t.is_floating_point() else t for t in relational_call()],
    )
    twin = pickle.loads(pickle.dumps(copy.deepcopy(fuse(copy.deepcopy(layer)))))
    assert torch.equal(twin(*call), layer(*call)) and calls(twin) == [(0, 1)]  # No kernel takes float64.


@pytest.mark.parametrize("method", ["message", "message_and_aggregate"])
def test_a_relational_layer_that_was_changed_on_either_path_is_left(method, monkeypatch):
    def message(self, x_j, table, kind, weight):
        return x_j * table[:, kind]

    def message_and_aggregate(self, edge_index, x, table, start, kind, weight):
        return start

    monkeypatch.setattr(Relational, method, locals()[method])
    assert "computes something other" in fusion_report(fuse(Relational(4, 3)))[0].reasons[0]


class Residual(conv.RGCNConv):
    def forward(self, x, graph):
        return x + super().forward(x.tanh(), *graph)


class Scaled(Residual):
    def forward(self, x, graph, scale=2):
        return scale * super().forward(x, graph)


class Doubled(Relational):
    def forward(self, input, query, boundary, edge_index, edge_type, size):
        return 2 * super().forward(input, query, boundary, edge_index, edge_type, size)


@pytest.mark.parametrize("kind", [Residual, Scaled, Doubled])
def test_a_subclass_that_wraps_super_is_fused_under_its_own_code(kind):
    layer = kind(4, 3) if kind is Doubled else kind(4, 4, 3)
    call = relational_call() if kind is Doubled else (torch.randn(7, 4), typed_edges(7, 7, 30, 3))
    assert_same(layer, CPP, *call)
    twin = pickle.loads(pickle.dumps(fuse(copy.deepcopy(layer))))
    torch.testing.assert_close(twin(*call), layer(*call))
    assert isinstance(twin, kind) and calls(twin) == [(1, 0)] and type(unfuse(twin)) is kind


def test_the_report_names_every_layer_that_passes_messages():
    model = torch.nn.ModuleList(
        [conv.GCNConv(4, 4), conv.GINConv(torch.nn.Linear(4, 4)), conv.DenseSAGEConv(4, 4)]
    )
    report = fusion_report(fuse(model.append(torch.nn.Conv1d(4, 4, 1))))
    assert [row.kind for row in report] == ["GCNConv", "GINConv", "DenseSAGEConv"]
    assert all("no adapter" in row.reasons[0] for row in report)
