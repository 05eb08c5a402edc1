"""Biases that a softmax cancels, which are therefore kept out of training.

Their gradient is rounding noise. Adam would scale it up to whole steps, which differ between processors.
"""

from typing import Any

from torch import nn

# The attention's key layer, in the families where positions do not rotate or multiply the keys.
KEY_LAYERS = {
    **dict.fromkeys(("albert", "bert", "camembert", "electra", "roberta", "xlm-roberta"), "key"),
    "distilbert": "k_lin",
    "mpnet": "k",
}


def fix_bias(layer: Any) -> nn.Linear:
    """Turn a linear layer's bias into a buffer, which is saved and loaded under the same name."""
    bias = layer.bias.detach()
    del layer.bias
    layer.register_buffer("bias", bias)
    return layer


def fix_key_biases(encoder: Any) -> None:
    """A key's bias adds the same amount to all of a query's scores."""
    for name, layer in encoder.named_modules():
        if name.rpartition(".")[2] == KEY_LAYERS.get(encoder.config.model_type):
            fix_bias(layer)
