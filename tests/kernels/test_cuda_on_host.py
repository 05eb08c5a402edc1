"""What is particular to the CUDA source. Without a GPU, the ops' own tests run it on host threads too."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from amgn_kernels.backends import DTYPES, abi
from tests.kernels.cases import check_attention, check_hop, random_edges


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [384, 385, 388])
def test_a_hop_with_as_many_features_as_a_warp_takes_at_once_and_more(cuda_on_host, dim, dtype):
    check_hop(cuda_on_host, random_edges(2, 35, 0.1), dim, [(0,), (2, 1)], dtype)


def test_attention_with_more_nodes_and_features_than_a_warp_takes_at_once(cuda_on_host):
    check_attention(cuda_on_host, random_edges(1, 35, 0.05), 1, 1, 330)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_the_library_was_built_for_sm_80_and_sm_90_and_spills_nothing():
    import triton

    library = Path(abi.open_library("cuda")._name)
    command = [triton.knobs.nvidia.cuobjdump.path, "--list-elf", library]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "sm_80" in listing and "sm_90" in listing
    command[1] = "-res-usage"
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "hop_step" in usage and set(re.findall(r"STACK:(\d+)", usage)) == {"0"}
