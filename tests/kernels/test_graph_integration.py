"""graph_attention with the rest of torch, compiled ahead of time, and on a real GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from amgn_kernels import graph_attention, parity
from amgn_kernels.ops.graph_attention.arguments import GraphOptions, Operands
from amgn_kernels.ops.graph_attention.autograd import gradient_targets
from amgn_kernels.ops.graph_attention.operator import attention_op, sort_op
from amgn_kernels.runtime import fallback
from amgn_kernels.runtime.torch_private import COMPILER_TRACES
from tests.kernels.cases import HAS_TRITON, needs_gpu
from tests.kernels.graph_cases import bind, graph_inputs, main_targets, random_edge_index


@pytest.fixture(autouse=True)
def _poisoned_buffers():
    """Tracing must see torch's own new_empty."""


def problem(device, score="gatv2", **options):
    inputs, options = graph_inputs(
        random_edge_index(6, 6, 20), 6, 6, score, terms="by features", extras=True, **options
    )
    return {name: tensor.to(device) for name, tensor in inputs.items()}, options


@main_targets
def test_opcheck(target):
    query, key, weight, table, attr = (
        torch.randn(shape, device=target.device, requires_grad=True)
        for shape in [(5, 4), (6, 4), (2, 2), (3, 4), (25, 3)]
    )
    edge_index = random_edge_index(6, 5, 20).to(target.device)
    operands = Operands(
        query,
        key,
        key.detach().neg().requires_grad_(),
        weight,
        None,
        table,
        None,
        attr,
        seed=edge_index.new_tensor(3),
    )
    reports, packed = [], None
    if target.name == "triton":
        reports.append(torch.library.opcheck(sort_op, (edge_index, 6, 5, 5)))
        packed = sort_op(edge_index, 6, 5, 5)
    options = GraphOptions("gatv2", 2, self_loops="replace", dropout=0.25)
    arguments = *operands, edge_index, packed, *options, gradient_targets(operands), target.name
    reports.append(torch.library.opcheck(attention_op, arguments))
    assert {outcome for report in reports for outcome in report.values()} == {"SUCCESS"}


@main_targets
def test_it_compiles_as_one_graph_for_changing_sizes(target):
    torch.compiler.reset()

    def attend(x, edge_index):
        out, weights = graph_attention(
            x * 2, x, x, edge_index, self_loops="append", return_weights=True, backend=target.name
        )
        return out.sin() + weights.square().sum()

    compiled = torch.compile(
        attend,
        fullgraph=COMPILER_TRACES,
        dynamic=True,
        backend="inductor" if target.device.type == "cuda" else "aot_eager",
    )
    for nodes, edges in ((5, 12), (7, 17)):
        x, edge_index = (
            torch.randn(nodes, 2, 3, device=target.device),
            random_edge_index(nodes, nodes, edges).to(target.device),
        )
        found = [
            parity.results(lambda x, run=run, e=edge_index: run(x, e), [x], x) for run in (compiled, attend)
        ]
        torch.testing.assert_close(*found)


@main_targets
def test_autocast_computes_in_its_dtype_and_keeps_gradients_in_float32(target):
    inputs, options = problem(target.device)
    op, upstream = bind(inputs, options, target.name, target.device), torch.randn(76, device=target.device)
    with torch.autocast(target.device.type, torch.float16):
        out, *grads = parity.results(op, list(inputs.values()), upstream)
    expected = parity.results(op, list(inputs.values()), upstream)
    assert out.dtype == torch.float16
    torch.testing.assert_close([out.float(), *grads], expected, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("shared", [False, True])
def test_second_derivatives_and_transforms_take_the_reference_and_say_so(shared, caplog):
    fallback._warn.cache_clear()
    inputs, options = problem("cpu", dropout=0.3, self_loops="replace", shared=shared)
    found = []
    for backend in ("cpp", "reference"):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs.values()]
        grads = torch.autograd.grad(
            bind(inputs, options, backend)(*leaves).square().sum(), leaves, create_graph=True
        )
        second = torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)
        op = bind(inputs, options | {"dropout": 0.0}, backend)
        found.append((second, torch.func.jacfwd(op)(*inputs.values())))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert len(caplog.messages) == 2 and "second derivatives" in caplog.text and "torch.func" in caplog.text


@pytest.fixture(scope="module")
def compiled():
    if not HAS_TRITON:
        pytest.skip("needs Triton 3.6")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_graph_ahead"]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.xdist_group("graph ahead")
def test_every_kernel_compiles_ahead_of_time(compiled):
    assert {row["arch"] for row in compiled} == {80, 86, 89, 90}
    assert len({row["kernel"] for row in compiled}) == 10
    assert {row["kernel"] for row in compiled if row["asserts"]} == {"copy_indices"}
    # The goal is none, which the next test holds. This keeps today's spills from growing.
    assert [row for row in compiled if row["spilled"] > 8 or row["shared"] > 48 * 1024] == []


@pytest.mark.xdist_group("graph ahead")
@pytest.mark.xfail(raises=AssertionError, reason="some variants of the online-softmax kernels spill 8 bytes")
def test_no_kernel_that_is_compiled_ahead_spills_a_register(compiled):
    assert [(row["arch"], row["kernel"]) for row in compiled if row["spilled"]] == []


@needs_gpu
@pytest.mark.parametrize("terms", ["per edge", "by type", "by features"])
class TestOnAGPU:
    @pytest.fixture
    def work(self, terms):
        """An edge_index with a hub, and a function that runs forward and backward on it."""
        edge_index = random_edge_index(900, 900, 40_000).cuda()
        edge_index[1, ::3] = 1
        inputs, options = graph_inputs(
            edge_index, 900, 900, "gatv2", 4, 32, terms=terms, self_loops="replace"
        )
        leaves = [tensor.cuda() for tensor in inputs.values()]
        op, upstream = bind(inputs, options, "triton", "cuda"), torch.randn(900 * 128, device="cuda")
        parity.results(op, leaves, upstream)
        return edge_index, lambda: parity.results(op, leaves, upstream)

    def test_the_same_bits_on_every_run(self, work):
        assert all(map(torch.equal, work[1](), work[1]()))

    def test_a_cuda_graph_replays_on_new_edges(self, work):
        edge_index, run = work
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = run()
        edge_index.random_(900)
        graph.replay()
        assert all(map(torch.equal, captured, run()))

    @pytest.mark.filterwarnings("ignore:Synchronization debug mode")
    def test_it_never_waits_for_the_device(self, work, request):
        edge_index, run = work
        request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
        edge_index.random_(900)
        torch.cuda.set_sync_debug_mode("error")
        run()  # This call sorts the edges, and the next finds them sorted.
        found = run()
        with pytest.raises(RuntimeError, match="synchroniz"):
            found[0].sum().item()
