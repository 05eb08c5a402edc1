"""Every change that amgn makes to a transformers model for speed or memory. Each works in place.

On a CPU, layers skip padding and multiply through oneDNN. On a GPU, they run in few ops.
"""

import math
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.activations import GELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from amgn.nn.lora import merged_layers
from amgn.nn.precision import Int8Linear, PackedLinear, packs
from amgn.utils.pretrained import uses_sdpa
from amgn_kernels.runtime.torch_private import map_tensors

# Their layers have the same parts, and their classifiers read the first token alone.
BERT_LIKE = ("bert", "camembert", "electra", "roberta", "xlm-roberta")
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LONGEST_UNFUSED = 512  # Beyond this many tokens, the matrix of scores takes too much memory.


def _known_layers(encoder: Any) -> list[Any]:
    known = encoder.config.model_type in BERT_LIKE and uses_sdpa(encoder) and not encoder.config.is_decoder
    return list(encoder.encoder.layer) if known else []


def skip_padding(encoder: Any, *, first_token_only: bool = False) -> None:
    """Change a Hugging Face encoder in place, if it is of a known family. Padding's states become zeros.

    This reads the mask, for which a GPU would have to wait.

    Args:
        first_token_only: Whether the last layer may give zeros for all other tokens too.
    """
    layers = _known_layers(encoder)
    for layer in layers:
        layer.forward = partial(_unpadded, layer, first_token_only and layer is layers[-1])


