import copy

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from amgn_train.engines.blocks import Blocks


def joined(model):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    return Blocks(model, optimizer), optimizer


@given(widths=st.lists(st.integers(1, 17), min_size=1, max_size=60))
def test_a_step_on_the_blocks_is_a_step_on_the_weights(widths):
    torch.manual_seed(0)
    sizes = [3, *widths, 3, 3, 3]
    model = nn.Sequential(*map(nn.Linear, sizes, sizes[1:])).double()
    model[-1].weight = model[-2].weight
    model[0].bias.requires_grad_(False)
    plain, inputs, names = copy.deepcopy(model), torch.randn(2, 3).double(), dict(model.named_parameters())
    plain(inputs).sin().sum().backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()

    blocks, optimizer = joined(model)
    with blocks.in_place():
        blocks(inputs).sin().sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert all(parameter is names[name] for name, parameter in model.named_parameters())
    # A GPU's fast products need their operands on 16 bytes.
    assert all(p.storage_offset() % 8 == 0 for p in model.parameters() if p.numel() % 8 == 0)


def test_a_blocks_gradient_is_ready_to_travel_before_the_earlier_layers_have_theirs():
    model, order = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(48))), []
    blocks, _ = joined(model)
    for number, block in enumerate(blocks.blocks):
        block.register_post_accumulate_grad_hook(lambda _, number=number: order.append(number))
    model[10].register_full_backward_hook(lambda *_: order.append("layer 10"))
    with blocks.in_place():
        blocks(torch.ones(2)).sum().backward()
    assert order == [1, "layer 10", 0]
