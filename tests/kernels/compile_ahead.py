"""Compiles the Triton kernels for a GPU that is not here, through the host code that launches them.

Run as `python compile_ahead.py ARCH`, without TRITON_INTERPRET. Prints a JSON row for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from amgn_kernels.backends.triton import launch
from amgn_kernels.backends.triton.tiles import MANY_NODES, TILES
from amgn_kernels.ops.hop import triton as hop
from amgn_kernels.ops.hop.arguments import Update
from amgn_kernels.ops.relation_attention import triton as attention
from amgn_kernels.ops.relation_attention.arguments import Options


class AbsentGPU:
    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def describe(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = binary.asm["ptx"]
    sass = binary.asm["sass"] if binary.name == "hop_forward" else ""  # Disassembling is slow.
    return {
        "kernel": binary.name,
        "shared": binary.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "asserts": "__assertfail" in ptx,
        "tensor_cores": "mma" in ptx,
        "vector_loads": bool(re.search(r"ld\.global\S*\.v[24]\.|cp\.async\S* \[.*\], 0x(8|10)\b", ptx)),
        "products": sorted(set(re.findall(r"\bHG?MMA\b", sass))),
        "loads": Counter(map(load_bytes, re.findall(r"\bLDG(?:STS)?\.E\S*", sass))),
    }


def load_bytes(instruction):
    sizes = {".128": 16, ".64": 8, "16": 2, "8": 1}
    return next((size for mark, size in sizes.items() if mark in instruction), 4)


class CachedLaunch:
    """Stands for a binary that `launch_aligned` has kept. Triton must pick that one for each later launch."""

    def __init__(self, kernel, tile, args, constants):
        self.compile = partial(kernel.warmup, grid=(1,), **launch.compile_options(tile))
        self.binary, self.launches = self.compile(*args, **constants), 0

    def __getitem__(self, grid):
        def check(*args):
            assert self.compile(*launch._as_tensors(args)) is self.binary, self.binary.name
            self.launches += 1

        return check


def compile_in_place_of_launching(report):
    """Calls `report(binary)` for each launch that `launch_aligned` has no binary for."""

    def compile_only(kernel, grid, tile, *args, **constants):
        cached = CachedLaunch(kernel, tile, args, constants)
        report(cached.binary)
        return cached

    launch._compiled.clear()
    launch.launch = attention.launch = compile_only


def compile_case(op, case, dim, training=True):
    rows = []
    compile_in_place_of_launching(
        lambda binary: rows.append({"op": op, "dim": dim, **case._asdict(), **describe(binary)})
    )
    dtype = torch.bfloat16 if case.item_size == 2 else torch.float32
    count = 110 if case.max_nodes == 128 else case.max_nodes
    graphs = -(-MANY_NODES // count) if case.many_graphs else 1
    edges = torch.zeros(graphs, count, count, dtype=torch.uint8)
    if op == "update":
        nodes, score, proj = (
            torch.zeros(s, dtype=dtype) for s in [(graphs, count, dim), (2, 2, dim), (dim, dim)]
        )
        updates = [Update(score, proj, Options((bit, bit + 1), 0.2)) for bit in (0, 2, 4)]
        _, relu_mask, states = hop.hop_forward(nodes, edges, updates, training)
        if training and dim == 300:  # Only the forward kernel changes its method with D.
            hop.hop_backward(nodes, relu_mask, states, nodes, edges, updates)
    else:
        # Values for each relation and dropout need the most memory.
        score, values = torch.zeros(graphs, 2, 2, count), torch.zeros(graphs, 2, 2, count, dim, dtype=dtype)
        inputs = score, score, values, edges, torch.tensor(0), Options((0, 1), 0.2, False, 0.1)
        attention.attention_backward(attention.attention_forward(*inputs), *inputs)
    return rows


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGPU(int(sys.argv[1])))
    forward = TILES["forward"]
    jobs = [("update", case, 300) for case in forward]
    jobs += [("update", case, 1024) for case, tile in forward.items() if tile.resident]
    jobs += [
        ("update", case, dim, False) for case in forward if forward[case].per_graph for dim in (300, 256)
    ]
    jobs += [("attention", case, 128) for case in TILES["attention"]]
    for job in jobs:
        for row in compile_case(*job):
            print(json.dumps(row), flush=True)
