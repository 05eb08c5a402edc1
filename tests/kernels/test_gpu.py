"""What only a real GPU shows."""

import pytest
import torch

from amgn_kernels import backend_for, parity, relation_attention
from tests.kernels.cases import attention_inputs, hop_inputs, needs_gpu, random_edges

pytestmark = [needs_gpu, pytest.mark.parametrize("backend", ["triton", "cuda"])]


@pytest.fixture(params=["hop", "hop of many graphs", "attention"])
def work(request, backend):
    """The inputs, and a function that runs forward and backward on them."""
    edges = random_edges(160 if "many" in request.param else 4, 110, 0.03).cuda()
    if request.param != "attention":
        groups = (0, 1), (2, 3), (4, 5)
        inputs = hop_inputs(edges, 300, groups, torch.bfloat16, "cuda")
        op, upstream = parity.bind_hop(edges, groups, backend=backend), inputs[0].clone()
    else:
        inputs = attention_inputs(edges, 2, 3, 70, False, torch.bfloat16, "cuda")[:3]
        op, upstream = lambda *leaves: relation_attention(*leaves, edges, backend=backend), inputs[2].clone()
    parity.results(op, inputs, upstream)
    return inputs, lambda: parity.results(op, inputs, upstream)


def test_a_cuda_graph_replays_on_new_inputs(work):
    inputs, run = work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    inputs[0].normal_()
    graph.replay()
    assert all(map(torch.equal, captured, run()))


def test_it_runs_on_the_current_stream(work):
    inputs, run = work
    expected, saved = run(), inputs[0].clone()
    inputs[0].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # On any other stream, the kernels would read the zeros.
        inputs[0].copy_(saved)
        found = run()
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_it_never_waits_for_the_device(work, request):
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    found = work[1]()
    with pytest.raises(RuntimeError, match="synchroniz"):
        found[0].sum().item()


def test_auto_takes_triton_and_then_the_fallback(backend, monkeypatch, request):
    from amgn_kernels import backends

    request.addfinalizer(backends._choose.cache_clear)
    backends._choose.cache_clear()
    if backend == "cuda":
        monkeypatch.setattr(backends.load("triton"), "refusal", lambda device, dtype: "not today")
    assert backend_for("cuda", torch.bfloat16) == backend
