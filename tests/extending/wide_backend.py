"""A kernel backend that runs the references in float64."""

import torch

from amgn_kernels import buffers, reference, register_backend


class WideBackend:
    def refusal(self, device, dtype):
        return None if device.type == "cpu" else "it takes CPU tensors"

    def attention_forward(self, receiver, sender, values, edges, seed, options):
        wide = receiver.double(), sender.double(), values.double()
        out = reference.relation_attention(*wide, edges, seed, options)
        return buffers.new_attention_output(values).copy_(out)

    def attention_backward(self, grad, receiver, sender, values, edges, seed, options):
        # Autograd is off inside an operator, so a backend works out its own gradients.
        alpha = reference.attention_weights(receiver.double(), sender.double(), edges, options)
        weights = alpha
        if seed is not None:
            weights = alpha * reference.dropout_mask(seed, alpha.shape, options.drop_threshold)
            weights *= options.keep_scale
        planes = values.double() if values.ndim == 5 else values.double()[:, :, None]
        grad = grad.double()[:, :, None]
        grad_values = (weights.mT @ grad).sum_to_size(planes.shape).view(values.shape)
        products = torch.where(alpha > 0, weights * (grad @ planes.mT), 0)
        grad_scores = products - alpha * products.sum((2, 3) if options.by_sender else (2, 4), keepdim=True)
        grad_scores *= torch.where(receiver[..., None] + sender[..., None, :] > 0, 1, options.slope)
        results = buffers.new_attention_grads(receiver, values)
        found = grad_scores.sum(4), grad_scores.sum(3), grad_values
        return tuple(result.copy_(value) for result, value in zip(results, found, strict=True))

    def _attend(self, operands, edges, options):
        wide = operands._replace(value=operands.value.double())
        return reference.graph_attention(wide, edges.ends, edges.loops, options)

    def graph_forward(self, operands, edges, options, with_weights):
        out, weights = self._attend(operands, edges, options)
        return out.to(operands.value.dtype), weights.float()

    def graph_backward(self, grad_out, grad_weights, weights, operands, edges, options, grads):
        wanted = {name: grad.zero_() for name, grad in grads._asdict().items() if grad is not None}
        leaves = {name: getattr(operands, name).detach().requires_grad_() for name in wanted}
        with torch.enable_grad():  # This works in eager calls. Under torch.compile, autograd is off here.
            out, weights = self._attend(operands._replace(**leaves), edges, options)
            loss = (out * grad_out).sum() + (weights * (0 if grad_weights is None else grad_weights)).sum()
            found = torch.autograd.grad(loss, list(leaves.values()))
        for buffer, grad in zip(wanted.values(), found, strict=True):
            buffer += grad  # Operands that are one tensor share one buffer.


register_backend("wide", WideBackend())
