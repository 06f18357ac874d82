"""How a program finds its rows, and the pieces in which it reads them.

A program takes ROWS rows. It holds the first PIECES * BLOCK columns of each in registers, between
the pass that reduces and the pass that writes. A tile's width must be a power of two, so several
pieces fit a width such as 5,120 with few idle threads. Where STEP is not 0, the rest of the row is
read twice, STEP columns at a time.

Rows of an odd width do not start on a 16-byte boundary, which would rule out wide accesses. With
PHASES = 8, each row is split into an aligned body and a rim of up to 7 elements on either side.
Rows that lie 8 apart have their bodies at the same columns, so a program takes such rows, and
needs to read a vector of weights only once.

A reduction across threads costs barriers. So each piece is first folded to one value for each
thread, its lane, and the lanes of all the pieces are reduced together, once.
"""

import triton
import triton.language as tl

# Eviction policies. For a wide row's second reading to hit the cache, all else must give way.
USUAL, AGAIN, DONE = tl.constexpr(""), tl.constexpr("evict_last"), tl.constexpr("evict_first")


@triton.jit
def locate(tile, rows, cols, ROWS: tl.constexpr, PHASES: tl.constexpr):
    """The tile's row numbers, and its span, which `piece` and `rim` take."""
    tile = tile.to(tl.int64)
    first = tile // PHASES * (PHASES * ROWS) + tile % PHASES
    row = first + tl.arange(0, ROWS)[:, None] * PHASES
    head = (-first * cols) & (PHASES - 1)
    if PHASES == 1:
        start = row * cols
        length = cols
    else:
        # Dividing and multiplying tells the compiler that these are multiples.
        start = (row * cols + head) // PHASES * PHASES
        length = (cols - head) // PHASES * PHASES
    return row, (start, length, head, cols, row < rows)


@triton.jit
def piece(span, at, WIDTH: tl.constexpr):
    """WIDTH elements of each body, from `at` on: (offsets, mask, columns, mask of the columns)."""
    start, length, head, _, live = span
    lane = tl.arange(0, WIDTH)[None, :]
    inside = lane < tl.minimum(length - at, WIDTH).to(tl.int32)
    return (start + at) + lane, live & inside, (head + at) + lane, inside


@triton.jit
def rim(span, FOLD: tl.constexpr):
    """The elements before and after each body, one to a lane, in the form that `piece` gives."""
    start, length, head, cols, live = span
    lane = tl.arange(0, 16 if FOLD[0] == 1 else FOLD[0])[None, :]
    column = tl.where(lane < head, lane, lane + length)
    return start - head + column, live & (column < cols), column, column < cols


@triton.jit
def held(
    span, at, BLOCK: tl.constexpr, PIECES: tl.constexpr, PHASES: tl.constexpr, FOLD: tl.constexpr
):
    """A tuple of the pieces that stay in registers, from column `at` on, and then the rim."""
    places = (piece(span, at, BLOCK),)
    for index in tl.static_range(1, PIECES):
        places += (piece(span, at + index * BLOCK, BLOCK),)
    if PHASES > 1:
        places += (rim(span, FOLD),)
    return places


@triton.jit
def steps(span, HELD: tl.constexpr, STEP: tl.constexpr):
    """How many pieces follow the first HELD columns."""
    return tl.cdiv(tl.maximum(span[1] - HELD, 0), STEP).to(tl.int32)


@triton.jit
def step(span, index, HELD: tl.constexpr, STEP: tl.constexpr):
    return piece(span, HELD + index.to(tl.int64) * STEP, STEP)


@triton.jit
def read(tensor, where, other=0.0, POLICY: tl.constexpr = USUAL):
    return tl.load(tensor + where[0], mask=where[1], other=other, eviction_policy=POLICY)


@triton.jit
def read_all(tensor, places, other=0.0, POLICY: tl.constexpr = USUAL):
    return [read(tensor, where, other, POLICY) for where in places]


@triton.jit
def read_vector(pointers, mask):
    """In fp32. The `mask` may be None, which saves a CPU's loop a check at every step."""
    values = tl.load(pointers) if mask is None else tl.load(pointers, mask=mask, other=0.0)
    return values.to(tl.float32)


@triton.jit
def write(tensor, where, value, POLICY: tl.constexpr = USUAL):
    tl.store(tensor + where[0], value, mask=where[1], eviction_policy=POLICY)


