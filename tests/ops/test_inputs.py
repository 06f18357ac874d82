"""Awkward inputs, which work, and wrong ones, which raise."""

import os

import pytest
import torch
import torch.nn.functional as F
from ops.oracle import as_tuple, check, randn

from ops import oracle

INF, NAN = torch.inf, torch.nan


def labels(x):
    return torch.arange(x.shape[:-1].numel(), device=x.device).view(x.shape[:-1]) % x.shape[-1]


# Each operator's arguments, made from one tensor.
ARGUMENTS = {
    "gelu": lambda x: (x,),
    "silu": lambda x: (x,),
    "swiglu": lambda x: (x, x),
    "geglu": lambda x: (x, x, "tanh"),
    "add": lambda x: (x, x),
    "mul": lambda x: (x, x),
    "softmax": lambda x: (x, -1),
    "rms_norm": lambda x: (x, x.shape[-1:], None, 1e-6),
    "layer_norm": lambda x: (x, x.shape[-1:]),
    "add_rms_norm": lambda x: (x, x, x.shape[-1:], None, 1e-6),
    "add_layer_norm": lambda x: (x, x, x.shape[-1:]),
    "cross_entropy": lambda x: (x, labels(x), None, None, -100, None, "none"),
}
VIEWS = {
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: torch.cat([x, x], -1)[:, : x.shape[1]],
    "stepped": lambda x: x.repeat_interleave(2, -1)[:, ::2],
    "unaligned": lambda x: F.pad(x.flatten(), (1, 0))[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
    "1-d": lambda x: x[0],
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_views(ops, device, name):
    for cols in 64, 1001, 20000:
        for view in VIEWS.values():
            check(ops, name, *ARGUMENTS[name](view(randn(19, cols, like=(torch.bfloat16, device)))))


@pytest.mark.parametrize("view", list(VIEWS)[:-1])
def test_views_of_heads_weights_and_codes(ops, device, view):
    x = VIEWS[view](randn(96, 64, like=(torch.bfloat16, device)))
    heads = x.unflatten(0, (1, 2, 48))
    check(ops, "apply_rope", heads, heads, x[:48], x[48:], differentiated=2)
    check(ops, "scaled_dot_product_attention", heads, heads, heads, differentiated=0)
    check(ops, "layer_norm", x, (64,), x[0], x[1])
    assert all(map(torch.equal, ops.dynamic_quantize(x), ops.dynamic_quantize(x.contiguous())))


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_empty(ops, device, name, shape):
    if name == "cross_entropy" and shape == (3, 0):
        x, target = torch.ones(shape, device=device), torch.full((3,), -100, device=device)
        assert ops.cross_entropy(x, target, reduction="sum") == 0
    else:
        check(ops, name, *ARGUMENTS[name](torch.ones(shape, device=device)))


def test_empty_and_0d_elsewhere(ops, device):
    def ones(*shape):
        return torch.ones(shape, device=device)

    check(ops, "softmax", ones(), 0)
    check(ops, "layer_norm", ones(0, 4), (4,), ones(4), ones(4))
    check(ops, "cross_entropy", ones(0, 4), ones(0).long())
    check(ops, "cross_entropy", ones(2, 4), ones(2).long(), ignore_index=1)
    for batch, length in (0, 3), (2, 0):
        q, table = ones(batch, 2, length, 8), ones(length, 8)
        check(ops, "apply_rope", q, q, table, table, differentiated=2)
        assert ops.scaled_dot_product_attention(q, q, q).shape == q.shape
    assert not ops.scaled_dot_product_attention(ones(2, 3, 8), *ones(2, 2, 0, 8)).any()
    assert [each.shape for each in ops.dynamic_quantize(ones(0, 4))] == [(0, 4), (0, 1)]
    assert ops.dynamic_quantize(ones(2, 0))[1].tolist() == [[1], [1]]
    assert ops.dynamic_quantize(ones())[0] == 127
    assert ops.static_quantize(ones(), ones() / 4) == 4


@pytest.mark.parametrize("name", ARGUMENTS)
def test_nan_and_infinities(ops, dtype, device, name):
    for cols in 24, 1001, 40003:
        x = randn(12, cols, like=(dtype, device))
        for row, special in enumerate([NAN, INF, -INF]):
            x[row, 0], x[row + 3, cols // 2], x[row + 6, -1] = special, special, special
        x[9], x[10, :-1] = -INF, -INF
        # On the CPU and in float64, as PyTorch's faster kernels disagree with its own formulas:
        # some make gelu(inf) NaN, and some all of rms_norm's row if it holds an infinity.
        expected = as_tuple(oracle.function(name)(*ARGUMENTS[name](x.cpu().double())))
        for ours, theirs in zip(
            as_tuple(getattr(ops, name)(*ARGUMENTS[name](x))), expected, strict=True
        ):
            for kind in torch.isnan, torch.isposinf, torch.isneginf:
                assert torch.equal(kind(ours).cpu(), kind(theirs)), (cols, kind.__name__)


def test_softmax_of_rows_masked_with_the_lowest_number(ops, dtype, device):
    for cols in 64, 40000:
        x = torch.full((2, cols), torch.finfo(dtype).min, dtype=dtype, device=device)
        x[1, -3:] = 1
        torch.testing.assert_close(ops.softmax(x, -1), x.softmax(-1))


@pytest.fixture
def huge(device):
    if device == "cpu" and not os.environ.get("KILN_OPS_HUGE"):
        pytest.skip("needs huge memory, 20 GB; set KILN_OPS_HUGE=1")
    x = torch.empty(2**19 + 8, 4096, dtype=torch.bfloat16, device=device)
    return x.copy_(torch.randn(4096, device=device))


@pytest.mark.parametrize("name", ["gelu", "swiglu", "rms_norm", "softmax", "cross_entropy"])
def test_more_than_2_to_the_31_elements(ops, huge, name):
    def last_rows(x):
        x = x.detach().requires_grad_()
        arguments = list(ARGUMENTS[name](x))
        if name == "cross_entropy":
            arguments[1].fill_(7)
        out = getattr(ops, name)(*arguments)
        return out[-8:].clone(), torch.autograd.grad(out, x, out)[0][-8:].clone()

    huge[-8:].normal_()
    # Fewer rows than this would get other variants, which sum in another order.
    assert all(map(torch.equal, last_rows(huge), last_rows(huge[-300:].clone())))


def test_more_than_2_to_the_31_elements_elsewhere(ops, huge):
    huge[-8:].normal_()
    assert torch.equal(ops.dynamic_quantize(huge)[0][-8:], ops.dynamic_quantize(huge[-8:])[0])
    heads, (cos, sin) = huge.view(-1, 8, 32, 128), huge[-2:, :4096].view(2, 32, 128)
    found = ops.apply_rope(heads, heads[:, :1], cos, sin)[0][-1:].clone()
    assert torch.equal(found, ops.apply_rope(heads[-1:], heads[-1:], cos, sin)[0])
    row = huge.view(-1)
    row[-1] = 1000
    assert ops.softmax(row, 0)[-1] == 1


X, V, T, H = torch.ones(4, 8), torch.ones(8), torch.zeros(4).long(), torch.ones(1, 4, 4, 8)
Q = X.to(torch.int8)
ATTENTION = "scaled_dot_product_attention"


@pytest.mark.parametrize(
    ("name", "arguments", "error", "text"),
    [
        ("gelu", (X.double(),), NotImplementedError, "no binary for fp64"),
        ("gelu", (T[:0],), NotImplementedError, "no binary for i64"),
        ("gelu", (X, "fast"), ValueError, "'none' or 'tanh'"),
        ("add", (X, V), ValueError, r"shape \(8,\), not \(4, 8\)"),
        ("add", (X, 1), TypeError, "two tensors"),
        ("mul", (X, X.half()), ValueError, "must be fp32, but is fp16"),
        ("swiglu", (X, X.T), ValueError, "shape"),
        ("rms_norm", (X, (4,)), ValueError, "normalized_shape"),
        ("rms_norm", (V[0], ()), ValueError, "normalized_shape"),
        ("rms_norm", (X, (8,), V.half()), ValueError, "weight must be fp32"),
        ("layer_norm", (X, (8,), V, X), ValueError, "bias has the shape"),
        ("add_rms_norm", (X, V, (8,)), ValueError, "residual has the shape"),
        ("softmax", (X, 2), IndexError, "out of range"),
        ("cross_entropy", (X, T[:3]), ValueError, "target has the shape"),
        ("cross_entropy", (X, T.int()), ValueError, "target must be i64"),
        ("cross_entropy", (X, T + 8), IndexError, "target 8 is not one of 8"),
        ("cross_entropy", (X, X), NotImplementedError, "not probabilities"),
        ("apply_rope", (H, H[:, :, :2], X, X), ValueError, "number of heads"),
        ("apply_rope", (H, H, X[:3], X[:3]), ValueError, "cos has the shape"),
        ("apply_rope", (H, H, X.half(), X.half()), ValueError, "cos must be fp32"),
        (ATTENTION, (H, H, H, X), NotImplementedError, "no attn_mask"),
        (ATTENTION, (H, H[:, :2], H[:, :2]), ValueError, "enable_gqa"),
        (ATTENTION, (H, H[:, :3], H[:, :3]), ValueError, "cannot share"),
        (ATTENTION, (H, H, H[:, :, :2]), ValueError, "value has the shape"),
        (ATTENTION, (H.repeat(1, 1, 1, 32),) * 3, NotImplementedError, "at most 128"),
        ("static_quantize", (X, V[:4]), ValueError, "scale has the shape"),
        ("dynamic_quantize", (X, None, torch.int32), NotImplementedError, "torch.int8 or"),
        ("moe_dynamic_quantize", (X, X, T[:2]), ValueError, "smooth_scale has the shape"),
        ("quantized_linear", (Q, Q.T, V[0], V[0]), ValueError, "weight has the shape"),
        ("quantized_linear", (Q, Q, V, V[0]), ValueError, "input_scale has the shape"),
        ("quantized_linear", (X, Q, V[0], V[0]), ValueError, "must be i8"),
    ],
)
def test_refusals(ops, name, arguments, error, text):
    with pytest.raises(error, match=text):
        getattr(ops, name)(*arguments)


@pytest.mark.gpu
def test_mixed_devices_are_refused(ops):
    for name, *arguments in ("add", X), ("rms_norm", (8,), V), ("cross_entropy", T):
        with pytest.raises(ValueError, match="is on cpu"):
            getattr(ops, name)(X.cuda(), *arguments)


@pytest.mark.gpu
def test_a_class_that_does_not_exist_gives_nan_on_a_gpu(ops):
    losses = ops.cross_entropy(X.cuda(), torch.tensor([0, 8, -1, 2**40]).cuda(), reduction="none")
    assert losses.isnan().tolist() == [False, True, True, True]
