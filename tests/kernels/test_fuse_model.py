"""What `fuse` keeps working, what it says, and its companions."""

import copy
import inspect
import io
import logging
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from amgn_kernels import NotCovered, adapters, fuse, fusion_report, register_adapter, unfuse
from amgn_kernels.runtime.torch_private import COMPILER_TRACES
from tests.kernels.cases import needs_tracing
from tests.kernels.fuse_cases import calls, outcome
from tests.kernels.graph_cases import random_edge_index

pyg = pytest.importorskip("torch_geometric")
conv = pyg.nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = conv.GATConv(4, 2, heads=2), conv.GATv2Conv(4, 2, heads=2)
        self.third = conv.TransformerConv(4, 3)

    def forward(self, x, edge_index):
        return self.third(self.second(self.first(x, edge_index).tanh(), edge_index).tanh(), edge_index)


@pytest.fixture
def graph():
    return torch.randn(7, 4), random_edge_index(7, 7, 20)


@pytest.fixture
def models():
    plain = Model()
    return plain, fuse(copy.deepcopy(plain))


def second_derivative(model, x, *rest):
    x = x.clone().requires_grad_()
    (grad,) = torch.autograd.grad(model(x, *rest).sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), [x, *model.parameters()], materialize_grads=True)


def forward_mode(model, x, edge_index):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()), edge_index)).tangent


def checkpointed(model, x, edge_index):
    return outcome(model, x, run=lambda x: checkpoint(model, x, edge_index, use_reentrant=False))


def explained(model, x, edge_index):
    torch.manual_seed(0)
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    algorithm = pyg.explain.GNNExplainer(epochs=2)
    return pyg.explain.Explainer(model, algorithm, "model", config, edge_mask_type="object")(
        x, edge_index
    ).edge_mask


def in_inference_mode(model, x, edge_index):
    with torch.inference_mode():
        return model(x.clone(), edge_index.clone())


