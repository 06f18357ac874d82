"""Softmax."""

from typing import Any

import torch
from torch import Tensor

from ._operator import KERNELS, REFUSALS, autocast_dtype, autocasting, cast, like, operator, watched

_kernel, _backward_kernel = KERNELS["softmax"], KERNELS["softmax_backward"]


def _as_rows(x: Tensor) -> tuple[int, int]:
    cols = x.shape[-1] if x.ndim else 1
    return cols and x.numel() // cols, cols


def _run(x: Tensor) -> Tensor:
    out = like(x)
    _kernel(x.contiguous(), out, *_as_rows(x))
    return out


def _run_backward(grad: Tensor, y: Tensor) -> Tensor:
    out = like(y)
    _backward_kernel(grad.contiguous(), y.contiguous(), out, *_as_rows(y))
    return out


def _save(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(output)


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    return _gradient(grad, *ctx.saved_tensors)


_gradient = operator("softmax_backward", "(Tensor grad, Tensor y) -> Tensor", _run_backward, like)
_softmax = operator("softmax", "(Tensor x) -> Tensor", _run, like, _save, _backward)


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """As `torch.nn.functional.softmax`. Any axis but the last costs two copies."""
    # The commonest call comes first, since each test shows on a small tensor.
    usual = dim == -1 and dtype is None and type(input) is Tensor
    if usual and not (watched() or input.requires_grad or autocasting()):
        try:
            return _kernel.apply(input)
        except REFUSALS:
            pass  # The general way serves a meta tensor, and raises again for the rest.
    if dtype is not None:
        input = input.to(dtype)
    elif autocasting() and not input.is_cpu and autocast_dtype(input):
        (input,) = cast(torch.float32, input)
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1  # PyTorch's own rule
    if dim in (-1, input.ndim - 1):
        return _softmax(input)
    return _softmax(input.movedim(dim, -1)).movedim(-1, dim).contiguous()
