"""A layer that `fuse` cannot show to be equal, at the swap or later, runs its own code and says so."""

import copy
import functools
import pickle
from types import MethodType, SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

from amgn_kernels import adapters, fuse, fusion_report, register_adapter, unfuse
from amgn_kernels.ops.projection import op as projection
from amgn_kernels.ops.projection.joined import JoinedProjection
from bench.kernels.pair_layers import DFGNAttention, GATSelfAttention
from tests.kernels.fuse_cases import calls, outcome, randomize
from tests.kernels.graph_cases import main_targets
from tests.kernels.test_fuse_pyg import layer_and_call
from tests.kernels.test_fuse_readers import adjacency, conv_e, conv_e_call

conv = pytest.importorskip("torch_geometric").nn
layers = pytest.importorskip("bench.kernels.reader_layers")


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4)


def pygat_copy(linked=lambda adj: adj > 0, scores=lambda layer, e: e, weights=lambda layer, alpha: alpha):
    class GraphAttentionLayer(layers.GraphAttentionLayer):
        def forward(self, h, adj):
            values = h @ self.W
            receiver, sender = (values @ half for half in self.a.chunk(2))
            e = scores(self, self.leakyrelu(receiver + sender.T))
            alpha = weights(self, torch.where(linked(adj), e, -9e15).softmax(1))
            return F.elu(F.dropout(alpha, self.dropout, self.training) @ values)

    return GraphAttentionLayer(6, 5)


def holding(layer, **attributes):
    for name, value in attributes.items():
        layer.register_buffer(name, value) if torch.is_tensor(value) else setattr(layer, name, value)
    return layer


def top(alpha, k):
    return alpha * (alpha >= alpha.topk(min(k, len(alpha))).values[:, -1:])


class SparseWhenLarge(layers.GraphAttentionLayer):
    def forward(self, h, adj):
        return layers.GraphAttentionLayer.forward(self, h, adj.triu() if len(h) > 1000 else adj)


class SparsePastALimit(layers.GraphAttentionLayer):
    def forward(self, h, adj):
        return layers.GraphAttentionLayer.forward(self, h, adj.triu() if len(h) > self.limit else adj)


class NoGradientToItsInput(layers.GraphAttentionLayer):
    def forward(self, h, adj):
        return layers.GraphAttentionLayer.forward(self, h.detach(), adj)


class SkipsMaskedNodes(DFGNAttention):
    def forward(self, input_state, adj, entity_mask, adj_mask=None, query_vec=None):
        return self.attend(input_state, adj * (entity_mask != 0)[:, None], adj_mask, query_vec)


class HalvesWithoutAMask(GATSelfAttention):
    def attend(self, x, adj, mask, query):
        return super().attend(x, adj, 0.5 if mask is None else mask, query)


class CapsDegrees(layers.GATConvE):
    def message(self, sent, factors):
        return super().message(sent, factors.clamp(max=16))


class KeepsItsFactors(layers.GATConvE):
    def message(self, sent, factors):
        self.factors = factors
        return super().message(sent, factors)


class HalvesWhatItGathers(conv.GATConv):
    def _index_select(self, src, index):
        return super()._index_select(src, index) / 2


def hooked(layer):
    layer.leakyrelu.register_forward_hook(lambda *_: None)
    return layer


