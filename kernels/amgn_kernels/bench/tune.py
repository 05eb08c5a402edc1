"""Timing alternatives to each Triton tile, and saving the winners: `python -m amgn_kernels tune`."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from amgn_kernels import parity
from amgn_kernels.backends.triton.tiles import TILES, Table, Tile, TileKey, save_table, table_for, table_path
from amgn_kernels.bench.precompile import process_pool
from amgn_kernels.bench.results import write_rows
from amgn_kernels.bench.timing import DEVICE, Run, graphed, interleave
from amgn_kernels.bench.workloads import Attention, BenchCase, Hop, Workload

CASES = {
    TileKey(2, 128): BenchCase(dtype="bfloat16"),
    TileKey(2, 128, True): BenchCase(graphs=1024, dtype="bfloat16"),
    TileKey(4, 128): BenchCase(dtype="float32"),
    TileKey(2, 512): BenchCase(nodes=512, dtype="bfloat16"),
}
_REHEARSAL = {TileKey(4, 128): BenchCase(graphs=1, nodes=16, dim=16, dtype="float32")}
_MARGIN = 0.98  # A new tile must be this much faster, so that noise does not replace the one in use.


class Job(NamedTuple):
    kernel: str
    key: TileKey
    case: BenchCase
    tile: Tile


def _designs(tile: Tile, kernel: str, key: TileKey) -> Iterator[Tile]:
    """The tile itself, and for the forward pass a start in each other design."""
    yield tile
    if kernel == "forward" and key.max_nodes == 128:
        yield TILES[kernel][TileKey(2, 128, many_graphs=not tile.per_graph)]
        yield Tile(32, 64, 64, 4, 2, resident=True)
        yield Tile(64, 64, 128, 8, 3, per_graph=True)
    if kernel == "forward" and not tile.per_graph:
        yield tile._replace(resident=not tile.resident)


def neighbours(tile: Tile, kernel: str, key: TileKey) -> Iterator[Tile]:
    """The designs, and the tiles that differ from this one in a single setting."""
    yield from _designs(tile, kernel, key)
    for field in ("rows", "depth", "outputs"):
        size = getattr(tile, field)
        yield from (tile._replace(**{field: other}) for other in (size // 2, size * 2) if 16 <= other <= 128)
    yield tile._replace(warps=12 - tile.warps)
    yield from (tile._replace(stages=n) for n in (tile.stages - 1, tile.stages + 1) if 1 <= n <= 5)


def grid(tile: Tile, kernel: str, key: TileKey) -> Iterator[Tile]:
    yield tile
    depths = [tile.depth] if kernel == "backward_senders" else [64, 128]
    designs = [(False, False), (True, False), (False, True)] if kernel == "forward" else [(False, False)]
    for rows, depth, outputs, warps, design in itertools.product(
        [16, 32, 64], depths, [32, 64, 128], [4, 8], designs
    ):
        yield Tile(rows * (1 + design[1]), depth, outputs, warps, 3, *design)


@lru_cache(2)
def _workload(case: BenchCase, attention: bool) -> Workload:
    return Attention(replace(case, dim=512)) if attention else Hop(case)


@contextmanager
def _using(job: Job) -> Iterator[None]:
    entries = table_for(DEVICE)[job.kernel]
    before, entries[job.key] = entries[job.key], job.tile
    try:
        yield
    finally:
        entries[job.key] = before


def _compile(job: Job) -> None:
    # Just enough graphs to reach the same entry of the table.
    case = replace(job.case, graphs=160 if job.key.many_graphs else 1)
    work = _workload(case, job.kernel == "attention")
    with _using(job), suppress(OutOfResources):  # _prepare reports it.
        for backward in (False, True):
            work.runner(work.fused("triton"), backward=backward)()


def _prepare(job: Job, pool: Any) -> tuple[Run, float] | None:
    """The workload under this tile, and its parity error. None if the tile does not fit the GPU."""
    work = _workload(job.case, job.kernel == "attention")
    make = work.fused("triton")
    run = _using(job)(work.runner(make, backward=job.kernel != "forward"))
    try:
        with _using(job):
            error = parity.require(work.errors(make) + work.errors(make, backward=False))
        return graphed(run, pool) if pool else run, error
    except OutOfResources as reason:
        print(f"  {job.tile} does not fit: {reason.name}")
        return None


def _race(jobs: list[Job]) -> list[dict[str, Any]]:
    """A row for each tile that fits, the fastest first."""
    memory = torch.cuda.graph_pool_handle() if DEVICE.type == "cuda" else None
    ready = {job.tile: prepared for job in jobs if (prepared := _prepare(job, memory))}
    timings = interleave({str(tile): run for tile, (run, _) in ready.items()}, budget=0.5)
    common = {"kernel": jobs[0].kernel, "case": jobs[0].case}
    return [
        common | {"tile": tile, **timings[str(tile)]._asdict(), "error": ready[tile][1]}
        for tile in sorted(ready, key=lambda tile: timings[str(tile)].ms)
    ]


def tune(*, wide: bool = False, rehearse: bool = False, folder: Path | None = None) -> None:
    """Race each entry of this GPU's table against alternatives. The table is saved after every race.

    Args:
        wide: search a grid at the paper's shape in 16 bits, in place of each tile's neighbours.
        rehearse: one tiny case, for Triton's interpreter.
        folder: where to write every timing, and a copy of the table.
    """
    cases = _REHEARSAL if rehearse else dict(itertools.islice(CASES.items(), 2 if wide else None))
    table: Table = table_for(DEVICE)
    search, rows = grid if wide else neighbours, []
    with process_pool() as pool:
        for key, case in cases.items():
            races = [
                [Job(kernel, key, case, tile) for tile in dict.fromkeys(search(tiles[key], kernel, key))]
                for kernel, tiles in table.items()
                if key in tiles and not (kernel == "attention" and (wide or rehearse))
            ]
            if rehearse:
                races = [jobs[:2] for jobs in races]
            else:  # Fill Triton's disk cache on all cores.
                print(f"compiling {sum(map(len, races))} tiles for {case}", flush=True)
                list(pool.map(_compile, itertools.chain(*races)))
            for jobs in races:
                kernel, current, ranked = jobs[0].kernel, jobs[0].tile, _race(jobs)
                before = next((row["ms"] for row in ranked if row["tile"] == current), float("inf"))
                best: dict[str, Any] = {"tile": current, "ms": before}
                if ranked[0]["ms"] < _MARGIN * before:
                    best = ranked[0]
                print(f"{kernel} at {case}: {before:.4f} -> {best['ms']:.4f} ms, {best['tile']}", flush=True)
                table[kernel][key] = best["tile"]
                save_table(table, table_path(DEVICE))
                rows += [row | {"in_use": row["tile"] == best["tile"]} for row in ranked]
                if folder:
                    write_rows(folder / "tiles.csv", rows)
                    save_table(table, folder / "tiles.json")
    print(f"Later runs on this GPU use {table_path(DEVICE)}")
