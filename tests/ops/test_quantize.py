"""Codes are compared exactly: each is the correctly rounded quotient."""

import pytest
import torch
from ops.oracle import WIDTHS, assert_as_exact, randn, rows_for

FP8 = torch.float8_e4m3fn


def codes(quotient, kind):
    return quotient.to(kind) if kind == FP8 else quotient.round().clamp(-128, 127).to(kind)


def assert_quantized(found, smoothed, kind):
    largest = smoothed.abs().amax(-1, keepdim=True)
    scale = (largest.double() / (448 if kind == FP8 else 127)).float()
    assert torch.equal(found[1], scale)
    assert found[0].dtype == kind
    assert torch.equal(found[0].float(), codes(smoothed / scale, kind).float())


@pytest.mark.parametrize("cols", [1, 100, 256, 5000])
def test_static(ops, dtype, device, cols):
    x = randn(3, 11, cols, like=(dtype, device))
    for shape in (1,), (cols,):
        scale = torch.rand(shape, device=device) / 50 + 0.002
        assert torch.equal(ops.static_quantize(x, scale), codes(x.float() / scale, torch.int8))


def test_static_rounds_ties_to_even_and_saturates(ops, device):
    x = torch.tensor([0.5, 1.5, -2.5, 127.5, -1e30, torch.inf, torch.nan], device=device)
    found = ops.static_quantize(x, torch.ones((), device=device))
    assert found.tolist() == [0, 2, -2, 127, -128, 127, 0]


@pytest.mark.parametrize("kind", [torch.int8, FP8])
def test_dynamic(ops, dtype, device, kind):
    for cols in WIDTHS:
        x, smooth = randn(rows_for(cols), cols, like=(dtype, device)), torch.rand(cols).to(device)
        assert_quantized(ops.dynamic_quantize(x, dtype=kind), x.float(), kind)
        assert_quantized(ops.dynamic_quantize(x, smooth, kind), x.float() * smooth, kind)


def test_every_fp8_code_and_tie(ops, device):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16)
    x = x[x.abs() <= 448]
    found, scale = ops.dynamic_quantize(x, dtype=FP8)
    assert scale.item() == 1
    assert torch.equal(found.view(torch.uint8), x.to(FP8).view(torch.uint8))


@pytest.mark.parametrize("kind", [torch.int8, FP8])
@pytest.mark.parametrize("cols", [8, 20000])
def test_dynamic_of_zeros_and_what_is_not_finite(ops, device, kind, cols):
    x = torch.zeros(3, cols, device=device)
    x[1, -1], x[2, -1] = torch.nan, -torch.inf
    found, scale = ops.dynamic_quantize(x, dtype=kind)
    expected = torch.tensor([1, torch.nan, torch.inf], device=device)
    torch.testing.assert_close(scale[:, 0], expected, equal_nan=True)
    restored = found.float() * scale
    assert not restored[0].any()
    assert restored[1:].isnan().all()


@pytest.mark.parametrize("kind", [torch.int8, FP8])
@pytest.mark.parametrize(("experts", "cols"), [(1, 64), (8, 3000), (200, 96), (3, 20000)])
def test_moe(ops, dtype, device, kind, experts, cols):
    counts = torch.randint(5, (experts,), device=device)
    counts[0] = 3
    x = randn(int(counts.sum()), cols, like=(dtype, device))
    smooth = torch.rand(experts, cols, device=device) + 0.1
    found = ops.moe_dynamic_quantize(x, smooth, counts.int(), kind)
    assert_quantized(found, x.float() * smooth.repeat_interleave(counts, 0), kind)


def test_moe_gives_uncounted_tokens_to_the_last_expert(ops, device):
    x, smooth = torch.randn(6, 16, device=device), torch.rand(2, 16, device=device)
    found = ops.moe_dynamic_quantize(x, smooth, torch.tensor([2, 1], device=device))
    assert_quantized(found, x * smooth[[0, 0, 1, 1, 1, 1]], torch.int8)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (3, 200, 512), (40, 72, 1000), (130, 300, 77), (1200, 520, 272), (4, 5, 0)]
)
def test_linear(ops, dtype, device, sizes):
    rows, features, depth = sizes
    a = torch.randint(-128, 128, (rows, depth), dtype=torch.int8, device=device)
    b = torch.randint(-128, 128, (features, depth), dtype=torch.int8, device=device)
    product, bias = a.double() @ b.double().T, randn(features, like=(dtype, device))
    for shapes in [(rows, 1), (features,)], [(), ()]:
        left, right = (torch.rand(shape, device=device) / 100 for shape in shapes)
        plain, exact = product.float() * left * right, product * left * right
        found = ops.quantized_linear(a, b, left, right, None, dtype)
        assert_as_exact(found, plain.to(dtype), exact)
        found = ops.quantized_linear(a, b, left, right, bias, dtype)
        assert_as_exact(found, (plain + bias).to(dtype), exact + bias)


def test_linear_sums_exactly_at_the_greatest_depth(ops, device):
    a = torch.full((1, 131071), -128, dtype=torch.int8, device=device)
    one = torch.ones((), device=device)
    assert ops.quantized_linear(a, a, one, one, dtype=torch.float32).item() == 131071 * 128**2
    with pytest.raises(ValueError, match="could overflow"):
        ops.quantized_linear(a.repeat(1, 2), a.repeat(1, 2), one, one)


def test_linear_module_is_near_the_original(ops, device):
    linear, x = torch.nn.Linear(256, 96, device=device), torch.randn(2, 7, 256, device=device)
    assert (ops.nn.QuantizedLinear(linear)(x) - linear(x)).norm() < 0.015 * linear(x).norm()
