"""The kernel backend that docs/extending.md points to."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

from amgn_kernels import BackendUnavailable, backends, doctor, graph_attention, parity, register_backend
from tests.kernels.cases import Target, check_attention, check_hop
from tests.kernels.fuse_cases import assert_same
from tests.kernels.graph_cases import SCORES, check_graph, random_edge_index


@pytest.fixture
def wide(monkeypatch):
    monkeypatch.setattr(backends, "_registered", {})
    runpy.run_path(str(Path(__file__).with_name("wide_backend.py")))
    yield backends.load("wide")
    backends.BACKENDS.remove("wide")
    backends.load.cache_clear()
    backends.kernels.cache_clear()


@pytest.mark.parametrize("normalize", ["receiver", "sender"])
@pytest.mark.parametrize("planes", [(), (3,)])
def test_its_attention_is_right(wide, normalize, planes):
    inputs = *torch.randn(2, 2, 2, 3, 9), torch.randn(2, 2, *planes, 9, 5)
    edges = torch.randint(8, (2, 9, 9), dtype=torch.uint8)
    parity.require(parity.compare_attention("wide", *inputs, edges, normalize=normalize, dropout=0.3))


def test_a_hop_runs_on_it_and_doctor_notices_when_it_is_wrong(wide, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "BACKENDS", backends.BACKENDS[-2:-1])
    monkeypatch.setattr(doctor, "DTYPES", [torch.float32])
    assert doctor.report() and "wide       ok" in capsys.readouterr().out
    forward = wide.attention_forward
    monkeypatch.setattr(wide, "attention_forward", lambda *arguments: forward(*arguments).mul_(1.01))
    inputs = [torch.randn(shape) for shape in ((1, 5, 4), (1, 2, 4), (4, 4))]
    check = parity.HopParityCheck(torch.ones(1, 5, 5, dtype=torch.uint8), [(0,)], inputs)
    assert not check(partial(parity.bind_hop, backend="wide"))[0].ok
    assert not doctor.report()


def test_what_it_cannot_do_is_refused(wide):
    for name in ("wide", "cpp", "auto"):
        with pytest.raises(ValueError, match="already"):
            register_backend(name, wide)
    with pytest.raises(TypeError, match="attention_forward"):
        register_backend("other", object())


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("shared", [False, True])
def test_its_graph_attention_is_right(wide, score, shared):
    options = {"terms": "by features", "extras": True, "dropout": 0.3, "self_loops": "replace"}
    check_graph(Target("wide", "cpu"), random_edge_index(6, 5, 20), 6, 5, score, shared=shared, **options)


def test_it_gets_only_edges_that_are_in_range(wide):
    x = torch.ones(1, 1, 1)
    with pytest.raises(IndexError, match="receivers in edge_index"):
        graph_attention(x, x, x, torch.tensor([[0], [1]]), backend="wide")


def test_a_fused_layer_runs_on_it(wide):
    layer = pytest.importorskip("torch_geometric").nn.GATv2Conv(4, 3, heads=2)
    assert_same(layer, Target("wide", "cpu"), torch.randn(6, 4), random_edge_index(6, 6, 20))


def test_it_may_serve_only_some_ops(wide, monkeypatch):
    x, edges = torch.ones(1, 1, 1), torch.ones(1, 5, 5, dtype=torch.uint8)
    with monkeypatch.context() as patch:
        patch.delattr(type(wide), "graph_forward")
        with pytest.raises(BackendUnavailable, match="wide backend has no graph_attention"):
            graph_attention(x, x, x, torch.zeros(2, 1, dtype=torch.long), backend="wide")
    backends.kernels.cache_clear()
    monkeypatch.delattr(type(wide), "attention_forward")
    check_hop(Target("wide", "cpu"), edges, 4, [(0,), (0, 1)])
    with pytest.raises(BackendUnavailable, match="wide backend has no relation_attention"):
        check_attention(Target("wide", "cpu"), edges, 1, 1, 4)
