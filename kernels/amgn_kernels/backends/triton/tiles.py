"""Tile sizes. `python -m bench.tune_tiles` times the alternatives on a GPU.

Every entry must fit sm_86's shared memory, the least of the supported GPUs.
"""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int  # Nodes a program.
    depth: int  # Features a step of a sum over D.
    outputs: int  # Features a step of a result.
    warps: int
    stages: int
    resident: bool = False  # Forward: keep the aggregate in registers, up to `RESIDENT_DIM` features.


class Case(NamedTuple):
    item_size: int  # Bytes an element.
    max_nodes: int
    many_graphs: bool = False  # Enough to fill the GPU, so that throughput matters more than latency.


RESIDENT_DIM = 320
MANY_NODES = 16_384  # In a batch.

TILES: dict[str, dict[Case, Tile]] = {
    "update_forward": {
        Case(2, 128): Tile(16, 64, 64, 4, 2, resident=True),
        Case(2, 128, True): Tile(32, 64, 64, 4, 2, resident=True),
        Case(2, 512): Tile(16, 32, 64, 8, 2),
        Case(4, 128): Tile(32, 32, 64, 4, 2),
        Case(4, 512): Tile(16, 16, 64, 8, 1),
    },
    "update_backward_receivers": {
        Case(2, 128): Tile(16, 64, 64, 4, 2),
        Case(2, 128, True): Tile(32, 64, 64, 4, 2),
        Case(2, 512): Tile(16, 32, 32, 8, 2),
        Case(4, 128): Tile(32, 32, 32, 4, 2),
        Case(4, 512): Tile(16, 16, 16, 8, 1),
    },
    "update_backward_senders": {
        Case(2, 128): Tile(16, 64, 32, 4, 2),
        Case(2, 128, True): Tile(32, 64, 32, 4, 2),
        Case(2, 512): Tile(16, 32, 32, 8, 1),
        Case(4, 128): Tile(32, 32, 32, 4, 2),
        Case(4, 512): Tile(16, 16, 16, 8, 1),
    },
    "attention": {
        Case(2, 128): Tile(32, 64, 64, 4, 2),
        Case(2, 512): Tile(16, 32, 32, 8, 1),
        Case(4, 128): Tile(16, 32, 32, 4, 1),
        Case(4, 512): Tile(16, 16, 16, 8, 1),
    },
}


def tile_for(kernel: str, item_size: int, graphs: int, nodes: int) -> Tile:
    table, case = TILES[kernel], Case(item_size, 128 if nodes <= 128 else 512, graphs * nodes >= MANY_NODES)
    return table.get(case) or table[case._replace(many_graphs=False)]
