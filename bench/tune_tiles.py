"""Times alternatives to the Triton tile table, one kernel at a time: `python -m bench.tune_tiles`.

Copy the winners into amgn_kernels/backends/triton/tiles.py. The tests then check that they fit every GPU.
"""

import argparse
import itertools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from amgn_kernels import parity
from amgn_kernels.backends.triton.tiles import TILES, Case, Tile
from amgn_kernels.bench.results import write_rows
from amgn_kernels.bench.timing import DEVICE, Run, graphed, interleave
from bench.folders import default_folder
from bench.graphs import generate
from bench.hop import Hop, Point, fused

KERNELS = [name for name in TILES if name.startswith("update")]
POINTS = {
    Case(2, 128): Point(dtype="bfloat16"),
    Case(2, 128, True): Point(graphs=1024, dtype="bfloat16"),
    Case(4, 128): Point(dtype="float32"),
    Case(2, 512): Point(nodes=512, dtype="bfloat16"),
}
Job = tuple[str, Case, Point, Tile]


def neighbours(tile: Tile, kernel: str) -> Iterator[Tile]:
    """The tile itself, and those that differ from it in one setting."""
    yield tile
    for field in ("rows", "depth", "outputs"):
        size = getattr(tile, field)
        yield from (tile._replace(**{field: other}) for other in (size // 2, size * 2) if 16 <= other <= 128)
    yield tile._replace(warps=12 - tile.warps)
    yield from (tile._replace(stages=stages) for stages in (tile.stages - 1, tile.stages + 1) if stages)
    if kernel == "update_forward":
        yield tile._replace(resident=not tile.resident)


def grid(tile: Tile, kernel: str) -> Iterator[Tile]:
    yield tile
    depths = [tile.depth] if kernel == "update_backward_senders" else [64, 128]
    residents = [False, True] if kernel == "update_forward" else [False]
    yield from itertools.starmap(
        Tile, itertools.product([16, 32, 64], depths, [32, 64, 128], [4, 8], [3], residents)
    )


@cache
def _hop(point: Point) -> Hop:
    return Hop(point, generate(min(point.graphs, 256), point.nodes))


def _using(job: Job) -> Any:
    """A context, or a decorator, that puts the job's tile in the table."""
    kernel, case, _, tile = job
    return mock.patch.dict(TILES[kernel], {case: tile})


def _compile(job: Job) -> None:
    # Just enough graphs to reach the same entry of the table.
    hop = _hop(replace(job[2], graphs=min(job[2].graphs, 160)))
    with _using(job), suppress(OutOfResources):  # _prepare reports it.
        for backward in (False, True):
            hop.runner(hop.bind(fused("triton")), backward=backward)()


def _prepare(job: Job, pool: Any) -> tuple[Run, float] | None:
    """A hop under this tile, and its parity error. None if the tile does not fit the GPU."""
    kernel, _, point, tile = job
    hop = _hop(point)
    ops = hop.bind(fused("triton"))
    run = _using(job)(hop.runner(ops, backward=kernel != "update_forward"))
    try:
        error = parity.require(_using(job)(hop.errors)(ops))
        return graphed(run, pool) if pool else run, error
    except OutOfResources as reason:
        print(f"  {tile} does not fit: {reason.name}")
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", action="store_true", help="a wide search of the paper's shape in bfloat16")
    parser.add_argument("--rehearse", action="store_true", help="a tiny run, for Triton's interpreter")
    parser.add_argument("--results", type=Path, default=default_folder())
    args = parser.parse_args()
    points = dict(itertools.islice(POINTS.items(), 2 if args.grid else None))
    if args.rehearse:
        points = {Case(4, 128): Point(graphs=1, nodes=16, dim=16, dtype="float32")}
    elif DEVICE.type != "cuda":
        parser.error("this needs a GPU")
    search = grid if args.grid else neighbours
    groups = [
        [(kernel, case, point, tile) for tile in dict.fromkeys(search(TILES[kernel][case], kernel))]
        for case, point in points.items()
        for kernel in KERNELS
    ]
    if args.rehearse:
        groups = [jobs[:2] for jobs in groups]
    else:  # Fill Triton's disk cache on all cores.
        with ProcessPoolExecutor(min(os.cpu_count() or 1, 16), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(_compile, itertools.chain(*groups)))

    rows = []
    for jobs in groups:
        kernel, _, point, current = jobs[0]
        memory = torch.cuda.graph_pool_handle() if DEVICE.type == "cuda" else None
        ready = {job[3]: prepared for job in jobs if (prepared := _prepare(job, memory))}
        timings = interleave({str(tile): run for tile, (run, _) in ready.items()}, budget=0.5)
        ranked = sorted(ready, key=lambda tile: timings[str(tile)].ms)
        print(f"{kernel} at {point}: now {timings[str(current)].ms:.4f} ms a hop")
        for tile in ranked[:3]:
            print(f"  {timings[str(tile)].ms:.4f} ms  {tile}", flush=True)
        rows += [
            {"kernel": kernel, "point": point, **tile._asdict(), "in_use": tile == current}
            | {**timings[str(tile)]._asdict(), "error": ready[tile][1]}
            for tile in ranked
        ]
        write_rows(args.results / "tiles.csv", rows)
        del ready
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
