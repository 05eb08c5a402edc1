"""The benchmarks' own correctness. Nothing here is timed against a target."""

import pickle

import numpy as np
import pytest
import torch

from amgn_kernels import parity, unpack_edges
from amgn_kernels.__main__ import main
from amgn_kernels.bench import contest, graphs, precompile
from amgn_kernels.bench.baselines import COMPILED
from amgn_kernels.bench.chart import draw
from amgn_kernels.bench.quick import REHEARSAL
from amgn_kernels.bench.table import contest_table
from amgn_kernels.bench.timing import DEVICE, interleave
from amgn_kernels.bench.workloads import Attention, BenchCase, EdgeList, Hop
from bench import report


def statistics(edges):
    links = unpack_edges(edges, range(6)).sum((2, 3)).float().mean(0).tolist()
    return links + [
        unpack_edges(edges, group).any(1).any(-1).sum(1).float().mean().item() for group in graphs.GROUPS
    ]


def test_generated_graphs_match_the_real_ones(real_data):
    generated, real = statistics(graphs.generate(1000)), statistics(graphs.load(real_data / "graphs_256.npz"))
    assert generated[:6] == pytest.approx(real[:6], rel=0.2)
    assert generated[6:] == pytest.approx(real[6:], rel=0.05)


@pytest.mark.parametrize("nodes", [16, 110, 512])
def test_the_generator_is_seeded(nodes):
    edges = graphs.generate(3, nodes)
    assert edges.shape == (3, nodes, nodes) and edges.flatten(1).any(1).all()
    assert torch.equal(edges, graphs.generate(3, nodes)) and not torch.equal(
        edges, graphs.generate(3, nodes, seed=1)
    )


def test_saved_graphs_must_be_a_bitmask(tmp_path):
    np.savez(tmp_path / "graphs.npz", edges=np.zeros((2, 3, 3)))
    with pytest.raises(ValueError, match="uint8"):
        graphs.load(tmp_path / "graphs.npz")


@pytest.mark.parametrize("workload", [Hop, Attention, EdgeList])
@pytest.mark.parametrize("density", ["real", "1.0"])
def test_the_baselines_compute_the_op_in_each_form(workload, density):
    work = workload(BenchCase(graphs=2, nodes=16, dim=8, density=density, dtype="float32"))
    forms = [
        make for name, forms in work.baselines().items() if name not in COMPILED for make in forms.values()
    ]
    assert len(forms) >= (2 if workload is EdgeList else 3)
    for make in forms:
        parity.require(work.errors(make, fused=False))


def test_a_wrong_baseline_is_not_timed_and_a_wrong_backend_stops_the_run(monkeypatch):
    work = Attention(BenchCase(graphs=1, nodes=16, dim=8, dtype="float32"))
    monkeypatch.setattr(contest, "fused_backends", lambda dtype, op: ["reference"])
    monkeypatch.setattr("amgn_kernels.bench.baselines.SLOPE", 0.3)
    rows = contest.compete(work, budget=0, without=COMPILED)
    assert {(row["ms"], row["note"]) for row in rows if row["contender"] not in ("reference", "no-op")} == {
        (None, "differs from the reference")
    }
    monkeypatch.setattr(work, "fused", lambda backend: work.baselines()["dense"][""])
    with pytest.raises(AssertionError, match="differs from the reference"):
        contest.compete(work, budget=0, without=COMPILED)


def test_the_command_times_every_op_and_fuse_and_draws_them(tmp_path, capsys, monkeypatch):
    pytest.importorskip("torch_geometric")
    monkeypatch.setattr(contest, "BACKENDS", ["triton" if DEVICE.type == "cuda" else "cpp"])
    main(["bench", "--rehearse", "--no-compile", "--results", str(tmp_path)])
    for suite in ("hop", "attention", "graph_attention"):
        timed = {row["contender"] for row in report._read(tmp_path / f"{suite}.csv") if row["ms"]}
        assert {contest.BACKENDS[0], "sdpa", "no-op"} <= timed
    layers = report._read(tmp_path / "fuse.csv")
    assert len({row["layer"] for row in layers}) == 3 and not any(row["declined"] for row in layers)
    assert "Geometric mean" in capsys.readouterr().out
    assert (tmp_path / "amgn-bench.png").read_bytes().startswith(b"\x89PNG")


def test_eager_and_graph_times_stand_side_by_side():
    times = {"triton": 4, "dense": 12, "triton+graph": 1, "dense+graph": 2, "no-op": 3}
    rows = [
        {"contender": name, "pass": way, "ms": ms} for way in contest.PASSES for name, ms in times.items()
    ]
    lines = [line.split(" | ")[:5] for line in contest_table(rows).splitlines()[2:]]
    assert lines[1:] == [["| dense", "12", "3.00", "2", "2.00"], ["| no-op", "3", "0.75", "", ""]]
    (panel,) = draw({"hop": rows}, [], "").axes
    assert [bar.get_width() for bar in panel.patches] == [4, 12, 3, 1, 2]


def test_jobs_can_go_to_other_processes_and_their_errors_come_back(tmp_path):
    jobs = [*precompile.baseline_jobs(REHEARSAL, None), *precompile.triton_jobs(REHEARSAL)]
    assert len(pickle.loads(pickle.dumps(jobs))) == 3 * 2 * (len(COMPILED) + 1)
    with pytest.raises(FileNotFoundError):
        precompile.side_by_side([(tmp_path / "missing").read_text])


def test_contenders_take_turns(monkeypatch):
    monkeypatch.setattr("amgn_kernels.bench.timing._SAMPLE_SECONDS", 0)
    order = []
    assert list(interleave({name: lambda name=name: order.append(name) for name in "ab"}, budget=0)) == [
        "a",
        "b",
    ]
    assert order == ["a", "b"] * 5


def test_the_results_page_is_current(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["report", "--docs", str(tmp_path)])
    report.main()
    assert (tmp_path / "README.md").read_text() == (report.ROOT / "bench/results/README.md").read_text()


def test_the_fuse_example_trains_both_forms_to_the_same_outputs(capsys):
    from bench import fuse_example

    fuse_example.main(steps=2, questions=2, nodes=20, dim=8)
    lines = dict(line.split(": ") for line in capsys.readouterr().out.splitlines() if ": " in line)
    assert 0 < float(lines["largest difference in outputs"]) < 1e-4
