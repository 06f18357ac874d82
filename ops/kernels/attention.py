"""Attention's forward pass, by blocks of keys with a running softmax."""

import triton
import triton.language as tl

from .softmax import LOWEST, NOTHING


@triton.jit
def _read_by_pointer(source, start, ROWS: tl.constexpr, DIM: tl.constexpr, EDGE: tl.constexpr):
    base, stride, length, dim = source
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, DIM)[None, :]
    mask = column < dim
    if EDGE:
        mask &= start + row < length
    return tl.load(base + start * stride + (row * stride + column), mask=mask, other=0.0)


@triton.jit
def _read_by_descriptor(source, start, ROWS: tl.constexpr, DIM: tl.constexpr, EDGE: tl.constexpr):
    descriptor, batch, head = source
    return descriptor.load([batch, head, start, 0]).reshape(ROWS, DIM)


@triton.jit
def _product(left, right):
    """In fp32. A few rows are summed pairwise, which loses less than a dot's running sum."""
    if left.shape[0] <= 4:
        result = tl.sum(left[:, :, None] * right[None, :, :], axis=1)
    else:
        result = tl.dot(left, right, input_precision="ieee")
    return result


@triton.jit
def _absorb(
    state, query, keys, values, first, last, limit, scale,
    READ: tl.constexpr, BLOCK_N: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    """Take in the keys from `first` to `last`. On the EDGE, a row sees those below its `limit`."""
    total, top, mass = state
    DIM: tl.constexpr = query.shape[1]
    for start in range(first, last, BLOCK_N):
        key = READ(keys, start, BLOCK_N, DIM, EDGE)
        scores = _product(query, key.T) if key.dtype == tl.float32 else tl.dot(query, key.T)
        if EDGE:
            seen = start + tl.arange(0, BLOCK_N)[None, :] < limit[:, None]
            scores = tl.where(seen, scores * scale, NOTHING)
            raised = tl.maximum(top, tl.max(scores, axis=1))
            powers = tl.exp2(scores - raised[:, None])
        else:
            raised = tl.maximum(top, tl.max(scores, axis=1) * scale)
            powers = tl.exp2(scores * scale - raised[:, None])
        decay = tl.exp2(top - raised)
        mass = mass * decay + tl.sum(powers, axis=1)
        value = READ(values, start, BLOCK_N, DIM, EDGE)
        if value.dtype == tl.float32:
            # One running sum over all the keys would lose more than fp32 can spare.
            total = tl.fma(total, decay[:, None], _product(powers, value))
        else:
            total = tl.dot(powers.to(value.dtype), value, total * decay[:, None])
        top = raised
    return total, top, mass


@triton.jit
def _attend(
    query, keys, values, start, N, scale, causal,
    READ: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    BLOCK_M: tl.constexpr = query.shape[0]
    limit = tl.where(causal != 0, tl.minimum(start + 1 + tl.arange(0, BLOCK_M), N), N)
    whole = tl.where(causal != 0, tl.minimum(start + 1, N), N) // BLOCK_N * BLOCK_N
    last = tl.where(causal != 0, tl.minimum(start + BLOCK_M, N), N)
    scale *= 1.4426950408889634
    state = (
        tl.zeros(query.shape, tl.float32),
        tl.full((BLOCK_M,), LOWEST, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
    )
    state = _absorb(state, query, keys, values, 0, whole, limit, scale, READ, BLOCK_N, False)
    total, _, mass = _absorb(
        state, query, keys, values, whole, last, limit, scale, READ, BLOCK_N, True
    )
    # As in PyTorch, a query that gives every key -inf yields zeros.
    return total * tl.where(mass == 0, 0.0, tl.div_rn(1.0, mass))[:, None]


@triton.jit
def _place(M, heads, BLOCK_M: tl.constexpr):
    """Batch, head and first query. Later queries go first: under a causal mask they take longer."""
    blocks = tl.cdiv(M, BLOCK_M)
    pair = tl.program_id(0) // blocks
    return pair // heads, pair % heads, (blocks - 1 - tl.program_id(0) % blocks) * BLOCK_M


@triton.jit
def attention(
    q, k, v, out, heads, group, M, N, dim, scale, causal,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """M queries meet N keys, and `group` heads of queries share a head of keys."""
    batch, head, start = _place(M, heads, BLOCK_M)
    queries = (q + batch * q_batch + head * q_head, q_row, M, dim)
    keys = (k + batch * k_batch + head // group * k_head, k_row, N, dim)
    values = (v + batch * v_batch + head // group * v_head, v_row, N, dim)
    query = _read_by_pointer(queries, start, BLOCK_M, DIM, True)
    result = _attend(query, keys, values, start, N, scale, causal, _read_by_pointer, BLOCK_N)
    row, column = start + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, DIM)[None, :]
    offsets = ((batch * heads + head).to(tl.int64) * M + row) * dim + column
    tl.store(out + offsets, result, mask=(row < M) & (column < dim))


@triton.jit
def attention_tma(
    q, k, v, out, heads, group, M, N, scale, causal,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """The same through Hopper's copy engine, which also fills and clips at the edges."""
    batch, head, start = _place(M, heads, BLOCK_M)
    query = _read_by_descriptor((q, batch, head), start, BLOCK_M, DIM, True)
    keys, values = (k, batch, head // group), (v, batch, head // group)
    result = _attend(query, keys, values, start, N, scale, causal, _read_by_descriptor, BLOCK_N)
    out.store([batch, head, start, 0], result.to(out.dtype).reshape(1, 1, BLOCK_M, DIM))
