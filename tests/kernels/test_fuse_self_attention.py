import copy
import json

import pytest
import torch

from amgn_kernels import fuse
from bench.kernels.pair_layers import DFGNAttention, GATSelfAttention
from tests.kernels.cases import Target
from tests.kernels.fuse_cases import assert_same, calls

LAYERS = {"dfgn": (DFGNAttention, 2), "hgn": (GATSelfAttention, 8)}
projects = pytest.mark.parametrize("project", LAYERS)


def call(layer, x, adj, mask, query):
    if isinstance(layer, DFGNAttention):
        return layer(x, adj, None, adj_mask=mask, query_vec=query)
    return layer(x, adj, mask, query)


def check_recorded(project, folder, backend, device, dtype):
    record = json.loads((folder / "layers" / f"{project}.json").read_text())
    state = {key: torch.tensor(value, dtype=dtype) for key, value in record.pop("state_dict").items()}
    data = {key: torch.tensor(value, dtype=dtype, device=device) for key, value in record.items()}
    kind, types = LAYERS[project]
    layer = fuse(kind(6, 4, 5, types).to(device, dtype), backend=backend)
    layer.load_state_dict(state)
    x = data["input_state"].requires_grad_()
    out = call(layer, x, data["adj"], data["mask"], data["query_vec"])
    found = out, *torch.autograd.grad(out, x, data["grad_output"])
    tolerance = 100 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, (data["output"], data["grad_input"]), rtol=tolerance, atol=tolerance)
    assert calls(layer) == [(1, 0)]


@projects
def test_the_projects_own_results_in_float32(project, real_data, target):
    check_recorded(project, real_data, target.name, target.device, torch.float32)


@projects
def test_the_projects_own_results_in_float64(project, real_data):
    check_recorded(project, real_data, "reference", "cpu", torch.float64)


@projects
@pytest.mark.parametrize(
    ("dropout", "gated", "masked"), [(0, True, True), (0.3, True, False), (0, False, True)]
)
def test_outputs_and_all_gradients_match_the_pair_form(target, project, dropout, gated, masked):
    kind, types = LAYERS[project]
    plain = kind(6, 4, 5, types, dropout).to(target.device)
    plain.q_attn = gated
    fused = fuse(copy.deepcopy(plain), backend=target.name)
    adj = (torch.randint(types + 1, (2, 11, 11)) * (torch.rand(2, 11, 1) < 0.8)).float().to(target.device)
    x, mask, query = (
        torch.rand(s, device=target.device).requires_grad_() for s in [(2, 11, 6), (2, 11, 1), (2, 5)]
    )
    found = []
    for layer in (plain, fused):
        torch.manual_seed(1)
        out = call(layer, x, adj, mask if masked else None, query)
        found.append(
            (
                out,
                torch.autograd.grad(
                    out.sin().sum(), [x, mask, query, *layer.parameters()], allow_unused=True
                ),
            )
        )
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert list(fused.state_dict()) == list(plain.state_dict()) and calls(fused) == [(1, 0)]


def test_a_changed_copy_of_the_layer_is_left_alone(caplog):
    class Changed(GATSelfAttention):
        def attend(self, x, adj, mask, query):
            return super().attend(x, adj.mT, mask, query)

    state = torch.get_rng_state
    layer = Changed(6, 4, 5, 2)
    before = state()
    assert type(fuse(layer)) is Changed and "something other than" in caplog.text
    assert torch.equal(state(), before)


def test_an_unknown_edge_type_runs_the_original_code():
    layer = GATSelfAttention(6, 4, 5, 2)
    inputs = torch.randn(1, 5, 6), torch.randint(4, (1, 5, 5)).float(), None, torch.randn(1, 5)
    expected = layer(*inputs)
    assert inputs[1].max() == 3 and torch.equal(fuse(layer)(*inputs), expected)
    assert calls(layer) == [(0, 1)]


@projects
def test_it_stays_fused_as_one_compiled_graph(project):
    torch.compiler.reset()
    kind, types = LAYERS[project]
    masks = [None] * (project == "dfgn") + [torch.rand(2, 5, 1)]
    inputs = torch.randn(2, 5, 6), torch.randint(types + 1, (2, 5, 5)), *masks, torch.randn(2, 5)
    assert_same(kind(6, 4, 5, types), Target("cpp", torch.device("cpu")), *inputs, compiler="aot_eager")
