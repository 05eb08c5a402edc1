"""GATConvE and pyGAT's layer, fused, against stand-ins that work edge by edge and pair by pair."""

import copy

import pytest
import torch
from torch import nn

from amgn_kernels import fuse
from tests.kernels.cases import Target
from tests.kernels.fuse_cases import assert_same, calls, outcome
from tests.kernels.graph_cases import main_targets, random_edge_index

layers = pytest.importorskip("bench.kernels.reader_layers")

CPP = Target("cpp", torch.device("cpu"))


def conv_e(kind=layers.GATConvE, encoder=None):
    return kind(8, 2, 3, encoder or layers.edge_encoder(8, 2, 3), heads=2)


def conv_e_call(nodes=9, edges=30):
    """There are 16 kinds of edge. With fewer edges and nodes than that, each edge is encoded."""
    types = torch.randint(3, (edges,)), torch.randint(2, (nodes,))
    return torch.randn(nodes, 8), random_edge_index(nodes, nodes, edges), *types, torch.randn(nodes, 8)


@main_targets
@pytest.mark.parametrize(
    ("training", "edges", "weights"), [(True, 30, True), (False, 30, False), (True, 5, False)]
)
def test_conv_e(target, training, edges, weights):
    assert_same(conv_e().train(training), target, *conv_e_call(edges=edges), return_attention_weights=weights)


@pytest.mark.parametrize("norm", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_conv_e_with_other_batch_norms(norm):
    encoder = layers.edge_encoder(8, 2, 3)
    encoder[1] = nn.BatchNorm1d(8, **norm)
    assert_same(conv_e(encoder=encoder), CPP, *conv_e_call())


def test_an_edge_encoder_with_dropout_sees_every_edge():
    layer, call, found = conv_e(encoder=nn.Sequential(nn.Linear(8, 8), nn.Dropout())), conv_e_call(), []
    for model in (copy.deepcopy(layer), fuse(layer)):
        torch.manual_seed(1)
        found.append(outcome(model, *call))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert calls(layer) == [(1, 0)]


def test_layers_that_share_an_encoder_train_alike():
    encoder, found = layers.edge_encoder(8, 2, 3), []
    plain, graphs = (
        nn.ModuleList(conv_e(encoder=encoder) for _ in range(2)),
        [conv_e_call(), conv_e_call(edges=5)],
    )
    for model in (fuse(copy.deepcopy(plain)), plain):
        sum(layer(*graph).sin().sum() for layer in model for graph in graphs[::-1]).backward()
        found.append((model.state_dict(), [parameter.grad for parameter in model.parameters()]))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_the_form_that_returns_the_given_edges_weights():
    class Explaining(layers.GATConvE):
        def forward(
            self, x, edge_index, edge_type, node_type, node_feature_extra, return_attention_weights=True
        ):
            out, (_, weights) = layers.GATConvE.forward(
                self, x, edge_index, edge_type, node_type, node_feature_extra, True
            )
            return (out, weights[: len(edge_type)]) if return_attention_weights else out

    assert_same(conv_e(Explaining), CPP, *conv_e_call())


@pytest.mark.parametrize(("place", "bad"), [(2, 4), (2, -1), (3, 2), (3, -1)])
def test_a_bad_type_is_an_error(place, bad):
    call = conv_e_call()
    call[place][0] = bad
    with pytest.raises((IndexError, RuntimeError)):
        fuse(conv_e())(*call)


def adjacency(nodes):
    """Signed, with a node that has no edge."""
    adj = torch.randint(-2, 3, (nodes, nodes)) * (torch.rand(nodes, nodes) < 8 / nodes)
    adj[1] = 0
    return adj


@main_targets
@pytest.mark.parametrize("concat", [False, True])
def test_pygat(target, concat):
    assert_same(
        layers.GraphAttentionLayer(6, 5, 0.5, 0.1, concat).eval(),
        target,
        h=torch.randn(9, 6),
        adj=adjacency(9),
    )


@pytest.mark.parametrize(("nodes", "expected"), [(9, (0, 1)), (90, (1, 0))])
def test_pygat_declines_only_a_small_graph(nodes, expected):
    layer = fuse(layers.GraphAttentionLayer(6, 5))
    layer(torch.randn(nodes, 6), adjacency(nodes))
    assert calls(layer) == [expected]


def test_pygat_past_512_nodes():
    assert_same(layers.GraphAttentionLayer(6, 5), CPP, torch.randn(600, 6), adjacency(600))


def test_both_stay_fused_as_one_compiled_graph():
    torch.compiler.reset()
    assert_same(conv_e(), CPP, *conv_e_call(), compiler="aot_eager")
    assert_same(layers.GraphAttentionLayer(6, 5), CPP, torch.randn(9, 6), adjacency(9), compiler="aot_eager")


class MeanOfMessages(layers.GATConvE):
    def message(self, sent, factors):
        return super().message(sent, factors / 2)


class NoGradientToScores(layers.GATConvE):
    def message(self, sent, factors):
        return super().message(sent, factors.detach())


class ReversedEdges(layers.GraphAttentionLayer):
    def forward(self, h, adj):
        return layers.GraphAttentionLayer.forward(self, h, adj.T)


class DropsItsInput(layers.GraphAttentionLayer):
    def forward(self, h, adj):
        return layers.GraphAttentionLayer.forward(
            self, nn.functional.dropout(h, self.dropout, self.training), adj
        )


@pytest.mark.parametrize("kind", [MeanOfMessages, NoGradientToScores, ReversedEdges, DropsItsInput])
def test_a_changed_copy_is_left_alone(kind, caplog):
    layer = conv_e(kind) if issubclass(kind, layers.GATConvE) else kind(6, 5, 0.5)
    before = torch.get_rng_state(), copy.deepcopy(layer.state_dict())
    assert type(fuse(layer)) is kind and "something other than" in caplog.text
    torch.testing.assert_close((torch.get_rng_state(), layer.state_dict()), before, rtol=0, atol=0)


def test_the_same_change_around_super_forward_is_kept_and_fused():
    class Reversed(layers.GraphAttentionLayer):
        def forward(self, h, adj):
            self.seen = len(h)
            return super().forward(h, adj.T)

    assert_same(Reversed(6, 5), CPP, torch.randn(9, 6), adjacency(9))
