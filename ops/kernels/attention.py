"""Attention's forward pass, by blocks of keys with a running softmax."""

import triton
import triton.language as tl

from .attention_state import (
    LOG2_E,
    add_block,
    add_values,
    add_weights,
    empty_state,
    per_key,
    per_query,
    reciprocal,
    score,
    share,
    write_state,
)
from .overlap import start_next_kernel, wait_for_earlier_kernels
from .softmax import NOTHING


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
def _absorb(
    state, query, keys, values, first, last, limit, scale,
    READ: tl.constexpr, BLOCK_N: tl.constexpr, EDGE: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    """Take in the keys from `first` to `last`. On the EDGE, a row sees those below its `limit`."""
    DIM: tl.constexpr = query.shape[1]
    for start in range(first, last, BLOCK_N):
        scores = score(query, READ(keys, start, BLOCK_N, DIM, EDGE), TURNED)
        if EDGE:
            index = start + per_key(tl.arange(0, BLOCK_N), TURNED)
            scores = tl.where(index < per_query(limit, TURNED), scores * scale, NOTHING)
        if TURNED:
            state = add_block(state, scores, READ(values, start, BLOCK_N, DIM, EDGE), TURNED)
        else:
            factor = 1.0 if EDGE else scale
            raised = tl.maximum(state[1], tl.max(scores, axis=1) * factor)
            powers = tl.exp2(scores * factor - raised[:, None])
            decay, mass = add_weights(state, raised, powers, TURNED)
            # Reading the values any sooner takes so many registers that fewer programs fit.
            value = READ(values, start, BLOCK_N, DIM, EDGE)
            state = add_values(state[0], decay, powers, value, TURNED), raised, mass
    return state


@triton.jit
def _attend(
    query, keys, values, start, N, scale, causal, split, splits,
    READ: tl.constexpr, BLOCK_N: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    BLOCK_M: tl.constexpr = query.shape[0]
    limit = tl.where(causal != 0, tl.minimum(start + 1 + tl.arange(0, BLOCK_M), N), N)
    whole = tl.where(causal != 0, tl.minimum(start + 1, N), N) // BLOCK_N * BLOCK_N
    last = tl.where(causal != 0, tl.minimum(start + BLOCK_M, N), N)
    first = 0
    if splits is not None:
        first, last = share(0, last, split, splits, BLOCK_N)
        whole = tl.maximum(tl.minimum(whole, last), first)
    scale *= LOG2_E
    state = empty_state(BLOCK_M, BLOCK_N, query.shape[1], TURNED)
    if not TURNED:  # With few queries, masks cost less than starting a second loop does.
        state = _absorb(
            state, query, keys, values, first, whole, limit, scale, READ, BLOCK_N, False, False
        )
        first = whole
    return _absorb(
        state, query, keys, values, first, last, limit, scale, READ, BLOCK_N, True, TURNED
    )


@triton.jit
def _place(M, heads, BLOCK_M: tl.constexpr):
    """Batch, head and first query. Later queries go first: under a causal mask they take longer."""
    blocks = tl.cdiv(M, BLOCK_M)
    pair = tl.program_id(0) // blocks
    return pair // heads, pair % heads, (blocks - 1 - tl.program_id(0) % blocks) * BLOCK_M


@triton.jit
def attention(
    q, k, v, out, parts, heads, group, M, N, dim, scale, causal, splits,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr = False,
):  # fmt: skip
    """M queries meet N keys, and `group` heads of queries share a head of keys."""
    wait_for_earlier_kernels(START_NEXT=False)
    batch, head, start = _place(M, heads, BLOCK_M)
    queries = (q + batch * q_batch + head * q_head, q_row, M, dim)
    keys = (k + batch * k_batch + head // group * k_head, k_row, N, dim)
    values = (v + batch * v_batch + head // group * v_head, v_row, N, dim)
    query = _read_by_pointer(queries, start, BLOCK_M, DIM, True)
    split = tl.program_id(1)
    state = _attend(
        query, keys, values, start, N, scale, causal, split, splits,
        _read_by_pointer, BLOCK_N, TURNED,
    )  # fmt: skip
    start_next_kernel()
    row = start + tl.arange(0, BLOCK_M)
    place = (batch * heads + head).to(tl.int64) * M + row
    write_state(state, out, parts, place, row < M, dim, split, splits, TURNED)


@triton.jit
def attention_tma(
    q, k, v, out, heads, group, M, N, scale, causal,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """The same through Hopper's copy engine, which also fills and clips at the edges."""
    batch, head, start = _place(M, heads, BLOCK_M)
    query = _read_by_descriptor((q, batch, head), start, BLOCK_M, DIM, True)
    keys, values = (k, batch, head // group), (v, batch, head // group)
    total, _, mass = _attend(
        query, keys, values, start, N, scale, causal, None, None,
        _read_by_descriptor, BLOCK_N, False,
    )  # fmt: skip
    result = total * reciprocal(mass)[:, None]
    out.store([batch, head, start, 0], result.to(out.dtype).reshape(1, 1, BLOCK_M, DIM))
