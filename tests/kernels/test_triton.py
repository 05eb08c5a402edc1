import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from amgn_kernels import BackendUnavailable, group_update
from amgn_kernels.backends.triton import tiles
from tests.kernels.cases import Target, check_hop, random_edges, update_inputs

SHARED_MEMORY = {80: 101_376, 90: 232_448}  # sm_86 and sm_89 run sm_80's code, with only this much.


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_every_tile_compiles_ahead_of_time_and_fits(arch):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(arch)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]

    def entry(row):
        kernel = row["kernel"].removeprefix("update_").removeprefix("hop_")
        return kernel if row["op"] == "update" else "attention", *(row[key] for key in tiles.TileKey._fields)

    assert set(map(entry, rows)) >= {
        (kernel, *case) for kernel, table in tiles.TILES.items() for case in table
    }
    assert [row for row in rows if row["shared"] > SHARED_MEMORY[arch] or row["spilled"] > 512] == []
    paper = [row for row in rows if (row["op"], row["item_size"], row["max_nodes"]) == ("update", 2, 128)]
    assert len(paper) == 9
    assert [r for r in paper if r["spilled"] > 64 or not r["tensor_cores"] or not r["vector_loads"]] == []

    whole_hops = [row for row in paper if row["kernel"] == "hop_forward"]
    assert [row["dim"] for row in whole_hops] == [300, 300, 256]
    for row in whole_hops:
        assert row["products"] == ["HGMMA" if arch == 90 else "HMMA"]
        # Rows of 110 cells allow 2 bytes, and rows of 300 features 8. The scratch and the copy allow 16.
        assert set(row["loads"]) == {"2", "8", "16"}
        # A tile of score weights has only 8 bytes for each thread. It is loaded twice in each update.
        assert row["dim"] == 300 or row["loads"]["8"] <= 2 * 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is used only without a GPU")
class TestInterpreter:
    def test_it_refuses_bfloat16(self):
        inputs = update_inputs(random_edges(1, 4, 0.5), 4, 1, torch.bfloat16)
        with pytest.raises(BackendUnavailable, match="bfloat16"):
            group_update(*inputs, relations=(0,), backend="triton")

    def test_the_tiles_for_many_graphs(self, monkeypatch):
        monkeypatch.setattr(tiles, "MANY_NODES", 1)
        target = Target("triton", torch.device("cpu"))
        check_hop(target, random_edges(1, 110, 0.02), 300, [(0, 1), (2,)], torch.float16)


@pytest.fixture
def table_path(tmp_path, monkeypatch):
    monkeypatch.setenv("AMGN_CACHE", str(tmp_path))
    tiles.table_for.cache_clear()
    yield tiles.table_path(torch.device("cpu"))
    tiles.table_for.cache_clear()


def test_a_saved_table_replaces_only_its_own_entries(table_path):
    half, tile = torch.zeros(1).half(), tiles.Tile(32, 32, 32, 8, 1, per_graph=True)
    tiles.save_table({"forward": {tiles.TileKey(2, 128): tile}}, table_path)
    assert tiles.tile_for("forward", half, 1, 110) == tile
    assert tiles.tile_for("forward", half, 1, 200) == tiles.TILES["forward"][tiles.TileKey(2, 512)]


@pytest.mark.parametrize(
    "change", [('"rows": 16', '"rows": 17'), ("forward", "sideways"), ("]", ""), ("depth", "deep")]
)
def test_a_damaged_table_is_refused_by_name(table_path, change):
    tiles.save_table(tiles.TILES, table_path)
    table_path.write_text(table_path.read_text().replace(*change))
    with pytest.raises(ValueError, match=f"{table_path.name} is damaged"):
        tiles.table_for(torch.device("cpu"))
