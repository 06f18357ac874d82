"""More shapes of the gated activations and their products, which `patch` needs for an MLP."""

from torch import Tensor
from torch.nn.functional import linear

from ._elementwise import GATED, GATED_GRADIENTS
from ._operator import (
    KERNELS,
    Context,
    Function,
    Gradients,
    differentiable,
    like,
    operator,
    save_inputs,
)

_kernel, _backward_kernel = KERNELS["packed_swiglu"], KERNELS["packed_swiglu_backward"]


def _fake_packed(packed: Tensor) -> Tensor:
    return packed.new_empty((*packed.shape[:-1], packed.shape[-1] // 2))


def _run_packed(packed: Tensor) -> Tensor:
    out = _fake_packed(packed)
    _kernel(packed.contiguous(), out, out.shape[:-1].numel(), out.shape[-1])
    return out


def _run_packed_backward(grad: Tensor, packed: Tensor) -> Tensor:
    out, rows = like(packed), grad.shape[:-1].numel()
    _backward_kernel(grad.contiguous(), packed.contiguous(), out, rows, grad.shape[-1])
    return out


_packed_gradient = operator(
    "packed_swiglu_backward",
    "(Tensor grad, Tensor packed) -> Tensor",
    _run_packed_backward,
    lambda grad, packed: like(packed),
)
# `swiglu(*packed.chunk(2, -1))`, without copying the halves.
packed_swiglu = operator(
    "packed_swiglu",
    "(Tensor packed) -> Tensor",
    _run_packed,
    _fake_packed,
    save_inputs,
    lambda ctx, grad: _packed_gradient(grad, *ctx.saved_tensors),
)


def _projected(name: str) -> Function:
    """`linear(activation(gate) * up, weight, bias)`, which does not keep the linear's input.

    That is a third of what an MLP keeps for its backward. The kernel that reads `gate` and `up`
    for their gradients writes it again.
    """

    def forward(
        ctx: Context, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return linear(GATED[name](gate, up), weight, bias)

    def backward(ctx: Context, grad: Tensor) -> Gradients:
        gate, up, weight = ctx.saved_tensors
        grad_gate, grad_up, gated = GATED_GRADIENTS[name](grad @ weight, gate, up, True)
        rows = grad.reshape(-1, weight.shape[0])
        grad_weight = rows.T @ gated.view(-1, weight.shape[1])
        return grad_gate, grad_up, grad_weight, rows.sum(0) if ctx.needs_input_grad[3] else None

    return differentiable(name, forward, backward)


PROJECTED = {name: _projected(name) for name in GATED}


def _gate_and_up(ctx: Context, x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Gradients:
    ctx.save_for_backward(x, gate_weight, up_weight)
    return linear(x, gate_weight), linear(x, up_weight)


def _gate_and_up_backward(ctx: Context, grad_gate: Tensor, grad_up: Tensor) -> Gradients:
    x, gate_weight, up_weight = ctx.saved_tensors
    rows, grad_gate, grad_up = (t.reshape(-1, t.shape[-1]) for t in (x, grad_gate, grad_up))
    grad_x = (grad_gate @ gate_weight).addmm_(grad_up, up_weight)
    return grad_x.view(x.shape), grad_gate.T @ rows, grad_up.T @ rows


# Two products with one input. Its gradients are added inside a product, not in a pass of their own.
gate_and_up = differentiable("gate_and_up", _gate_and_up, _gate_and_up_backward)
