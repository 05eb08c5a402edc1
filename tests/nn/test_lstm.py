import copy

import pytest
import torch

from amgn.nn.lstm import BiLSTM, CudaGraphs


def case(length=5, device="cpu"):
    mask = torch.arange(length) < torch.tensor([[length], [3], [1]])
    return torch.randn(3, length, 3, device=device, requires_grad=True), mask.to(device)


def test_outputs_and_gradients_equal_a_packed_lstms_whatever_the_padding_holds():
    ours, packed = BiLSTM(3, 4, 0.0), torch.nn.LSTM(3, 4, batch_first=True, bidirectional=True)
    reverse = {f"{name}_reverse": value for name, value in ours.behind.state_dict().items()}
    packed.load_state_dict(ours.ahead.state_dict() | reverse)
    states, mask = case()
    sequences = torch.nn.utils.rnn.pack_padded_sequence(states, mask.sum(1), batch_first=True)
    expected = torch.nn.utils.rnn.pad_packed_sequence(packed(sequences)[0], batch_first=True)[0][mask]
    found = ours(states.masked_fill(~mask[..., None], torch.inf), mask)[mask]
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(found)
    torch.testing.assert_close(
        torch.autograd.grad(found, [states, *ours.parameters()], grad),
        torch.autograd.grad(expected, [states, *packed.parameters()], grad),
    )


def test_it_runs_in_float32_under_autocast_and_with_half_weights():
    layer, (states, mask) = BiLSTM(3, 4, 0.0).half().float(), case()
    states = states.half()
    expected = layer(states.float(), mask).half()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(states, mask), expected)
    assert torch.equal(layer.half()(states, mask), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
def test_cuda_graphs_accumulate_the_same_gradients_over_passes_of_several_shapes():
    plain = BiLSTM(3, 4, 0.0).cuda()
    graphed = copy.deepcopy(plain)
    graphed.graphs = CudaGraphs()
    for length in (5, 8, 5, 5, 8):
        states, mask = case(length, "cuda")
        outputs = [layer(states, mask) for layer in (plain, graphed)]
        torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
        for output in outputs:
            output.square().sum().backward()
    gradients = ([p.grad for p in layer.parameters()] for layer in (plain, graphed))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
