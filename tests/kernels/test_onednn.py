import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from amgn_kernels import parity
from amgn_kernels.runtime import onednn

sizes = st.sampled_from([0, 1, 5, 33])


@given(leading=st.lists(sizes, max_size=2), inputs=sizes, outputs=sizes, step=st.integers(1, 2))
def test_it_is_torchs_linear_for_any_shape_and_strides(leading, inputs, outputs, step):
    torch.manual_seed(0)
    shapes = (*leading, inputs * step), (outputs, inputs * step), (outputs * step,)
    tensors = [torch.randn(shape)[..., ::step] for shape in shapes]
    upstream = torch.randn(outputs).expand(*leading, outputs)
    torch.testing.assert_close(
        parity.results(onednn.linear, tensors, upstream),
        parity.results(F.linear, tensors, upstream),
        rtol=1e-4,
        atol=1e-3,
    )


def test_it_runs_on_onednn_and_has_second_derivatives():
    rows, weight = (torch.randn(3, 3, requires_grad=True) for _ in range(2))
    found = []
    for linear in (onednn.linear, F.linear):
        (grad,) = torch.autograd.grad(linear(rows, weight).sin().sum(), rows, create_graph=True)
        found.append(torch.autograd.grad(grad.sum(), weight))
    assert onednn.applies(rows, weight)
    torch.testing.assert_close(*found)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_int8_product_is_exact_for_weights_of_seven_bits():
    rows, weight = torch.randint(256, (5, 33), dtype=torch.uint8), torch.randint(-63, 64, (7, 33))
    scale = torch.rand(7)
    found = onednn.int8_product(weight.to(torch.int8), scale)(rows)
    torch.testing.assert_close(found, (rows.long() @ weight.T) * scale)
