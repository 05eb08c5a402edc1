import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from amgn_kernels import BackendUnavailable, group_update
from amgn_kernels.backends.triton import tiles
from tests.kernels.cases import Target, check_update, random_edges, update_inputs

SHARED_MEMORY = {80: 166_912, 86: 101_376, 90: 232_448}


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_every_tile_compiles_ahead_of_time_and_fits(arch):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(arch)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]

    compiled = {
        (
            row["kernel"] if row["op"] == "update" else "attention",
            row["item_size"],
            row["max_nodes"],
            row["many_graphs"],
        )
        for row in rows
    }
    assert compiled >= {(kernel, *case) for kernel, table in tiles.TILES.items() for case in table}
    assert [row for row in rows if row["shared"] > SHARED_MEMORY[arch]] == []
    paper = [
        row
        for row in rows
        if (row["op"], row["item_size"], row["max_nodes"], row["dim"]) == ("update", 2, 128, 300)
    ]
    assert len(paper) == 6
    assert [
        row for row in paper if row["spilled"] or not row["tensor_cores"] or not row["vector_loads"]
    ] == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is used only without a GPU")
class TestInterpreter:
    def test_it_refuses_bfloat16(self):
        inputs = update_inputs(random_edges(1, 4, 0.5), 4, 1, torch.bfloat16)
        with pytest.raises(BackendUnavailable, match="bfloat16"):
            group_update(*inputs, relations=(0,), backend="triton")

    def test_the_tiles_for_many_graphs(self, monkeypatch):
        monkeypatch.setattr(tiles, "MANY_NODES", 1)
        check_update(
            Target("triton", torch.device("cpu")), random_edges(2, 110, 0.02), 300, (0, 1), torch.float16
        )