# Each use, with the reason that it gives if it runs the original code.
USES = {
    "second derivative": (second_derivative, None),
    "batched jacobian": (
        lambda m, x, e: torch.autograd.functional.jacobian(lambda x: m(x, e), x, vectorize=True),
        None,
    ),
    "checkpoint": (checkpointed, None),
    "inference mode": (in_inference_mode, None),
    "jacrev": (lambda m, x, e: torch.func.jacrev(m)(x, e), "torch.func"),
    "vmap": (lambda m, x, e: torch.func.vmap(m, (0, None))(torch.stack([x, -x]), e), "torch.func"),
    "forward mode": (forward_mode, "forward-mode"),
    "export": (lambda m, x, e: torch.export.export(m, (x, e)).module()(-x, e.flip(0)), "exported"),
    "export without dynamo": (
        lambda m, x, e: torch.export.export(m, (x, e), strict=False).module()(-x, e.flip(0)),
        "exported",
    ),
    "trace": (lambda m, x, e: torch.jit.trace(m, (x, e), check_trace=False)(-x, e.flip(0)), "traced"),
    "explainer": (explained, "explained"),
    "float64": (lambda m, x, e: m.double()(x.double(), e), "float64"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", USES)
def test_whatever_worked_still_works(use, models, graph, caplog, request):
    if use == "export" and not COMPILER_TRACES:
        request.applymarker(pytest.mark.xfail(reason="an older torch exports with its compiler by default"))
    (plain, fused), (run, reason) = models, USES[use]
    torch.testing.assert_close(run(fused, *graph), run(plain, *graph), rtol=1e-4, atol=1e-5)
    for layer in fusion_report(fused):
        if reason is None:
            assert layer.fused_calls and not layer.original_calls
        else:
            assert len(layer.reasons) == 1 and reason in layer.reasons[0]
            assert sum(message.startswith(f"{layer.name} (") for message in caplog.messages) == 1


@pytest.mark.filterwarnings("ignore")
def test_torchscript_compiles_the_original_code(graph, caplog):
    class Scriptable(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = conv.TransformerConv(4, 3)

        def forward(self, x, edge_index):
            return self.conv(x, edge_index)

    model = Scriptable()
    expected = model(*graph)
    torch.testing.assert_close(torch.jit.script(fuse(model))(*graph), expected)
    assert "TorchScript" in caplog.text


def test_a_second_derivative_of_a_dense_layer():
    plain, inputs = conv.DenseGATConv(4, 3, heads=2), (torch.randn(2, 6, 4), torch.rand(2, 6, 6) < 0.4)
    fused = fuse(copy.deepcopy(plain))
    torch.testing.assert_close(
        second_derivative(fused, *inputs), second_derivative(plain, *inputs), rtol=1e-4, atol=1e-5
    )
    assert calls(fused) == [(1, 0)]


@needs_tracing
@pytest.mark.xdist_group("inductor")
def test_inductor_compiles_one_graph_for_changing_sizes(models):
    torch.compiler.reset()
    compiled = torch.compile(models[1], fullgraph=COMPILER_TRACES, dynamic=True)
    traced = []
    for nodes, edges in ((7, 20), (11, 35)):
        graph = torch.randn(nodes, 4), random_edge_index(nodes, nodes, edges)
        torch.testing.assert_close(
            outcome(models[1], *graph, run=compiled), outcome(models[0], *graph), rtol=1e-4, atol=1e-5
        )
        traced.append(calls(models[1]))
    assert traced[0] == traced[1] and all(fused and not original for fused, original in traced[0])


def test_a_compiled_call_that_is_not_covered_says_so(graph, caplog):
    torch.compiler.reset()
    layer, x = conv.TransformerConv(4, 3).double(), graph[0].double()
    expected = layer(x, graph[1])
    torch.testing.assert_close(
        torch.compile(fuse(layer), backend="eager", fullgraph=COMPILER_TRACES)(x, graph[1]), expected
    )
    assert [record.message for record in caplog.records if record.name == "amgn_kernels"] == [
        "the model (TransformerConv) ran its original code: no fused backend runs torch.float64 on cpu"
    ]


def test_each_reason_is_told_once_and_counted(graph, caplog):
    layer, (x, edge_index) = conv.TransformerConv(4, 3), graph
    handle = layer.register_message_forward_hook(lambda module, inputs, output: output * 2)
    expected = layer(x, edge_index)
    model = fuse(nn.ModuleDict({"conv": layer}))
    assert torch.equal(layer(x, edge_index), expected) and torch.equal(layer(x, edge_index), expected)
    handle.remove()
    layer(x, edge_index)
    layer(x, pyg.utils.to_torch_coo_tensor(edge_index))
    reasons = "it has message-passing hooks", "edge_index is a sparse matrix, or does not hold integers"
    assert caplog.messages == [
        f"conv (TransformerConv) ran its original code: {reason}" for reason in reasons
    ]
    assert fusion_report(model) == [("conv", "TransformerConv", 1, 3, reasons)]
    assert str(fusion_report(model)).splitlines()[1].split()[:6] == [
        "conv",
        "TransformerConv",
        "1",
        "3",
        "it",
        "has",
    ]


def test_it_says_what_it_fused_and_what_it_left(caplog):
    class Doubled(conv.GATConv):
        def message(self, x_j, alpha):
            return 2 * super().message(x_j, alpha)

    class Reversed(conv.GATv2Conv):
        def propagate(self, edge_index, size=None, **kwargs):
            return super().propagate(edge_index.flip(0), size, **kwargs)

    class Renamed(conv.GATConv):
        pass

    left = {
        "message": Doubled(8, 4),
        "propagate": Reversed(8, 4),
        "Mean": conv.GATConv(8, 4, aggr="mean"),
        "target_to_source": conv.GATConv(8, 4, flow="target_to_source"),
        "f-scaled": conv.RGATConv(8, 4, 3, mod="f-scaled"),
        "no adapter": conv.AGNNConv(),
        "register_adapter": conv.SuperGATConv(8, 4),
        "passes messages": conv.GCNConv(8, 4),
        "it passes messages": conv.GatedGraphConv(8, 1),
        "it passes messages, but": conv.GeneralConv(8, 4),
    }
    model = nn.ModuleList([Renamed(8, 4), conv.GAT(8, 4, 1), *left.values(), nn.MultiheadAttention(8, 2)])
    classes = [type(layer) for layer in left.values()]
    with caplog.at_level(logging.INFO, "amgn_kernels"):
        fuse(model)
    assert caplog.messages[:2] == ["fused 0 (Renamed)", "fused 1.convs.0 (GATConv)"]
    assert all(m.startswith("left") and why in m for why, m in zip(left, caplog.messages[2:], strict=True))
    assert [type(layer) for layer in left.values()] == classes
    report = fusion_report(model)[2:]
    assert all(
        layer.original_calls is None and why in layer.reasons[0]
        for why, layer in zip(left, report, strict=True)
    )


def test_a_fused_model_is_still_the_same_model(graph):
    model, plain = Model(), Model()
    before = list(model.parameters())
    assert fuse(fuse(model)) is model and isinstance(model.first, conv.GATConv) and repr(model) == repr(plain)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert inspect.signature(model.first.forward) == inspect.signature(plain.first.forward)

    plain.load_state_dict(model.state_dict())
    other = fuse(Model())
    other.load_state_dict(plain.state_dict())
    pickled = io.BytesIO()
    torch.save(model, pickled)
    twin = copy.deepcopy(model)
    for same in (model, other, twin, torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        torch.testing.assert_close(same(*graph), plain(*graph))
        assert calls(same) == [(1, 0)] * 3
    twin.third.lin_skip.bias.data += 1
    torch.testing.assert_close(twin(*graph), model(*graph) + 1)


def test_unfuse_leaves_no_trace(models, graph):
    plain, fused = models
    assert unfuse(fused) is fused and type(fused.first) is conv.GATConv
    assert torch.equal(fused(*graph), plain(*graph)) and b"amgn_kernels" not in pickle.dumps(fused)
    assert {layer.reasons for layer in fusion_report(fused)} == {("fuse() has not been called on it",)}


def test_the_manuals_adapter(monkeypatch, graph, caplog):
    monkeypatch.setattr(adapters, "_registered", {})
    manual = (Path(__file__).parents[2] / "docs/fusing.md").read_text()
    example = {"__name__": "manual"}
    exec(
        next(
            code for code in re.findall(r"```python\n(.*?)```", manual, re.S) if "register_adapter(" in code
        ),
        example,
    )
    plain = example["CosineAttention"](4)
    fused = fuse(copy.deepcopy(plain))
    torch.testing.assert_close(outcome(fused, *graph), outcome(plain, *graph))
    weights = torch.rand(20)
    assert torch.equal(fused(*graph, weights), plain(*graph, weights)) and calls(fused) == [(1, 1)]

    class Changed(type(plain)):
        def forward(self, x, edge_index):
            return -type(plain).forward(self, x, edge_index)

    class Wrapped(type(plain)):
        def forward(self, x, edge_index):
            return -super().forward(x, edge_index)

    wrapped = fuse(Wrapped(4))
    wrapped.load_state_dict(plain.state_dict())
    torch.testing.assert_close(wrapped(*graph), -plain(*graph))
    assert calls(wrapped) == [(1, 0)]
    assert type(fuse(Changed(4))) is Changed and "it has its own forward()" in caplog.text


def test_a_registered_adapter_comes_before_a_built_in_one(monkeypatch, graph):
    def decline(layer, backend, *args):
        raise NotCovered(f"not on {backend}")

    monkeypatch.setattr(adapters, "_registered", {})
    register_adapter(conv.GATConv, decline)
    layer = fuse(conv.GATConv(4, 2), backend="cpp")
    layer(*graph)
    assert fusion_report(layer)[0].reasons == ("not on cpp",)
    with pytest.raises(TypeError, match="takes a subclass"):
        register_adapter(layer, decline)
