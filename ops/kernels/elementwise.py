"""Activations, gated activations and arithmetic, over flat tensors.

Only the last block is masked, so accesses are wide whatever the number of elements.
"""

import triton
import triton.language as tl

from . import functions

kernel = triton.jit(do_not_specialize=["size"])


@triton.jit
def _for_block(BODY: tl.constexpr, arguments, size, KIND: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    if start + BLOCK <= size:
        BODY(arguments, offsets, None, KIND)
    else:
        BODY(arguments, offsets, offsets < size, KIND)


@triton.jit
def _value(x, KIND: tl.constexpr, T: tl.constexpr):
    if KIND == "silu":
        result = functions.silu(x, T)
    elif KIND == "gelu":
        result = functions.gelu(x, T)
    elif KIND == "gelu_tanh":
        result = functions.gelu_tanh(x, T)
    else:
        tl.static_assert(KIND == "identity")
        result = x
    return result


@triton.jit
def _slope(x, KIND: tl.constexpr, T: tl.constexpr):
    if KIND == "silu":
        result = functions.silu_slope(x, T)
    elif KIND == "gelu":
        result = functions.gelu_slope(x, T)
    else:
        tl.static_assert(KIND == "gelu_tanh")
        result = functions.gelu_tanh_slope(x, T)
    return result


@triton.jit
def _read(tensor, offsets, mask):
    return tl.load(tensor + offsets, mask=mask).to(tl.float32)


@triton.jit
def _activate(tensors, offsets, mask, KIND: tl.constexpr):
    x, out = tensors
    tl.store(out + offsets, _value(_read(x, offsets, mask), KIND, x.dtype.element_ty), mask=mask)


@triton.jit
def _activate_backward(tensors, offsets, mask, KIND: tl.constexpr):
    grad, x, grad_x = tensors
    incoming, value = _read(grad, offsets, mask), _read(x, offsets, mask)
    tl.store(grad_x + offsets, incoming * _slope(value, KIND, x.dtype.element_ty), mask=mask)


@triton.jit
def _gate(tensors, offsets, mask, KIND: tl.constexpr):
    gate, up, out = tensors
    left, right = _read(gate, offsets, mask), _read(up, offsets, mask)
    tl.store(out + offsets, _value(left, KIND, gate.dtype.element_ty) * right, mask=mask)


@triton.jit
def _gate_backward(tensors, offsets, mask, KIND: tl.constexpr):
    grad, gate, up, grad_gate, grad_up = tensors
    T: tl.constexpr = gate.dtype.element_ty
    incoming = _read(grad, offsets, mask)
    left, right = _read(gate, offsets, mask), _read(up, offsets, mask)
    tl.store(grad_gate + offsets, incoming * right * _slope(left, KIND, T), mask=mask)
    tl.store(grad_up + offsets, incoming * _value(left, KIND, T), mask=mask)


@triton.jit
def _add(arguments, offsets, mask, KIND: tl.constexpr):
    lhs, rhs, out, alpha = arguments
    tl.store(out + offsets, _read(lhs, offsets, mask) + alpha * _read(rhs, offsets, mask), mask)


@kernel
def activation(x, out, size, KIND: tl.constexpr, BLOCK: tl.constexpr):
    _for_block(_activate, (x, out), size, KIND, BLOCK)


@kernel
def activation_backward(grad, x, grad_x, size, KIND: tl.constexpr, BLOCK: tl.constexpr):
    _for_block(_activate_backward, (grad, x, grad_x), size, KIND, BLOCK)


@kernel
def gated(gate, up, out, size, KIND: tl.constexpr, BLOCK: tl.constexpr):
    _for_block(_gate, (gate, up, out), size, KIND, BLOCK)


@kernel
def gated_backward(
    grad, gate, up, grad_gate, grad_up, size, KIND: tl.constexpr, BLOCK: tl.constexpr
):
    _for_block(_gate_backward, (grad, gate, up, grad_gate, grad_up), size, KIND, BLOCK)


@kernel
def add(lhs, rhs, out, size, alpha, BLOCK: tl.constexpr):
    _for_block(_add, (lhs, rhs, out, alpha), size, "add", BLOCK)


@kernel
def mul(lhs, rhs, out, size, BLOCK: tl.constexpr):
    _for_block(_gate, (lhs, rhs, out), size, "identity", BLOCK)
