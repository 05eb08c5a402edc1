"""Tile sizes: a built-in table, and the tables that `python -m amgn_kernels tune` saves for each GPU.

Every built-in entry must fit sm_86's shared memory, the least of the supported GPUs. Choosing by a saved
table, and never by timing at run time, keeps the bits the same from run to run.
"""

import json
import os
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from amgn_kernels.files import write_text


class Tile(NamedTuple):
    rows: int  # BLOCK_M: nodes a step.
    depth: int  # BLOCK_K: features a step of a sum over D.
    outputs: int  # BLOCK_N: features a step of a result.
    warps: int
    stages: int
    resident: bool = False  # Forward: keep the aggregate in registers, up to `RESIDENT_DIM` features.
    per_graph: bool = False  # Forward: one program runs a graph's whole hop.


class TileKey(NamedTuple):
    item_size: int  # Bytes an element.
    max_nodes: int
    many_graphs: bool = False  # Enough to fill the GPU, so that throughput matters more than latency.


Table = dict[str, dict[TileKey, Tile]]

RESIDENT_DIM = 320
MANY_NODES = 16_384  # In a batch.

TILES: Table = {
    "forward": {
        TileKey(2, 128): Tile(16, 64, 64, 4, 2, resident=True),
        TileKey(2, 128, True): Tile(64, 64, 64, 8, 3, per_graph=True),  # Four warps would spill.
        TileKey(2, 512): Tile(16, 32, 64, 8, 2),
        TileKey(4, 128): Tile(32, 32, 64, 4, 2),
        TileKey(4, 512): Tile(16, 16, 64, 8, 1),
    },
    "backward_receivers": {
        TileKey(2, 128): Tile(16, 64, 64, 4, 2),
        TileKey(2, 128, True): Tile(32, 64, 64, 4, 2),
        TileKey(2, 512): Tile(16, 32, 32, 8, 2),
        TileKey(4, 128): Tile(32, 32, 32, 4, 2),
        TileKey(4, 512): Tile(16, 16, 16, 8, 1),
    },
    "backward_senders": {
        TileKey(2, 128): Tile(16, 64, 32, 4, 2),
        TileKey(2, 128, True): Tile(32, 64, 32, 4, 2),
        TileKey(2, 512): Tile(16, 32, 32, 8, 1),
        TileKey(4, 128): Tile(32, 32, 32, 4, 2),
        TileKey(4, 512): Tile(16, 16, 16, 8, 1),
    },
    "attention": {
        TileKey(2, 128): Tile(32, 64, 64, 4, 2),
        TileKey(2, 512): Tile(16, 32, 32, 8, 1),
        TileKey(4, 128): Tile(16, 32, 32, 4, 1),
        TileKey(4, 512): Tile(16, 16, 16, 8, 1),
    },
}


def table_path(device: torch.device) -> Path:
    """Where this GPU's table is saved. A new release of Triton compiles other code, so it starts afresh."""
    folder = Path(os.environ.get("AMGN_CACHE") or Path.home() / ".cache/amgn")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    return folder / "tiles" / f"{re.sub(r'[^a-z0-9]+', '-', name.lower())}-triton-{triton.__version__}.json"


def save_table(table: Table, path: Path) -> None:
    rows = [
        {"kernel": kernel, "case": case._asdict(), "tile": tile._asdict()}
        for kernel, entries in table.items()
        for case, tile in entries.items()
    ]
    write_text(path, json.dumps(rows, indent=1) + "\n")
    table_for.cache_clear()


@cache
def table_for(device: torch.device) -> Table:
    """The built-in table, with any entries that were saved for this GPU in their place."""
    table, path = {kernel: dict(entries) for kernel, entries in TILES.items()}, table_path(device)
    if not os.path.exists(path):
        return table
    try:
        for row in json.loads(path.read_bytes()):
            tile = Tile(**row["tile"])
            if not (set(tile[:3]) <= {16, 32, 64, 128} and tile.warps in (4, 8) and 1 <= tile.stages <= 8):
                raise ValueError(f"no kernel takes {tile}")
            table[row["kernel"]][TileKey(**row["case"])] = tile
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"the tile table {path} is damaged ({error!r}). Delete it, and tune again if you wish."
        ) from None
    return table


def tile_for(kernel: str, features: Tensor, graphs: int, nodes: int) -> Tile:
    entries = table_for(features.device)[kernel]
    case = TileKey(features.element_size(), 128 if nodes <= 128 else 512, graphs * nodes >= MANY_NODES)
    return entries.get(case) or entries[case._replace(many_graphs=False)]