@triton.jit
def prefetch(tensor, row, rows, cols, BLOCK: tl.constexpr, PIECES: tl.constexpr):
    """On NVIDIA, asks the L2 cache for a row's first PIECES * BLOCK columns, and does not wait."""
    EACH: tl.constexpr = 512 // tensor.dtype.element_ty.primitive_bitwidth
    COUNT: tl.constexpr = triton.next_power_of_2(PIECES * BLOCK // EACH)
    column = tl.minimum(tl.arange(0, COUNT) * EACH, tl.minimum(cols, PIECES * BLOCK) - 1)
    address = (tensor + tl.minimum(row, rows - 1) * cols + column).to(tl.int64)
    if tl.target_info.is_cuda():
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [address], tl.int32, False, 1
        )


@triton.jit
def read_columns(vector, where, present, other, POLICY: tl.constexpr = USUAL):
    """A vector with one entry for each column, or `other` if it is not `present`."""
    mask = where[3] & (present != 0)
    return tl.load(vector + where[2], mask=mask, other=other, eviction_policy=POLICY)


@triton.jit
def row_sum(tile):
    """A column, or for one row a scalar, which does not drag its tile's layout into others."""
    sums = tl.sum(tile.to(tl.float32), axis=1)
    return tl.sum(sums, axis=0) if tile.shape[0] == 1 else sums[:, None]


@triton.jit
def add_pairs(first, second, other_first, other_second):
    return first + other_first, second + other_second


@triton.jit
def row_sums(first, second):
    """`row_sum` of two tiles of lanes, for the barriers of one."""
    firsts, seconds = tl.reduce((first, second), 1, add_pairs)
    if first.shape[0] == 1:
        sums = tl.sum(firsts, axis=0), tl.sum(seconds, axis=0)
    else:
        sums = firsts[:, None], seconds[:, None]
    return sums


@triton.jit
def row_max(tile):
    tops = tl.max(tile, axis=1)
    return tl.max(tops, axis=0) if tile.shape[0] == 1 else tops[:, None]


@triton.constexpr_function
def folding(dtype, num_warps, block, step=0, rows=1):
    """How Triton deals a piece to threads: their number, and the run that each gets at a time.

    A CPU's variant sets no `num_warps`, and has one lane. A wrong guess here only costs time.
    Several rows that are held whole are not folded, since Triton would then move their tiles.
    """
    if rows > 1 and num_warps and not step:
        return block, 1
    run = 128 // dtype.primitive_bitwidth
    return max(1, min(32 * num_warps, block // run, (step or block) // run)), run


@triton.jit
def _dealt(tile, FOLD: tl.constexpr):
    return tl.reshape(tile, (tile.shape[0], tile.shape[1] // FOLD[0] // FOLD[1], FOLD[0], FOLD[1]))


@triton.jit
def fold_sum(tile, FOLD: tl.constexpr):
    tile = tile.to(tl.float32)
    if FOLD[0] == 1:
        lanes = tl.sum(tile, axis=1, keep_dims=True)
    elif tile.shape[1] == FOLD[0]:  # A rim, or a tile that is not folded
        lanes = tile
    else:
        lanes = tl.sum(tl.sum(_dealt(tile, FOLD), axis=3), axis=1)
    return lanes


@triton.jit
def fold_max(tile, FOLD: tl.constexpr):
    if FOLD[0] == 1:
        lanes = tl.max(tile, axis=1, keep_dims=True)
    elif tile.shape[1] == FOLD[0]:  # A rim, or a tile that is not folded
        lanes = tile
    else:
        lanes = tl.max(tl.max(_dealt(tile, FOLD), axis=3), axis=1)
    return lanes


@triton.jit
def fold_sums(tiles, FOLD: tl.constexpr):
    lanes = fold_sum(tiles[0], FOLD)
    for index in tl.static_range(1, len(tiles)):
        lanes += fold_sum(tiles[index], FOLD)
    return lanes


@triton.jit
def fold_maxima(tiles, FOLD: tl.constexpr):
    lanes = fold_max(tiles[0], FOLD)
    for index in tl.static_range(1, len(tiles)):
        lanes = tl.maximum(lanes, fold_max(tiles[index], FOLD))
    return lanes


@triton.jit
def widened(tiles):
    return [tile.to(tl.float32) for tile in tiles]


@triton.jit
def minus_lanes(tile, lanes, FOLD: tl.constexpr):
    """Each element, less the value of its lane."""
    if FOLD[0] == 1:
        result = tile - lanes
    else:
        result = tl.reshape(_dealt(tile, FOLD) - lanes[:, None, :, None], tile.shape)
    return result


@triton.jit
def zero_lanes(ROWS: tl.constexpr, FOLD: tl.constexpr):
    return tl.full((ROWS, FOLD[0]), 0.0, tl.float32)
