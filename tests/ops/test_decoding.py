"""The operators of decoding: paged attention, rope with the cache write, and the products."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from ops.oracle import assert_as_exact, check, rotate

PAGE = 64


@pytest.fixture
def randn(device, dtype):
    return lambda *shape: torch.randn(shape, device=device).to(dtype)


def agrees(ours, reference, *arguments):
    """`reference` is run in the arguments' own dtype, and in float64."""

    def widened(value):
        if isinstance(value, list):
            return [widened(item) for item in value]
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    assert_as_exact(ours, reference(*arguments), reference(*map(widened, arguments)))


def paged(randn, lengths, key_heads, dim, page=PAGE):
    """Caches whose pages are shuffled, and which hold NaN wherever no key is."""
    width = -(-max(lengths) // page)
    keys, values = randn(2, len(lengths) * width, page, key_heads, dim)
    table = torch.randperm(len(keys), device=keys.device).view(-1, width)
    for row, length in zip(table, lengths, strict=True):
        unused = torch.arange(length, width * page, device=keys.device)
        keys[row[unused // page], unused % page] = values[row[unused // page], unused % page] = (
            torch.nan
        )
    return keys, values, table.int(), torch.tensor(lengths, device=keys.device).int()


def attend(query, keys, values, table, lengths, starts, window=None):
    results, dim = [], query.shape[2]
    for row, length, (first, end) in zip(table, lengths, itertools.pairwise(starts), strict=True):
        k, v = (cache[row].flatten(0, 1)[:length].transpose(0, 1) for cache in (keys, values))
        index = torch.arange(length, device=query.device)
        distance = index[length - (end - first) :, None] - index
        mask = (distance >= 0) & (distance < (window or length))
        q = query[first:end].transpose(0, 1)
        # PyTorch's GPU kernels need a multiple of 8. It would otherwise compute all in fp32.
        padded = (F.pad(x[None], (0, -dim % 8)) for x in (q, k, v))
        result = F.scaled_dot_product_attention(*padded, mask, scale=dim**-0.5, enable_gqa=True)
        results.append(result[..., :dim])
    return torch.cat(results, dim=2)[0].transpose(0, 1)


@pytest.mark.parametrize("window", [None, 1, 37, 600])
@pytest.mark.parametrize(
    ("heads", "key_heads", "dim", "page"),
    [
        (9, 3, 64, 64),
        (20, 1, 128, 128),
        (2, 2, 40, 16),
        (8, 2, 128, 32),
        (4, 2, 36, 64),
        (15, 3, 99, 16),
    ],
)
def test_decoding_over_pages(ops, randn, heads, key_heads, dim, page, window):
    for lengths in [1300], [1, 64, 65, 700]:
        cache, query = paged(randn, lengths, key_heads, dim, page), randn(len(lengths), heads, dim)
        ours = ops.paged_attention(query, *cache, window=window)
        agrees(ours, attend, query, *cache, range(len(lengths) + 1), window)


@pytest.mark.parametrize("page", [16, 64])
@pytest.mark.parametrize("dim", [64, 128])
def test_a_few_more_heads_of_keys_than_a_gpu_has_multiprocessors(ops, randn, dim, page):
    cache, query = paged(randn, [1600, 70], 70, dim, page), randn(2, 140, dim)
    agrees(ops.paged_attention(query, *cache), attend, query, *cache, range(3))
    q, (k, v) = randn(1, 140, 1, dim), randn(2, 1, 140, 1600, dim)
    check(ops, "scaled_dot_product_attention", q, k, v, differentiated=0)


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize(
    ("heads", "key_heads", "dim", "page"), [(7, 1, 64, 64), (4, 2, 96, 64), (3, 1, 32, 16)]
)
def test_prefill_of_a_ragged_batch(ops, randn, device, heads, key_heads, dim, page, window):
    for lengths, counts in ([150, 9, 70, 300, 1], [150, 0, 3, 65, 1]), ([900, 800], [2, 1]):
        starts = list(itertools.accumulate(counts, initial=0))
        cache = paged(randn, lengths, key_heads, dim, page)
        query = randn(starts[-1], heads + 2, dim)[:, :heads]
        ours = ops.paged_attention(
            query, *cache, torch.tensor(starts, device=device), window=window
        )
        agrees(ours, attend, query, *cache, starts, window)


@pytest.mark.parametrize("page", [1, 256])
def test_other_pages_and_a_cache_with_its_heads_first(ops, randn, page):
    keys, values, *where = paged(randn, [70, 300], 2, 64, page)
    query = randn(2, 4, 64)
    caches = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (keys, values))
    agrees(
        ops.paged_attention(query, *caches, *where), attend, query, keys, values, *where, range(3)
    )


@pytest.mark.parametrize("page_size", [4, 16, 64])
@pytest.mark.parametrize("length", [100, 700])
def test_a_bad_page_or_length_spoils_only_its_own_sequence(ops, randn, length, page_size):
    keys, values, table, lengths = paged(randn, [length] * 3, 1, 64, page_size)
    query, capacity = randn(3, 2, 64), table.shape[1] * page_size
    good = ops.paged_attention(query, keys, values, table, lengths)
    for page, count in (
        *((page, length) for page in (-1, len(keys), 2**31 - 1, -(2**31), 2**32)),
        *((0, count) for count in (capacity + 1, 2**31 - 1, 2**32 + 5)),
    ):
        bad_table, bad_lengths = table.long(), lengths.long()
        bad_table[1, 1], bad_lengths[1] = page, count
        found = ops.paged_attention(
            query, keys.nan_to_num(), values.nan_to_num(), bad_table, bad_lengths
        )
        assert found[1].isnan().all()
        assert torch.equal(found[::2], good[::2])
    for count in 0, -(2**31):
        lengths[1] = count
        assert not ops.paged_attention(query, keys, values, table, lengths)[1].any()


@pytest.mark.parametrize("page", [2, 16, 64])
def test_pages_outside_the_window_may_be_given_up(ops, randn, page):
    keys, values, table, lengths = paged(randn, [500], 1, 64, page)
    lengths[0], oldest = 360, 340
    query = randn(1, 2, 64)
    expected = ops.paged_attention(query, keys, values, table, lengths, window=20)
    values[table[0, oldest // page], : oldest % page] = torch.nan
    table[0, : oldest // page] = table[0, -(-360 // page) :] = -1
    assert torch.equal(
        ops.paged_attention(query, keys, values, table, lengths, window=20), expected
    )


def test_bad_query_starts_stay_within_the_queries(ops, randn, device):
    cache, query = paged(randn, [600, 600], 1, 64), randn(6, 2, 64)

    def with_starts(*starts):
        return ops.paged_attention(query, *cache, torch.tensor(starts, device=device))

    expected = with_starts(0, 2, 6)
    assert torch.equal(with_starts(-(2**31), 2, 2**31 - 1), expected)
    assert not with_starts(6, 2, 0).any()
    short = with_starts(0, 2, 2)
    assert torch.equal(short[:2], expected[:2])
    assert not short[2:].any()


@pytest.mark.parametrize(("queries", "keys", "dim"), [(1, 4100, 128), (3, 1111, 64), (1, 520, 97)])
def test_unpaged_attention_splits_its_keys(ops, randn, queries, keys, dim):
    q, (k, v) = randn(1, 4, queries, dim), randn(2, 1, 2, keys, dim)
    check(ops, "scaled_dot_product_attention", q, k, v, enable_gqa=True, differentiated=0)


def rope(x, norm, angles):
    if norm is not None:
        x = F.rms_norm(x, norm.shape, norm, 1e-5)
    cos, sin = (1.25 * f(angles.to(torch.float64).repeat(1, 2)) for f in (torch.cos, torch.sin))
    return rotate(x.transpose(0, 1), cos.to(x.dtype), sin.to(x.dtype)).transpose(0, 1)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "key_heads", "dim"), [(9, 3, 64), (10, 10, 128), (2, 1, 6)])
def test_rope_and_cache(ops, randn, device, heads, key_heads, dim, normed):
    q, k, v = randn(7, heads + 2 * key_heads, dim).split([heads, key_heads, key_heads], dim=1)
    # The caches lie amid other memory, which must stay as it is.
    memory = randn(2, 5, PAGE, key_heads, dim)
    expected, (keys, values) = memory.clone(), memory[:, 1:4]
    positions = torch.tensor([0, 1, 99, 5000, 131071, 3, 3], device=device)
    slots = torch.tensor([3 * PAGE - 1, 0, PAGE, -1, 3 * PAGE, 2**40, 5], device=device)
    inv_freq = 1e4 ** -torch.arange(0, 1, 2 / dim, device=device)[: dim // 2]
    q_norm, k_norm = randn(2, dim) if normed else (None, None)
    named = {"scale": 1.25, "query_norm": q_norm, "key_norm": k_norm, "eps": 1e-5}
    rotated = ops.rope_and_cache(q, k, v, keys, values, positions, slots, inv_freq, **named)
    angles, kept = positions[:, None] * inv_freq, [0, 1, 2, 6]
    agrees(rotated, rope, q, q_norm, angles)
    written = keys.flatten(0, 1)[slots[kept]]
    agrees(written, rope, k[kept], k_norm, angles[kept])
    expected.flatten(1, 2)[:, PAGE + slots[kept]] = torch.stack([written, v[kept]])
    assert torch.equal(memory, expected)


def linear(x, weights, biases, norm, residual):
    if norm is not None:
        x = F.rms_norm(x, norm.shape, norm, 1e-5)
    joined = torch.cat([F.linear(x, *pair) for pair in zip(weights, biases, strict=True)], dim=-1)
    return joined if residual is None else joined + residual


@pytest.mark.parametrize("rows", [1, 3, 6, 11, 16, 32, 37, 70])
@pytest.mark.parametrize("depth", [576, 2500, 33, 2048, 4608])
def test_decode_linear(ops, randn, rows, depth):
    x, norm = randn(rows, depth), randn(depth)
    weights = [randn(size, depth) / 8 for size in (70, 263, 64)]
    biases, residual = [randn(70), None, randn(64)], randn(rows, 70)
    ours = ops.decode_linear(x, weights, biases, norm_weight=norm, eps=1e-5)
    agrees(ours, linear, x, weights, biases, norm, None)
    ours = ops.decode_linear(x, weights[0], residual=residual)
    agrees(ours, linear, x, weights[:1], [None], None, residual)


@pytest.mark.parametrize("rows", [1, 6, 20, 100, 200])
def test_decode_linear_with_many_outputs(ops, randn, rows):
    x, norm, weight = randn(rows, 136), randn(136), randn(8203, 136) / 8
    ours = ops.decode_linear(x, weight, norm_weight=norm, eps=1e-5)
    agrees(ours, linear, x, [weight], [None], norm, None)


@pytest.mark.parametrize("rows", [1, 6, 11, 20, 150])
@pytest.mark.parametrize(
    ("activation", "depth"), [("silu", 200), ("gelu", 1800), ("gelu_tanh", 4096)]
)
def test_decode_gated_linear(ops, randn, rows, activation, depth):
    def gated(x, weights, biases, norm):
        gate, up = linear(x, weights, biases, norm, None).chunk(2, dim=-1)
        if activation == "silu":
            return F.silu(gate) * up
        return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up

    x, norm, weights = randn(rows, 1, depth), randn(depth), list(randn(2, depth, 90).mT / 8)
    for biases in [None, None], list(randn(2, 90)):
        named = {"norm_weight": norm, "eps": 1e-5, "activation": activation}
        agrees(
            ops.decode_gated_linear(x, *weights, *biases, **named), gated, x, weights, biases, norm
        )


@pytest.mark.parametrize("rows", [1, 20])
def test_the_norm_copes_with_values_near_the_limit_of_fp16(ops, device, rows):
    x, weight = (
        torch.randn(rows, 128, device=device).half(),
        torch.randn(40, 128, device=device).half(),
    )
    x[:, 5], norm = 60000, torch.full_like(x[0], 4)
    ours = ops.decode_linear(x, weight, norm_weight=norm, eps=1e-5)
    agrees(ours, linear, x, [weight], [None], norm, None)


def test_empty_inputs(ops, device):
    def ones(*shape, dtype=None):
        return torch.ones(shape, device=device, dtype=dtype)

    cache, none = ones(2, PAGE, 1, 8), ones(0, dtype=torch.int32)
    assert ops.decode_linear(ones(0, 8), ones(5, 8)).shape == (0, 5)
    assert ops.decode_linear(ones(2, 8), ones(0, 8)).shape == (2, 0)
    assert ops.paged_attention(ones(0, 2, 8), cache, cache, none.view(0, 3), none).shape == (
        0,
        2,
        8,
    )
    heads = ones(0, 1, 8)
    assert ops.rope_and_cache(heads, heads, heads, cache, cache, none, none, ones(4)).shape == (
        0,
        1,
        8,
    )
    assert ops.sample(ones(0, 9)).shape == (0,)


def arguments_for_each(device):
    def randn(*shape):
        return torch.randn(shape, device=device)

    keys, values, table, lengths = paged(randn, [600, 20], 2, 16)
    keys, values, heads = keys.nan_to_num(), values.nan_to_num(), randn(3, 2, 2, 16)
    x, weight, numbers = randn(2, 16), randn(24, 16), torch.arange(2, device=device)
    return {
        "rope_and_cache": (*heads, keys, values, numbers, numbers, randn(8)),
        "paged_attention": (heads[0], keys, values, table, lengths),
        "decode_linear": (x, weight),
        "decode_gated_linear": (x, weight, weight),
        "sample": (x,),
    }


@pytest.mark.parametrize(
    ("name", "index", "change", "error", "message"),
    [
        ("paged_attention", 0, lambda q: q[:1], ValueError, "need query_starts"),
        ("paged_attention", 0, lambda q: q[:, :1], ValueError, "cannot share"),
        ("paged_attention", 0, lambda q: q[..., :8], ValueError, "key_cache has the shape"),
        ("paged_attention", 0, torch.Tensor.bfloat16, ValueError, "keys"),
        ("paged_attention", 2, lambda v: v[1:], ValueError, "value_cache has the shape"),
        ("paged_attention", 2, lambda v: v.mT.contiguous().mT, ValueError, "equal strides"),
        ("paged_attention", 3, torch.Tensor.float, ValueError, "page_table must hold int"),
        ("paged_attention", 4, lambda n: n[:1], ValueError, "lengths has the shape"),
        ("rope_and_cache", 1, lambda k: k[:, :1], ValueError, "key has the shape"),
        ("rope_and_cache", 6, lambda s: s[:1], ValueError, "slots has the shape"),
        ("rope_and_cache", 7, lambda f: f[:4], ValueError, "inv_freq has the shape"),
        ("decode_linear", 1, lambda w: w.T, ValueError, "a weight has the shape"),
        ("decode_linear", 1, lambda w: [w] * 4, ValueError, "1 to 3 weights"),
        ("decode_linear", 0, torch.Tensor.half, ValueError, "one dtype|w0"),
        ("decode_gated_linear", 2, lambda w: w[1:], ValueError, "up_weight has the shape"),
        ("sample", 0, lambda x: x[:, :0], ValueError, "logits has the shape"),
    ],
)
def test_bad_arguments_are_named(ops, name, index, change, error, message):
    arguments = list(arguments_for_each("cpu")[name])
    arguments[index] = change(arguments[index])
    with pytest.raises(error, match=message):
        getattr(ops, name)(*arguments)


def test_a_page_size_must_be_a_power_of_two(ops):
    query, keys, values, *where = arguments_for_each("cpu")["paged_attention"]
    with pytest.raises(NotImplementedError, match="power of two, not 12"):
        ops.paged_attention(query, keys[:, :12], values[:, :12], *where)


def test_the_operators_pass_opcheck(ops, device):
    given, operators = arguments_for_each(device), torch.ops.kiln_ops
    x, weight = given["decode_linear"]
    seed = torch.tensor([3], device=device)
    for operator, arguments in (
        (operators.rope_and_cache, (*given["rope_and_cache"], None, None, 1.0, 1e-6)),
        (operators.paged_attention, (*given["paged_attention"], None, 0.25, None)),
        (operators.decode_linear, (x, weight, weight, *[None] * 6, 1e-6, "silu")),
        (operators.sample, (x, None, seed, 1.0, 5, 0.9, 0.0, 1.0)),
    ):
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_the_operators_compile_into_one_graph(ops, device):
    def step(given):
        results = [getattr(ops, name)(*given[name]) for name in given if name != "sample"]
        return [*results, ops.sample(*given["sample"], top_k=3, seed=7), *given["rope_and_cache"]]

    results = []
    for function in step, torch.compile(step, backend="aot_eager", fullgraph=True):
        torch.manual_seed(1)
        results.append(function(arguments_for_each(device)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
