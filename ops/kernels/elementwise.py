"""Activations, gated activations and arithmetic, over flat tensors.

Only the last block is masked, so accesses are wide whatever the number of elements.
"""

import triton
import triton.language as tl

from . import functions
from .overlap import wait_for_earlier_kernels

kernel = triton.jit(do_not_specialize=["size"])


@triton.jit
def _for_block(BODY: tl.constexpr, arguments, size, KIND: tl.constexpr, BLOCK: tl.constexpr):
    wait_for_earlier_kernels()
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    if start + BLOCK <= size:
        BODY(arguments, offsets, None, KIND)
    elif size % 8 == 0:
        BODY(arguments, offsets, offsets < size // 8 * 8, KIND)  # This shows that it is a multiple.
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
    """With `again`, the forward's result is written too, for a caller that did not keep it."""
    grad, gate, up, grad_gate, grad_up, out, again = tensors
    T: tl.constexpr = gate.dtype.element_ty
    incoming = _read(grad, offsets, mask)
    left, right = _read(gate, offsets, mask), _read(up, offsets, mask)
    tl.store(grad_gate + offsets, incoming * right * _slope(left, KIND, T), mask=mask)
    activated = _value(left, KIND, T)
    tl.store(grad_up + offsets, incoming * activated, mask=mask)
    if again:
        tl.store(out + offsets, activated * right, mask=mask)


@triton.jit
def _add(arguments, offsets, mask, KIND: tl.constexpr):
    lhs, rhs, out, alpha = arguments
    tl.store(out + offsets, _read(lhs, offsets, mask) + alpha * _read(rhs, offsets, mask), mask)


@triton.jit
def _scale(arguments, offsets, mask, KIND: tl.constexpr):
    x, factor, out = arguments
    tl.store(out + offsets, _read(x, offsets, mask) * tl.load(factor), mask)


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
    grad, gate, up, grad_gate, grad_up, out, size, again, KIND: tl.constexpr, BLOCK: tl.constexpr
):
    _for_block(_gate_backward, (grad, gate, up, grad_gate, grad_up, out, again), size, KIND, BLOCK)


@triton.jit
def _packed_block(cols, BLOCK: tl.constexpr):
    """Where this program's row starts in a result, and its block's columns."""
    blocks = tl.cdiv(cols, BLOCK).to(tl.int32)
    row, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    return row.to(tl.int64) * cols, block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def packed_swiglu(packed, out, cols, BLOCK: tl.constexpr):
    """Each row of `packed` holds `cols` gates, and then as many values for them to multiply."""
    start, column = _packed_block(cols, BLOCK)
    gate = packed + 2 * start
    _gate((gate, gate + cols, out + start), column, column < cols, "silu")


@triton.jit
def packed_swiglu_backward(grad, packed, grad_packed, cols, BLOCK: tl.constexpr):
    start, column = _packed_block(cols, BLOCK)
    gate, grad_gate = packed + 2 * start, grad_packed + 2 * start
    tensors = grad + start, gate, gate + cols, grad_gate, grad_gate + cols, grad_gate, False
    _gate_backward(tensors, column, column < cols, "silu")


@kernel
def add(lhs, rhs, out, size, alpha, BLOCK: tl.constexpr):
    _for_block(_add, (lhs, rhs, out, alpha), size, "add", BLOCK)


@kernel
def mul(lhs, rhs, out, size, BLOCK: tl.constexpr):
    _for_block(_gate, (lhs, rhs, out), size, "identity", BLOCK)


@kernel
def scale(x, factor, out, size, BLOCK: tl.constexpr):
    _for_block(_scale, (x, factor, out), size, "scale", BLOCK)
