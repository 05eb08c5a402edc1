import copy
import inspect
import io
import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from amgn_kernels import fuse
from amgn_kernels.adapters import pyg as adapter

conv = pytest.importorskip("torch_geometric.nn")


@pytest.fixture
def fused_calls(monkeypatch):
    """The backend of each call that reached the fused op."""
    calls, real = [], adapter.relation_attention
    monkeypatch.setattr(
        adapter, "relation_attention", lambda *a, **k: calls.append(k["backend"]) or real(*a, **k)
    )
    return calls


def batch(sizes=(9, 1, 11), relations=3, features=8):
    """Shuffled edges of several graphs, with self loops, isolated nodes, and pairs of several types."""
    linked = torch.stack(
        [torch.block_diag(*(torch.rand(n, n) < 0.15 for n in sizes)) for _ in range(relations)]
    )
    linked[0, 0, 0] = True
    found = linked.nonzero()
    kind, *ends = found[torch.randperm(len(found))].unbind(1)
    return torch.randn(sum(sizes), features), torch.stack(ends), kind


def outcome(layer, x, *args, **kwargs):
    x = x.clone().requires_grad_()
    out = layer(x, *args, **kwargs)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    return out, torch.autograd.grad(out, [x, *layer.parameters()], upstream, allow_unused=True)


def assert_same(layer, backend, *inputs, **kwargs):
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_(std=0.4)
    fused = fuse(copy.deepcopy(layer), backend=backend)
    # Measured against float64, since PyG's own float32 sums change order from run to run on a GPU.
    expected = outcome(copy.deepcopy(layer).double(), inputs[0].double(), *inputs[1:], **kwargs)
    torch.testing.assert_close(
        outcome(fused, *inputs, **kwargs), expected, rtol=1e-4, atol=1e-4, check_dtype=False
    )


common = {
    "heads": st.integers(1, 3),
    "concat": st.booleans(),
    "bias": st.booleans(),
    "negative_slope": st.sampled_from([0.2, 0.01]),
}
gat_options = st.fixed_dictionaries(
    common
    | {
        "add_self_loops": st.booleans(),
        "residual": st.booleans(),
        "in_channels": st.sampled_from([8, (8, 8)]),
    }
)
decompositions = st.sampled_from([{}, {"num_bases": 2}, {"num_blocks": 2}])


@settings(max_examples=6)
@given(seed=st.integers(0, 1000), options=gat_options)
def test_gat_matches_pyg(target, fused_calls, seed, options):
    torch.manual_seed(seed)
    fused_calls.clear()
    x, edge_index, _ = (tensor.to(target.device) for tensor in batch(relations=1))
    assert_same(conv.GATConv(out_channels=4, **options).to(target.device), target.name, x, edge_index)
    assert fused_calls == [target.name]


@settings(max_examples=6)
@given(seed=st.integers(0, 1000), options=st.fixed_dictionaries(common), decomposition=decompositions)
def test_rgat_matches_pyg(target, fused_calls, seed, options, decomposition):
    torch.manual_seed(seed)
    fused_calls.clear()
    layer = conv.RGATConv(8, 4, num_relations=4, **options, **decomposition).to(target.device)
    assert_same(layer, target.name, *(tensor.to(target.device) for tensor in batch()))
    assert fused_calls == [target.name]


def test_both_layers_on_the_cuda_source(cuda_on_host, fused_calls):
    x, edge_index, kind = batch((5, 4), relations=2)
    assert_same(conv.GATConv(8, 4), "cuda", x, edge_index[:, kind == 0])
    assert_same(conv.RGATConv(8, 4, 2), "cuda", x, edge_index, kind)
    assert fused_calls == ["cuda"] * 2


def test_many_small_graphs_run_fused(fused_calls):
    x, edge_index, _ = batch([30] * 40, relations=1)
    assert_same(conv.GATConv(8, 4), "auto", x, edge_index)
    assert fused_calls == ["auto"]


@pytest.mark.parametrize("case", ["duplicate", "huge", "no edges", "edge features", "size", "hook", "sparse"])
def test_a_call_that_is_not_covered_runs_the_original_code(case, fused_calls, caplog):
    x, edge_index, _ = batch(relations=1)
    layer, kwargs = conv.GATConv(8, 4, edge_dim=2 if case == "edge features" else None), {}
    if case == "duplicate":
        edge_index = torch.cat([edge_index, torch.tensor([[1, 1], [2, 2]])], 1)
    elif case == "huge":
        x, edge_index = torch.randn(600, 8), torch.stack([torch.arange(599), torch.arange(1, 600)])
    elif case == "no edges":
        edge_index = edge_index[:, :0]
    elif case == "hook":
        layer.register_message_forward_hook(lambda module, inputs, output: output * 2)
    elif case == "sparse":
        ones = torch.ones(edge_index.shape[1])
        edge_index = torch.sparse_coo_tensor(
            edge_index, ones, (len(x), len(x)), check_invariants=True
        ).coalesce()
    elif case == "size":
        kwargs = {"size": (len(x), len(x))}
    else:
        kwargs = {"edge_attr": torch.ones(edge_index.shape[1], 2, dtype=torch.float32)}
    with caplog.at_level(logging.DEBUG, "amgn_kernels"):
        expected = layer(x, edge_index, **kwargs)
        assert torch.equal(fuse(layer)(x, edge_index, **kwargs), expected)
    assert fused_calls == [] and "ran its own code" in caplog.text


