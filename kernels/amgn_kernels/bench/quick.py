"""The quick micro-benchmarks: the cases that they time, and `python -m amgn_kernels bench`."""

import importlib.util
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from amgn_kernels.bench import layer_graphs
from amgn_kernels.bench.baselines import COMPILED
from amgn_kernels.bench.contest import Row, compete, fused_backends
from amgn_kernels.bench.graphs import generate
from amgn_kernels.bench.layer_cases import WIDTHS, measure, original_and_fused, pyg_arguments, pyg_layer
from amgn_kernels.bench.precompile import baseline_jobs, side_by_side, triton_jobs
from amgn_kernels.bench.results import Results, hardware
from amgn_kernels.bench.table import contest_table, fuse_table
from amgn_kernels.bench.timing import DEVICE
from amgn_kernels.bench.workloads import WORKLOADS, BenchCase

PAPER = BenchCase()
LARGE = replace(PAPER, graphs=1024)
# CUDA's embedding_bag has no backward in bfloat16, so the sparse baseline gets a case in float16.
_OTHERS = [LARGE, replace(PAPER, dtype="float16")] if DEVICE.type == "cuda" else [replace(PAPER, graphs=1)]
QUICK = [
    *(("hop", case) for case in (PAPER, *_OTHERS)),
    *((suite, replace(PAPER, dim=256)) for suite in ("attention", "graph_attention")),
]
REHEARSAL = [(suite, BenchCase(graphs=1, nodes=16, dim=16)) for suite in WORKLOADS]
CHART = "amgn-bench.png"

_LAYERS = ("GATConv", "GATv2Conv", "TransformerConv")
_LAYER_GRAPHS = ("hubs",) * (DEVICE.type == "cuda") + ("knowledge", "molecules", "citations", "25 nodes")
_HEADLINE_SECONDS, _SECONDS, _LAYER_SECONDS = 3.0, 1.5, 0.3


def _fused_layer(name: str, rehearse: bool, budget: float) -> list[Row]:
    """One of PyG's layers before and after `fuse`, with backward, on a new `edge_index` for every call."""
    graphs, rows = layer_graphs.standard(generate(1)), []
    forms = original_and_fused(pyg_layer(name, *WIDTHS["narrow" if rehearse else "wide"], 0))
    for title in _LAYER_GRAPHS[-1:] if rehearse else _LAYER_GRAPHS:
        if arguments := pyg_arguments(forms["eager"].module, graphs[title]):
            timed = measure(forms, arguments, "with backward", budget, as_graph=True)
            rows += [{"layer": name, "graph": title, **row} for row in timed]
    return rows


def run(
    graphs: Tensor | None, folder: Path | None, *, headline: bool, compiled: bool, rehearse: bool
) -> None:
    """Print a table for each case as soon as it is timed, and then draw them all.

    Args:
        graphs: (B, N, N) uint8, in place of generated ones.
        folder: Where to write the rows as CSV, and the chart, which otherwise goes to the working directory.
        headline: Only the first hop.
        compiled: Give that hop the baselines that compile too. They would take minutes for every other case.
        rehearse: Tiny sizes.
    """
    results, contests, layers = Results(folder) if folder else None, {}, []
    cases = (REHEARSAL if rehearse else QUICK)[: 1 if headline else None]
    print(f"{hardware()}. Ratios above 1 are slower than the fused op.", flush=True)
    with_fuse = not headline and importlib.util.find_spec("torch_geometric") is not None
    jobs = baseline_jobs(cases[:1] * compiled, graphs)
    if DEVICE.type == "cuda" and not headline:
        jobs += triton_jobs(cases) + [
            partial(_fused_layer, name, rehearse, 0) for name in _LAYERS * with_fuse
        ]
    side_by_side(jobs)
    for number, (suite, case) in enumerate(cases):
        torch.manual_seed(0)
        work = WORKLOADS[suite](case, graphs)
        print(f"\n{suite} at {case}, graphs: {work.source}", flush=True)
        if not fused_backends(work.dtype, work.op):
            print("No backend here has kernels for it.")
            continue
        budget = 0 if rehearse else _SECONDS if number else _HEADLINE_SECONDS
        rows = compete(work, budget=budget, without=() if compiled and not number else COMPILED)
        contests[f"{suite} at {case}"] = rows
        print(contest_table(rows, align=True), flush=True)
        if results:
            for row in rows:
                results.add(suite, **row)

    if not headline:
        print("\nfuse, with backward", flush=True)
        if not with_fuse:
            print("PyG is not installed.")
        else:
            budget = 0 if rehearse else _LAYER_SECONDS
            layers = [row for name in _LAYERS for row in _fused_layer(name, rehearse, budget)]
            print(fuse_table(layers, align=True), flush=True)
            if results:
                for row in layers:
                    results.add("fuse", **row)

    if importlib.util.find_spec("matplotlib") is None:
        print("\nWith matplotlib installed, this also draws a chart.")
        return
    from amgn_kernels.bench.chart import draw

    path = (folder or Path()) / CHART
    draw(contests, layers, hardware()).savefig(path, dpi=80)
    print(f"\nThe chart is in {path}")
