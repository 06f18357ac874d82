"""The running softmax of attention, and the parts into which split keys divide it.

For each query, a state has the weighted sum of values, the largest score and the sum of weights.

Scores have a row for each query, unless they are TURNED. Hopper's fastest products need 64 rows,
which decoding has in its keys and not in its queries. So TURNED scores have a row for each key,
and the sums are transposed too. Each row then keeps its own sum of weights, which saves barriers.
"""

import triton
import triton.language as tl

from .functions import divide
from .overlap import start_next_kernel, wait_for_earlier_kernels
from .softmax import LOWEST

LOG2_E = tl.constexpr(1.4426950408889634)
# After the `dim` sums of a part come its largest score and its mass, padded to 16 bytes.
_PART_EXTRA = tl.constexpr(4)


@triton.jit
def per_key(vector, TURNED: tl.constexpr):
    return vector[:, None] if TURNED else vector[None, :]


@triton.jit
def per_query(vector, TURNED: tl.constexpr):
    return vector[None, :] if TURNED else vector[:, None]


@triton.jit
def _product(left, right):
    """In fp32. A few rows are summed pairwise, which loses less than a dot's running sum."""
    if left.shape[0] <= 4:
        result = tl.sum(left[:, :, None] * right[None, :, :], axis=1)
    else:
        result = tl.dot(left, right, input_precision="ieee")
    return result


@triton.jit
def score(query, key, TURNED: tl.constexpr):
    if TURNED:
        scores = tl.dot(key, query.T)
    elif key.dtype == tl.float32:
        scores = _product(query, key.T)
    else:
        scores = tl.dot(query, key.T)
    return scores


@triton.jit
def empty_state(QUERIES: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr):
    return (
        tl.zeros((DIM, QUERIES) if TURNED else (QUERIES, DIM), tl.float32),
        tl.full((QUERIES,), LOWEST, tl.float32),
        tl.zeros((KEYS, QUERIES) if TURNED else (QUERIES,), tl.float32),
    )


@triton.jit
def add_weights(state, raised, powers, TURNED: tl.constexpr):
    """The factor by which the sums shrink, and the new sum of weights.

    The block's weights, `powers`, are relative to the score `raised`.
    """
    _, top, mass = state
    decay = tl.exp2(top - raised)
    mass = mass * decay[None, :] + powers if TURNED else mass * decay + tl.sum(powers, axis=1)
    return decay, mass


@triton.jit
def add_values(total, decay, powers, value, TURNED: tl.constexpr):
    if TURNED:
        total = tl.dot(value.T, powers.to(value.dtype), total * decay[None, :])
    elif value.dtype == tl.float32:
        # One running sum over all the keys would lose more than fp32 can spare.
        total = tl.fma(total, decay[:, None], _product(powers, value))
    else:
        total = tl.dot(powers.to(value.dtype), value, total * decay[:, None])
    return total


@triton.jit
def add_block(state, scores, value, TURNED: tl.constexpr):
    """The state after one more block, whose `scores` are scaled and masked."""
    raised = tl.maximum(state[1], tl.max(scores, axis=0 if TURNED else 1))
    powers = tl.exp2(scores - per_query(raised, TURNED))
    decay, mass = add_weights(state, raised, powers, TURNED)
    return add_values(state[0], decay, powers, value, TURNED), raised, mass


@triton.jit
def share(first, last, split, splits, BLOCK_N: tl.constexpr):
    """The start and the end of one split's share of the keys from `first` to `last`."""
    size = tl.cdiv(tl.cdiv(tl.maximum(last - first, 0), BLOCK_N), splits) * BLOCK_N
    start = first + split * size
    return start, tl.minimum(start + size, last)


@triton.jit
def reciprocal(mass, T: tl.constexpr = tl.float32):
    """As in PyTorch, a query that gives every key -inf yields zeros."""
    return tl.where(mass == 0, 0.0, divide(1.0, mass, T))


@triton.jit
def write_part(state, parts, row, live, dim, split, splits):
    """Store one split's part of these rows of the result. The state is not TURNED."""
    total, top, mass = state
    part = (parts + (row * splits + split) * (dim + _PART_EXTRA))[:, None]
    column = tl.arange(0, total.shape[1])[None, :]
    tl.store(part + column, total, mask=live[:, None] & (column < dim))
    tl.store(part + dim + tl.arange(0, 2)[None, :], tl.join(top, mass), mask=live[:, None])


@triton.jit
def write_state(state, out, parts, row, live, dim, split, splits, TURNED: tl.constexpr):
    """Store the results for these rows of `out` or, if the keys are split, a part of each."""
    total, top, mass = state
    if TURNED:
        total, mass = total.T, tl.sum(mass, axis=0)
    if splits == 1:
        column = tl.arange(0, total.shape[1])[None, :]
        result = total * reciprocal(mass, out.dtype.element_ty)[:, None]
        tl.store(out + row[:, None] * dim + column, result, mask=live[:, None] & (column < dim))
    else:
        write_part((total, top, mass), parts, row, live, dim, split, splits)


@triton.jit
def merge_attention(out, parts, dim, splits, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """Join the parts that `write_state` left, in a fixed order."""
    start_next_kernel()
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    part, live = parts + (row * splits + split) * (dim + _PART_EXTRA), split < splits
    wait_for_earlier_kernels(START_NEXT=False)
    top = tl.load(part + dim, mask=live, other=LOWEST)
    mass = tl.load(part + dim + 1, mask=live, other=0.0)
    total = tl.load(part + column, mask=live & (column < dim), other=0.0)
    decay = tl.exp2(top - tl.max(top))
    factor = reciprocal(tl.sum(mass * decay), out.dtype.element_ty)
    result = tl.sum(total * decay, axis=0, keep_dims=True) * factor
    tl.store(out + row * dim + column, result, mask=column < dim)
