"""The CUDA source on host threads, so that it is checked where there is no GPU."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from amgn_kernels.backends import DTYPES, abi
from tests.kernels.cases import check_attention, check_hop, check_padding, check_update, random_edges


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_group_update(cuda_on_host, dtype):
    check_update(cuda_on_host, random_edges(2, 6, 0.2), 40, (6, 1), dtype)


def test_hop_update(cuda_on_host):
    check_hop(cuda_on_host, random_edges(1, 5, 0.2), 5, [(0,), (1, 2)])
    check_padding(cuda_on_host, random_edges(1, 6, 0.5), torch.nan)


@pytest.mark.parametrize("normalize", ["receiver", "sender"])
@pytest.mark.parametrize("per_relation", [False, True])
def test_relation_attention(cuda_on_host, normalize, per_relation):
    check_attention(
        cuda_on_host, random_edges(2, 5, 0.2), 2, 2, 5, per_relation, normalize=normalize, dropout=0.25
    )


def test_more_nodes_and_features_than_a_warp_takes_at_once(cuda_on_host):
    check_attention(cuda_on_host, random_edges(1, 35, 0.05), 1, 1, 330)


def test_eight_relations_and_no_edges(cuda_on_host):
    check_attention(cuda_on_host, random_edges(1, 3, 0.5), 1, 8, 3)
    check_update(cuda_on_host, torch.zeros(1, 3, 3, dtype=torch.uint8), 3, (0,))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_the_library_was_built_for_sm_80_and_sm_90():
    import triton

    library = Path(abi.open_library("cuda")._name)
    command = [triton.knobs.nvidia.cuobjdump.path, "--list-elf", library]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "sm_80" in listing and "sm_90" in listing
