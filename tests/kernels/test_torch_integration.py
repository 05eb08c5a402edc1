"""Autocast, opcheck, torch.compile and the modules."""

import pytest
import torch

from amgn_kernels import GroupUpdate, HopUpdate, RelationAttention, parity
from amgn_kernels.ops.hop.op import forward_op
from amgn_kernels.ops.relation_attention.arguments import Options
from amgn_kernels.ops.relation_attention.op import attention_op
from amgn_kernels.runtime import fallback
from amgn_kernels.runtime.torch_private import COMPILER_TRACES
from tests.kernels.cases import attention_inputs, hop_inputs, random_edges, update_inputs

pytestmark = pytest.mark.parametrize("backend_name", ["cpp", "triton", "cuda"])


@pytest.fixture(autouse=True)
def _poisoned_buffers():
    """Tracing must see torch's own new_empty."""


def test_autocast_computes_in_its_dtype_and_keeps_gradients_in_float32(target):
    nodes, edges, score, proj = update_inputs(random_edges(2, 17, 0.1), 33, 2, device=target.device)
    op, upstream = parity.bind_update(edges, (0, 1), backend=target.name), torch.randn_like(nodes).half()
    with torch.autocast(target.device.type, torch.float16):
        out, *grads = parity.results(op, (nodes, score, proj), upstream)
    expected, *expected_grads = parity.results(op, [t.half() for t in (nodes, score, proj)], upstream)
    assert out.dtype == torch.float16 and torch.equal(out, expected)
    for grad, want in zip(grads, expected_grads, strict=True):
        torch.testing.assert_close(grad, want.float(), rtol=1e-2, atol=1e-2)


def test_float_weights_follow_half_nodes(target):
    nodes, edges, score, proj = update_inputs(random_edges(2, 17, 0.1), 33, 2, device=target.device)
    op = parity.bind_update(edges, (0, 1), backend=target.name)
    assert torch.equal(op(nodes.half(), score, proj), op(nodes.half(), score.half(), proj.half()))


def test_opcheck(target, monkeypatch):
    # What the hop saves is unspecified in rows that have no edge, and opcheck compares it all.
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    edges = random_edges(2, 7, 0.2)
    *inputs, on_device = attention_inputs(edges, 2, 2, 7, True, device=target.device)
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    seed, options = torch.tensor(5, device=target.device), Options((0, 1), 0.2, True, 0.25)
    reports = [torch.library.opcheck(attention_op, (*leaves, on_device, seed, *options, target.name))]
    nodes, *weights = (t.requires_grad_() for t in hop_inputs(edges, 7, [(0, 1), (3,)], device=target.device))
    inputs = nodes, on_device, weights[::2], weights[1::2], [0, 1, 3], 0.2, target.name, True
    reports.append(torch.library.opcheck(forward_op, inputs))
    assert {outcome for report in reports for outcome in report.values()} == {"SUCCESS"}


class Both(torch.nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.hop = HopUpdate(
            {"a": GroupUpdate(7, (0, 1), backend=backend), "b": GroupUpdate(7, (2,), backend=backend)}
        )
        self.update = GroupUpdate(7, (0, 1), backend=backend)
        self.attend = RelationAttention(
            7, 5, heads=2, num_relations=3, per_relation_values=True, backend=backend
        )

    def forward(self, nodes, edges):
        return self.attend(self.update(self.hop(nodes * 2, edges), edges), edges).sin()


@pytest.mark.xdist_group("inductor")
def test_compiles_as_one_graph_for_changing_sizes(target):
    torch.compiler.reset()
    model = Both("auto" if target.name == "cpp" else target.name).to(target.device)
    stands_in = target.name != "cpp" and target.device.type == "cpu"
    compiled = torch.compile(
        model, fullgraph=COMPILER_TRACES, backend="aot_eager" if stands_in else "inductor"
    )
    for graphs, count in ((2, 7), (3, 9)):
        nodes, edges, _, _ = update_inputs(random_edges(graphs, count, 0.2), 7, 2, device=target.device)
        found = []
        for run in (compiled, model):
            out = run(nodes.requires_grad_(), edges)
            found.append((out, torch.autograd.grad(out.sum(), [nodes, *model.parameters()])))
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("as_operator", [False, True])
def test_a_second_derivative_takes_the_reference_and_says_so(target, as_operator, caplog, monkeypatch):
    monkeypatch.setattr("amgn_kernels.ops.hop.op.is_traced", lambda tensor: as_operator)
    fallback._warn.cache_clear()
    edges, groups = random_edges(1, 7, 0.2).to(target.device), [(0, 1), (2,)]
    leaves = [tensor.requires_grad_() for tensor in hop_inputs(edges, 7, groups, device=target.device)]
    found = []
    for backend in (target.name, "reference"):
        out = parity.bind_hop(edges, groups, backend=backend)(*leaves)
        grads = torch.autograd.grad(out.sum(), leaves, create_graph=True)
        found.append(torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert all(grad.any() for grad in found[0]) and len(caplog.messages) == 1
    assert "hop_update runs its slow reference" in caplog.text


@pytest.mark.parametrize("per_relation", [False, True])
def test_the_modules_weights_explain_their_outputs(target, per_relation):
    nodes, edges, _, _ = update_inputs(random_edges(2, 7, 0.2), 7, 2, device=target.device)
    update = GroupUpdate(7, (4, 2), backend=target.name).to(target.device)
    aggregated = update.attention_weights(nodes, edges).sum(1) @ nodes
    torch.testing.assert_close(update(nodes, edges), nodes + (aggregated @ update.proj_weight.T).relu())

    options = {"heads": 2, "num_relations": 3, "per_relation_values": per_relation, "dropout": 0.5}
    attend = RelationAttention(7, 5, **options, backend=target.name).to(target.device).eval()
    values = torch.einsum("bni,rhdi->bhrnd", nodes, attend.value_weight)
    expected = (attend.attention_weights(nodes, edges) @ values).sum(2).transpose(1, 2).flatten(2)
    torch.testing.assert_close(attend(nodes, edges), expected)
    assert not torch.allclose(attend.train()(nodes, edges), expected)