def test_bipartite_input_and_attention_weights_run_the_original_code(fused_calls):
    x, edge_index, kind = batch()
    gat, rgat = conv.GATConv((8, 8), 4), conv.RGATConv(8, 4, 3)

    def run():
        return gat((x, x * 2), edge_index), rgat(x, edge_index, kind, return_attention_weights=False)

    expected = run()
    fuse(torch.nn.ModuleList([gat, rgat]))
    torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    assert fused_calls == []


def test_it_logs_what_it_swapped_and_what_it_left(caplog):
    class Doubled(conv.GATConv):
        def message(self, x_j, alpha):
            return 2 * super().message(x_j, alpha)

    left = {
        "message": Doubled(8, 4),
        "mean": conv.GATConv(8, 4, aggr="mean"),
        "target_to_source": conv.GATConv(8, 4, flow="target_to_source"),
        "within-relation": conv.RGATConv(8, 4, 3, attention_mechanism="within-relation"),
        "f-scaled": conv.RGATConv(8, 4, 3, mod="f-scaled"),
        "9 relations": conv.RGATConv(8, 4, 9),
    }
    classes = [type(layer) for layer in left.values()]
    with caplog.at_level(logging.INFO, "amgn_kernels"):
        fuse(torch.nn.ModuleList([conv.GATConv(8, 4), *left.values()]))
    assert caplog.messages[0] == "fused 0 (GATConv)"
    assert all(m.startswith("left") and why in m for why, m in zip(left, caplog.messages[1:], strict=True))
    assert [type(layer) for layer in left.values()] == classes


@pytest.mark.parametrize("relational", [False, True])
def test_a_fused_layer_is_still_the_same_layer(relational, fused_calls):
    def make():
        return conv.RGATConv(8, 4, 3, heads=2) if relational else conv.GATConv(8, 4, heads=2)

    inputs = batch() if relational else batch(relations=1)[:2]
    layer, plain = make(), make()
    before = list(layer.parameters())
    assert fuse(fuse(layer)) is layer and isinstance(layer, type(plain)) and repr(layer) == repr(plain)
    assert all(a is b for a, b in zip(before, layer.parameters(), strict=True))
    assert inspect.signature(layer.forward) == inspect.signature(plain.forward)

    plain.load_state_dict(layer.state_dict())
    other = fuse(make())
    other.load_state_dict(plain.state_dict())
    pickled = io.BytesIO()
    torch.save(layer, pickled)
    twin = copy.deepcopy(layer)
    for same in (layer, other, twin, torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        torch.testing.assert_close(same(*inputs), plain(*inputs))
    assert len(fused_calls) == 4
    twin.bias.data += 1
    torch.testing.assert_close(twin(*inputs), layer(*inputs) + 1)


def test_lazy_layers_and_autocast(fused_calls):
    x, edge_index, _ = batch(relations=1)
    layer, plain = fuse(conv.GATConv(-1, 4, bias=False)), conv.GATConv(8, 4, bias=False)
    layer(x, edge_index)
    plain.load_state_dict(layer.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(x, edge_index), plain(x, edge_index), rtol=0.02, atol=0.02)
    assert len(fused_calls) == 2


@pytest.mark.parametrize("relational", [False, True])
def test_dropout_matches_in_distribution(relational):
    x, edge_index, kind = batch((8,), relations=1)
    copies = 4000
    inputs = [x.repeat(copies, 1), torch.cat([edge_index + 8 * c for c in range(copies)], 1)]
    inputs += [kind.repeat(copies)] * relational
    layer = conv.RGATConv(8, 4, 1, dropout=0.4) if relational else conv.GATConv(8, 4, dropout=0.4)
    theirs = torch.std_mean(layer(*inputs).view(copies, 8, 4), 0)
    ours = torch.std_mean(fuse(layer)(*inputs).view(copies, 8, 4), 0)
    assert theirs[0].max() > 0.1
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.07 * theirs[0].max().item())