OTHER, STORES = "something other than", "stores"
COPIES = {
    **{
        f"adj > {least}": (lambda least=least: pygat_copy(lambda adj: adj > least), OTHER)
        for least in (0.5, 1e-3, 1e-12, -1e-9)
    },
    "adj >= 1": (lambda: pygat_copy(lambda adj: adj >= 1), OTHER),
    "adj below a bound": (lambda: pygat_copy(lambda adj: (adj > 0) & (adj < 1e9)), OTHER),
    "clamped scores": (lambda: pygat_copy(scores=lambda layer, e: e.clamp(max=50)), OTHER),
    "the top 32": (lambda: pygat_copy(weights=lambda layer, alpha: top(alpha, 32)), OTHER),
    "a temperature of one": (
        lambda: holding(pygat_copy(scores=lambda layer, e: e / layer.heat), heat=torch.ones(())),
        OTHER,
    ),
    "a branch on size": (lambda: SparseWhenLarge(6, 5), "number 1000"),
    "a branch on a limit": (lambda: holding(SparsePastALimit(6, 5), limit=500), "number 500"),
    "a detached input": (lambda: NoGradientToItsInput(6, 5), OTHER),
    "a hook": (lambda: hooked(pygat_copy()), "has hooks"),
    "self.attention": (
        lambda: pygat_copy(weights=lambda layer, alpha: setattr(layer, "attention", alpha) or alpha),
        "stores `attention`",
    ),
    "a stale self.attention": (
        lambda: holding(
            pygat_copy(weights=lambda layer, alpha: setattr(layer, "attention", alpha.detach()) or alpha),
            attention=torch.zeros(1),
        ),
        STORES,
    ),
    "a history": (
        lambda: holding(pygat_copy(weights=lambda layer, alpha: layer.seen.append(alpha) or alpha), seen=[]),
        "stores `seen`",
    ),
    "a count": (
        lambda: holding(pygat_copy(scores=lambda layer, e: setattr(layer, "n", layer.n + 1) or e), n=0),
        "stores `n`",
    ),
    "a private method of PyG's": (lambda: HalvesWhatItGathers(4, 2), "its own _index_select()"),
    "masked nodes": (lambda: SkipsMaskedNodes(6, 4, 5, 2), OTHER),
    "no mask": (lambda: HalvesWithoutAMask(6, 4, 5, 2), OTHER),
    "capped degrees": (lambda: conv_e(CapsDegrees), OTHER),
    "kept factors": (lambda: conv_e(KeepsItsFactors), "stores `factors`"),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_changed_copy_is_left_as_it_is(name, caplog):
    make, reason = COPIES[name]
    layer = make()
    kind = type(layer)
    assert (
        type(fuse(layer)) is kind and reason in caplog.text and reason in fusion_report(layer)[0].reasons[0]
    )


def test_a_faithful_copy_is_fused_and_takes_a_weighted_adjacency():
    plain, call = pygat_copy(), (torch.randn(9, 6), torch.rand(9, 9) - 0.3)
    fused = fuse(copy.deepcopy(plain), backend="cpp")
    assert_close(outcome(fused, *call), outcome(plain, *call))
    assert calls(fused) == [(1, 0)]


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def setter(name, value):
    return lambda layer, patch: setattr(layer, name, value)


MESSAGE_PASSING = {
    "flow": setter("flow", "target_to_source"),
    "aggr_module": setter("aggr_module", conv.MeanAggregation()),
    "a hook on aggr_module": lambda layer, patch: layer.aggr_module.register_forward_hook(lambda m, i, o: -o),
    "message on the layer": lambda layer, patch: setattr(layer, "message", doubled(layer.message)),
    "update on the layer": lambda layer, patch: setattr(layer, "update", doubled(layer.update)),
    "propagate on the layer": lambda layer, patch: setattr(
        layer, "propagate", MethodType(lambda self, *a, **k: -type(self).propagate(self, *a, **k), layer)
    ),
    "message on the class": lambda layer, patch: patch_class(layer, patch, "message"),
    "forward on the class": lambda layer, patch: patch_class(layer, patch, "forward"),
}


def patch_class(layer, patch, method):
    kind = getattr(layer, "unfused_class", type(layer))
    patch.setattr(kind, method, doubled(getattr(kind, method)))


def make_layer(name):
    if name == "GATConvE":
        return conv_e(), conv_e_call()
    if name == "pyGAT":
        return layers.GraphAttentionLayer(6, 5), (torch.randn(9, 6), adjacency(9))
    if name == "HGN":
        call = torch.randn(2, 5, 6), torch.randint(3, (2, 5, 5)), None, torch.randn(2, 5)
        return GATSelfAttention(6, 4, 5, 2), call
    layer, call = layer_and_call(name, heads=2)
    return randomize(layer), tuple(call.values())


LATER = [
    *(
        pytest.param(name, change, id=f"{name}-{title}")
        for name in ("GATConv", "GATv2Conv", "TransformerConv", "RGATConv", "GATConvE")
        for title, change in MESSAGE_PASSING.items()
    ),
    pytest.param("RGATConv", setter("mod", "f-scaled"), id="mod"),
    pytest.param("pyGAT", setter("leakyrelu", nn.Tanh()), id="another activation"),
    pytest.param(
        "pyGAT", lambda layer, patch: layer.leakyrelu.register_forward_hook(lambda m, i, o: -o), id="hook"
    ),
    pytest.param("pyGAT", MESSAGE_PASSING["forward on the class"], id="pyGAT-forward"),
    pytest.param("HGN", lambda layer, patch: patch_class(layer, patch, "attend"), id="HGN-attend"),
]


@pytest.mark.parametrize(("name", "change"), LATER)
def test_after_a_change_the_original_code_runs(name, change, caplog):
    plain, call = make_layer(name)
    fused, found = fuse(copy.deepcopy(plain), backend="cpp"), []
    before = fused(*call)
    for layer in (plain, fused):
        with pytest.MonkeyPatch.context() as patch:
            change(layer, patch)
            found.append(layer(*call))
    assert torch.equal(*found) and not torch.allclose(found[0], before, atol=1e-6)
    assert calls(fused) == [(1, 1)] and "ran its original code" in caplog.text


@pytest.mark.parametrize(
    ("name", "attribute", "value"),
    [("GATConv", "flow", "target_to_source"), ("pyGAT", "leakyrelu", nn.Tanh())],
)
def test_a_compiled_layer_notices_a_change_too(name, attribute, value):
    torch.compiler.reset()
    plain, call = make_layer(name)
    fused = fuse(copy.deepcopy(plain), backend="cpp")
    compiled = torch.compile(fused, backend="eager")
    assert_close(compiled(*call), plain(*call))
    for layer in (plain, fused):
        setattr(layer, attribute, value)
    assert_close(compiled(*call), plain(*call))


def test_a_copy_of_a_fused_layer_notices_that_its_class_has_changed(monkeypatch):
    layer, call = make_layer("pyGAT")
    before = fuse(layer, backend="cpp")(*call)
    patch_class(layer, monkeypatch, "forward")
    assert_close(copy.deepcopy(layer)(*call), 2 * before)


def test_a_registered_adapter_gives_way_to_a_method_that_is_replaced_later(monkeypatch):
    class Scaled(nn.Module):
        factor = 2

        def scale(self, x):
            return self.factor * x

        def forward(self, x):
            return self.scale(x)

    monkeypatch.setattr(adapters, "_registered", {})
    register_adapter(Scaled, lambda layer, backend, x: layer.factor * x)
    layer = fuse(Scaled())
    layer.factor = 3
    assert layer(1) == 3
    layer.scale = lambda x: -x
    assert layer(1) == -1 and calls(layer) == [(1, 1)]


class Configured(layers.GraphAttentionLayer):
    def forward(self, h, adj):
        return layers.GraphAttentionLayer.forward(self, h, adj.T if self.config.reverse else adj)


def test_only_what_its_code_reads_counts_as_a_change_and_fuse_checks_it_anew():
    layer = holding(Configured(6, 5), config=SimpleNamespace(reverse=False, rate=1))
    call = torch.randn(9, 6), adjacency(9)
    layer = pickle.loads(pickle.dumps(fuse(layer, backend="cpp")))
    layer.config.rate, layer.label = 2, "first"
    layer(*call)
    layer.dropout = 0.1
    layer(*call)
    assert calls(layer) == [(1, 1)] and "`dropout` changed" in fusion_report(layer)[0].reasons[0]
    fuse(layer, backend="cpp")(*call)
    layer.config.reverse = True
    layer(*call)
    assert calls(layer) == [(1, 1)] and "`config` changed" in fusion_report(layer)[0].reasons[0]


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv", "RGATConv", "DenseGATConv"])
def test_empty_sets_of_nodes_and_edges(name):
    counts, flags = st.sampled_from([0, 2]), st.booleans()
    forms = st.sampled_from(["one", "pair", "none", "none with size"][: 4 if name == "GATConv" else 2])

    @settings(max_examples=40)
    @given(counts, counts, forms, flags, flags, flags)
    def check(senders, receivers, form, concat, loops, edge_features):
        options = {"heads": 2, "concat": concat, "edge_dim": 3 if edge_features else None}
        options |= {"add_self_loops": loops} if name[:3] == "GAT" else {}
        x, target = torch.randn(senders, 4), torch.randn(receivers, 4)
        call = {
            "edge_index": torch.zeros(2, 0, dtype=torch.long),
            "edge_attr": torch.zeros(0, 3) if edge_features else None,
        }
        if name == "DenseGATConv":
            del options["edge_dim"]
            x, call = x.expand(receivers, -1, -1), {"adj": torch.ones(receivers, senders, senders)}
        elif name == "RGATConv":
            options["num_relations"], call["edge_type"] = 2, torch.zeros(0, dtype=torch.long)
        elif form != "one":
            x = x, target if form == "pair" else None
            call |= {"size": (senders, receivers)} if form == "none with size" else {}
        plain = randomize(getattr(conv, name)(4, 3, **options))
        fused = fuse(copy.deepcopy(plain))
        assert_close(outcome(fused, x, **call), outcome(plain, x, **call))
        assert calls(fused) == [(1, 0)]

    check()


@pytest.mark.parametrize(("name", "weight"), [("GATConv", "att_src"), ("pyGAT", "W")])
@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("unfuse_first", [False, True])
def test_weight_norm_comes_and_goes_as_without_fuse(name, weight, fuse_first, unfuse_first):
    plain, call = make_layer(name)
    layer, keys = copy.deepcopy(plain), set(plain.state_dict())
    steps = [lambda: fuse(layer, backend="cpp"), lambda: parametrizations.weight_norm(layer, weight)]
    for step in steps if fuse_first else steps[::-1]:
        step()
    assert_close(layer(*call), plain(*call))
    assert_close(copy.deepcopy(layer)(*call), plain(*call))
    assert calls(layer) == [(1, 0)]
    steps = [lambda: unfuse(layer), lambda: parametrize.remove_parametrizations(layer, weight)]
    first, second = steps if unfuse_first else steps[::-1]
    first()
    assert_close(layer(*call), plain(*call))
    assert calls(layer) == [(0, None) if unfuse_first else (2, 0)]
    assert parametrize.is_parametrized(layer) == unfuse_first
    second()
    assert (
        type(layer) is type(plain)
        and set(layer.state_dict()) == keys
        and set(vars(layer)) == set(vars(plain))
    )
    assert_close(layer(*call), plain(*call))


def test_spectral_norm_takes_its_usual_steps():
    plain, call = make_layer("RGATConv")
    fused = fuse(copy.deepcopy(parametrizations.spectral_norm(plain, "q")))
    assert all(torch.equal(fused(*call), plain(*call)) for _ in range(2)) and calls(fused) == [(0, 2)]


@main_targets
@pytest.mark.parametrize("projector", [None, projection.ProjectionFunction, JoinedProjection])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("TransformerConv", {"edge_dim": 2}),
        ("GATv2Conv", {"residual": True}),
        ("GATConv", {"residual": True}),
    ],
)
def test_a_loss_on_the_weights_alone_reaches_only_what_it_reaches_in_pyg(
    target, name, options, projector, monkeypatch
):
    if projector is projection.ProjectionFunction and target.device.type != "cpu":
        pytest.skip("this is the C++ kernel")
    if projector:
        monkeypatch.setattr(
            projection, "project", lambda x, weights, biases: projector.apply(x, *weights, *biases)
        )
    plain, call = layer_and_call(name, heads=2, **options)
    plain, call = randomize(plain).to(target.device), {key: t.to(target.device) for key, t in call.items()}
    found = []
    for layer in (plain, fused := fuse(copy.deepcopy(plain), backend=target.name)):
        layer(**call, return_attention_weights=True)[1][1].square().sum().backward()
        found.append({key: parameter.grad for key, parameter in layer.named_parameters()})
    assert_close(*found)
    assert (
        calls(fused) == [(1, 0)] and found[1]["lin_value.weight" if name[0] == "T" else "res.weight"] is None
    )


@pytest.mark.parametrize("name", ["GATConv", "GATConvE"])
def test_a_layer_is_fused_again_once_it_has_been_explained(name):
    layer, call = make_layer(name)
    fuse(layer).explain = True
    layer.explain = False
    layer(*call)
    assert "propagate" in vars(layer) and calls(layer) == [(1, 0)]
