"""Compiles the edge-list ops' Triton kernels for absent GPUs, through the host code that launches them.

Run as `python -m tests.kernels.compile_graph_ahead [all]`, without TRITON_INTERPRET. Prints a JSON row for
each kernel. Each architecture takes one of the three scores, or with `all`, every one.
"""

import json
import sys

import torch
import triton

from amgn_kernels import backends, parity
from amgn_kernels.backends.triton import launch
from tests.kernels.compile_ahead import AbsentGPU, compile_in_place_of_launching, describe
from tests.kernels.graph_cases import aggregate_inputs, bind, bind_aggregate, graph_inputs, random_edge_index

CASES = {
    80: (torch.float32, {"score": "additive", "heads": 1, "dim": 16, "terms": "per edge"}),
    86: (torch.float16, {"score": "dot", "heads": 4, "dim": 50, "terms": "by type", "shared": True}),
    89: (torch.float16, {"score": "dot", "heads": 4, "dim": 50, "terms": "by type", "normalize": "sender"}),
    90: (
        torch.bfloat16,
        {
            "score": "gatv2",
            "heads": 4,
            "dim": 32,
            "terms": "by features",
            "extras": True,
            "dropout": 0.1,
        },
    ),
}
AGGREGATES = {
    80: {"reduce": "sum", "width": 64},
    86: {"reduce": "min", "width": 20, "message": None},
    89: {"reduce": "mean", "width": 200, "message": "add", "shared": True},
    90: {"reduce": "max", "width": 64},
}


class NumberedGPU(AbsentGPU):
    def get_current_device(self):
        return self.arch  # Triton keeps its binaries by device.


def compile_case(arch, dtype, case):
    def report(binary):
        print(json.dumps({"arch": arch, "score": case["score"], **describe(binary)}), flush=True)

    triton.runtime.driver.set_active(NumberedGPU(arch))
    compile_in_place_of_launching(report)
    # Other sizes must take the same binaries, though the second row of their edges is not aligned.
    for nodes, edges in ((16, 320), (9, 301)):
        inputs, options = graph_inputs(random_edge_index(nodes, nodes, edges), nodes, nodes, **case)
        op, leaves = bind(inputs, options, "triton"), [tensor.to(dtype) for tensor in inputs.values()]
        parity.results(op, leaves, bind(inputs, options, "reference")(*leaves))
        edge_index = random_edge_index(nodes, nodes, edges)
        inputs, options = aggregate_inputs(edge_index, nodes, nodes, batch=nodes, **AGGREGATES[arch])
        leaves = [tensor.to(dtype) for tensor in inputs.values()]
        parity.results(bind_aggregate(inputs, options, "triton"), leaves, leaves[0])
    assert all(cached.launches for cached in launch._compiled.values())


if __name__ == "__main__":
    backends.load("triton").refusal = lambda device, dtype: None
    for arch, own in CASES.items():
        for dtype, case in CASES.values() if sys.argv[1:] == ["all"] else [own]:
            compile_case(arch, dtype, case)