def _attend(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    """One sequence's (heads, Q, d), (heads, L, d) and (heads, L, d) -> (heads, Q, d)."""
    if query.dtype != torch.bfloat16 or key.shape[1] > _LONGEST_UNFUSED:
        return F.scaled_dot_product_attention(query[None], key[None], value[None], dropout_p=dropout)[0]
    # In bf16 these products go to oneDNN, and are twice as fast as the fused attention, which uses MKL.
    weights = ((query * query.shape[-1] ** -0.5) @ key.mT).softmax(-1)
    return F.dropout(weights, dropout) @ value


def _unpadded(
    layer: Any, first_only: bool, padded: Tensor, mask: Tensor | None, *_: Any, **__: Any
) -> Tensor:
    """(B, L, H) and a bool mask (B, 1, 1 or L, L) that is true on a prefix, or None -> (B, L, H)."""
    if torch.is_autocast_enabled("cpu") and not layer.training:
        padded = padded.to(torch.get_autocast_dtype("cpu"))  # The sums and norms then need no casts.
    size, length, hidden = padded.shape
    real = torch.ones(size, length, dtype=torch.bool) if mask is None else mask[:, 0, 0]
    lengths, rows = real.sum(1).tolist(), real.flatten().nonzero()[:, 0]
    asking = states = padded.reshape(-1, hidden).index_select(0, rows)
    if first_only:
        asking, rows = padded[:, 0], torch.arange(size) * length

    attention = layer.attention.self

    def by_sequence(packed: Tensor, counts: list[int]) -> list[Tensor]:
        heads = packed.unflatten(1, (attention.num_attention_heads, -1))
        return [part.transpose(0, 1) for part in heads.split(counts)]

    sequences = zip(
        by_sequence(attention.query(asking), [1] * size if first_only else lengths),
        by_sequence(attention.key(states), lengths),
        by_sequence(attention.value(states), lengths),
        strict=True,
    )
    dropout = attention.dropout.p * layer.training
    attended = [_attend(*parts, dropout).transpose(0, 1) for parts in sequences]
    outputs = layer.feed_forward_chunk(layer.attention.output(torch.cat(attended).flatten(1), asking))
    return outputs.new_zeros(size * length, hidden).index_copy_(0, rows, outputs).view(size, length, hidden)


def join_projections(encoder: Any) -> None:
    """Change a Hugging Face encoder in place, if it is of a known family and has no adapters.

    Queries, keys and values come from one product, and a layer calls none of its modules but the activation.
    """
    layers = _known_layers(encoder)
    if layers and all(type(layer.attention.self.query) is nn.Linear for layer in layers):
        encoder.encoder.register_forward_pre_hook(_with_additive_mask, with_kwargs=True)
        for layer in layers:
            attention, outputs = layer.attention.self, (layer.attention.output, layer.output)
            parts = _Parts(
                (attention.query, attention.key, attention.value),
                attention.num_attention_heads,
                attention.dropout.p,
                layer.intermediate.dense,
                layer.intermediate.intermediate_act_fn,
                *((output.dense, output.dropout.p, output.LayerNorm) for output in outputs),
            )
            layer.forward = partial(_joined, layer, parts)


class _Parts(NamedTuple):
    """A layer's modules, found once: each lookup of a submodule costs as much as a small op."""

    projections: tuple[nn.Linear, ...]
    heads: int
    attention_dropout: float
    widen: nn.Linear
    activation: Any
    after_attention: tuple[nn.Linear, float, nn.LayerNorm]
    after_widening: tuple[nn.Linear, float, nn.LayerNorm]


def _with_additive_mask(_: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The attention would convert a boolean mask anew in each layer."""
    mask, kind = options.get("attention_mask"), args[0].device.type
    if mask is not None and mask.dtype == torch.bool:
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else args[0].dtype
        options["attention_mask"] = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf)
    return args, options


def _add_and_norm(inputs: Tensor, residual: Tensor, parts: Any, training: bool) -> Tensor:
    dense, dropout, norm = parts
    summed = F.dropout(F.linear(inputs, dense.weight, dense.bias), dropout, training) + residual
    return F.layer_norm(summed, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


def _joined(layer: Any, parts: _Parts, padded: Tensor, mask: Tensor | None, *_: Any, **__: Any) -> Tensor:
    """(B, L, H) and an additive mask (B, 1, 1 or L, L), or None -> (B, L, H)."""
    (size, length, hidden), training = padded.shape, layer.training
    states = padded.reshape(-1, hidden)  # With three axes, each product would add views in both passes.
    weight = torch.cat([projection.weight for projection in parts.projections])
    bias = torch.cat([projection.bias for projection in parts.projections])
    projected = F.linear(states, weight, bias).view(size, length, 3, parts.heads, -1)
    # Split in this layout, their gradients are stacked straight into that of the product.
    query, key, value = (part.transpose(1, 2) for part in projected.unbind(2))
    attended = F.scaled_dot_product_attention(query, key, value, mask, parts.attention_dropout * training)
    attended = attended.transpose(1, 2).reshape(-1, hidden)
    states = _add_and_norm(attended, states, parts.after_attention, training)
    wide = parts.activation(F.linear(states, parts.widen.weight, parts.widen.bias))
    return _add_and_norm(wide, states, parts.after_widening, training).view(size, length, hidden)


def _is_dense_then_gelu(encoder: Any, name: str) -> bool:
    activation = getattr(encoder.get_submodule(name), "intermediate_act_fn", None)
    return encoder.config.model_type in BERT_LIKE and type(activation) is GELUActivation


def set_precision(encoder: nn.Module, precision: str) -> None:
    """Fold in any adapters, and convert the linear layers. The encoder's outputs remain float32."""
    device, dtype = next(encoder.parameters()).device, _HALVES.get(precision, torch.float32)
    for name, layer in merged_layers(encoder):
        if precision == "int8":
            encoder.set_submodule(name, Int8Linear(layer))
        elif not packs(precision, device):
            layer.to(dtype)
        elif _is_dense_then_gelu(encoder, parent := name.rpartition(".")[0]):
            encoder.set_submodule(parent, PackedLinear(layer, dtype, gelu=True))
        else:
            encoder.set_submodule(name, PackedLinear(layer, dtype))
    if precision in _HALVES:
        forward = encoder.forward

        @wraps(forward)
        def in_half(*args: Any, **kwargs: Any) -> Any:
            with torch.autocast(device.type, dtype):
                return map_tensors(Tensor.float, forward(*args, **kwargs))

        encoder.forward = in_half


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: nn.Module, transposed: nn.Module, inputs: Tensor) -> Tensor:
        ctx.transposed = transposed
        return layer(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.transposed(grad)


def pack_frozen_layers(encoder: nn.Module, dtype: torch.dtype) -> None:
    """Pack each frozen linear layer for both passes, in place. Autocast would convert it for every batch.

    Args:
        encoder: Any module.
        dtype: Of the products: float32, or bfloat16 under autocast.
    """
    for layer in encoder.modules():
        if type(layer) is nn.Linear and not any(p.requires_grad for p in layer.parameters()):
            transposed = nn.Linear(layer.out_features, layer.in_features, bias=False, device="meta")
            transposed.weight = nn.Parameter(layer.weight.T.contiguous(), requires_grad=False)
            backward = PackedLinear(transposed, dtype)
            layer.forward = partial(_FrozenLinear.apply, PackedLinear(layer, dtype), backward)  # type: ignore[method-assign]


def recompute_layers(encoder: nn.Module) -> None:
    """Gradient checkpointing. transformers' own switch would miss the layers that are changed here."""
    for layer in encoder.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            # Reentrant checkpoints fail where layers share a tensor, as DeBERTa's do. The other kind compares
            # shapes, of weights that ZeRO-3 has emptied.
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, determinism_check="none")
