"""Values and gradients against float64."""

import pytest
import torch
from ops.oracle import WIDTHS, assert_as_exact, check, randn, rows_for

SIZES = [(3, 1000), (8192,), (5, 7, 1001)]
TANH = {"approximate": "tanh"}


@pytest.fixture
def like(dtype, device):
    return dtype, device


@pytest.mark.parametrize(("name", "named"), [("gelu", {}), ("gelu", TANH), ("silu", {})])
def test_activations(ops, like, name, named):
    for shape in SIZES:
        check(ops, name, randn(*shape, like=like) * 3, **named)


@pytest.mark.parametrize("name", ["gelu", "silu", "swiglu", "geglu", "add", "mul"])
def test_tiny_tensors_give_what_large_ones_do(ops, like, name):
    def results(part):
        leaves = [each[part].requires_grad_() for each in inputs]
        output = getattr(ops, name)(*leaves)
        return output, *torch.autograd.grad(output, leaves, inputs[0][part])

    inputs = [randn(9000, like=like) for _ in range(1 if name in ("gelu", "silu") else 2)]
    for part in 0, slice(1), slice(7):
        torch.testing.assert_close(results(part), [each[part] for each in results(...)])


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_gelu_is_within_an_ulp_at_every_16_bit_value(ops, device, narrow):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(narrow)
    x = x[x.isfinite()]
    exact = x.double() * torch.special.erfc(-x.double() / 2**0.5) / 2
    error = (ops.gelu(x).double() - exact).abs()
    # The absolute part is what fp16's subnormals, or fp32's 1 + erf(x), can tell apart.
    assert (error <= exact.abs() * torch.finfo(narrow).eps * 0.51 + 2**-24).all()


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("swiglu", {}),
        ("geglu", {}),
        ("geglu", TANH),
        ("mul", {}),
        ("add", {}),
        ("add", {"alpha": -2.5}),
    ],
)
def test_binary(ops, like, name, named):
    for shape in SIZES:
        check(ops, name, randn(*shape, like=like) * 3, randn(*shape, like=like), **named)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"])
def test_norms(ops, like, name):
    # In a row of one or two, the input's gradient is nothing but cancellation.
    for cols in WIDTHS:
        inputs = [randn(rows_for(cols), cols, like=like) + 0.5 for _ in range(1 + ("add" in name))]
        vectors = [randn(cols, like=like) for _ in range(1 + ("layer" in name))]
        check(ops, name, *inputs, (cols,), *vectors, 1e-5, differentiated=9 * (cols > 2))


@pytest.mark.parametrize("rows", [1, 8, 32, 33, 300, 1100, 4200])
def test_norms_of_any_number_of_rows(ops, device, rows):
    like, most = (torch.bfloat16, device), 300_000 if device == "cpu" else 30_000_000
    for cols in (cols for cols in WIDTHS if cols > 2 and rows * cols <= most):
        x, weight, bias = (randn(*shape, like=like) for shape in ((rows, cols), (cols,), (cols,)))
        # This sum is exact. Rounding it would decide the errors of a few values by luck.
        check(ops, "add_rms_norm", x, x * -0.5, (cols,), weight, 1e-5)
        check(ops, "layer_norm", x + 0.5, (cols,), weight, bias, 1e-5)


@pytest.mark.parametrize("cols", [24, 1001, 20000])
def test_norms_without_parameters(ops, like, cols):
    x, bias = randn(2, 5, cols, like=like), randn(cols, like=like)
    check(ops, "rms_norm", x, (cols,), None, 1e-6)
    check(ops, "layer_norm", x, (cols,))
    check(ops, "layer_norm", x, (cols,), None, bias)
    check(ops, "layer_norm", x, (5, cols), randn(5, cols, like=like))


@pytest.mark.parametrize("cols", [128, 1001, 4096, 4099, 9000])
def test_norms_of_more_rows_than_there_are_programs(ops, device, cols):
    like, rows = (torch.float32, device), (600_000 if device == "cpu" else 20_000_000) // cols
    x, weight, bias = randn(rows, cols, like=like), randn(cols, like=like), randn(cols, like=like)
    check(ops, "rms_norm", x, (cols,), weight, 1e-6)
    check(ops, "layer_norm", x, (cols,), weight, bias)


@pytest.mark.parametrize("cols", [96, 9000])
@pytest.mark.parametrize("learning", [[], [1], [2]])
def test_frozen_parameters_of_a_norm(ops, device, cols, learning):
    tensors = [torch.randn(shape, device=device) for shape in ((8, cols), (cols,), (cols,))]
    x, weight, bias = tensors
    leaves = [tensors[index].requires_grad_() for index in [0, *learning]]
    found, expected = (
        torch.autograd.grad(function(x, (cols,), weight, bias), leaves, x)
        for function in (ops.layer_norm, torch.nn.functional.layer_norm)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_rms_norm_has_the_default_eps_of_pytorch(ops, like):
    x = randn(8, 64, like=like) * 1e-3
    torch.testing.assert_close(ops.rms_norm(x, [64]), torch.nn.functional.rms_norm(x, [64]))


@pytest.mark.parametrize("cols", [1000, 100_000])
def test_layer_norm_far_from_zero(ops, device, cols):
    x = torch.randn(64, cols, device=device) + 1000
    check(ops, "layer_norm", x, (cols,))


def peaked_rows(cols):
    """A few large values decide a softmax's error in each row, so few rows leave it to luck."""
    return max(rows_for(cols), min(66, 2_000_000 // cols))


def test_softmax(ops, like):
    for cols in WIDTHS:
        check(ops, "softmax", randn(peaked_rows(cols), cols, like=like) * 2, -1)


@pytest.mark.parametrize("cols", [33000, 33001])
def test_wide_rows_whether_or_not_they_are_split(ops, device, cols):
    for rows in 1, 33 if device == "cpu" else 300:
        x = randn(rows, cols, like=(torch.bfloat16, device))
        check(ops, "softmax", x, -1)
        check(ops, "cross_entropy", x, targets([rows], cols, device), label_smoothing=0.1)


def test_a_row_of_more_steps_than_it_has_parts(ops, device):
    x = randn(2, 300_007, like=(torch.float32, device))
    check(ops, "softmax", x, -1)
    check(ops, "cross_entropy", x, targets([2], 300_007, device), differentiated=0)


@pytest.mark.parametrize("dim", [0, 1, 2, -2])
def test_softmax_along_any_axis(ops, like, dim):
    check(ops, "softmax", randn(9, 40, 33, like=like), dim)


def test_softmax_casts_first(ops, device):
    x = randn(5, 300, like=(torch.bfloat16, device))
    torch.testing.assert_close(ops.softmax(x, -1, dtype=torch.float32), x.float().softmax(-1))


def targets(shape, classes, device, ignored=-100):
    target = torch.randint(classes, shape, device=device)
    target.view(-1)[1::5] = ignored
    return target


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(ops, like, reduction, smoothing):
    for cols in WIDTHS if reduction != "sum" else [100]:
        x = randn(peaked_rows(cols), cols, like=like)
        target = targets([len(x)], cols, like[1])
        check(ops, "cross_entropy", x * 2, target, reduction=reduction, label_smoothing=smoothing)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy_options(ops, like, reduction):
    x, named = randn(40, 50, like=like), {"reduction": reduction}
    check(ops, "cross_entropy", x, targets([40], 50, x.device, 3), ignore_index=3, **named)
    weight = randn(50, like=like).abs()
    check(ops, "cross_entropy", x, targets([40], 50, x.device), weight, differentiated=1, **named)
    check(ops, "cross_entropy", x[0], torch.tensor(7, device=x.device), **named)
    check(ops, "cross_entropy", x.view(4, 10, 5, 10), targets([4, 5, 10], 10, x.device), **named)
    check(ops, "cross_entropy", x + 3000, targets([40], 50, x.device), **named)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2100, 8300])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_with_several_rows_to_a_program(ops, dtype, rows, smoothing):
    for cols in (cols for cols in WIDTHS if 1 < cols <= 12295):
        x, target = randn(rows, cols, like=(dtype, "cuda")), targets([rows], cols, "cuda")
        check(ops, "cross_entropy", x * 2, target, reduction="none", label_smoothing=smoothing)


def test_cross_entropy_under_autocast_takes_a_gradient_in_fp32(ops, device):
    x = randn(9, 300, like=(torch.float16, device)).requires_grad_()
    target, incoming = targets([9], 300, device), torch.full((9,), 70000.0, device=device)
    with torch.autocast(device, torch.float16):
        losses = ops.cross_entropy(x, target, reduction="none")
    exact = torch.nn.functional.cross_entropy(x.float(), target, reduction="none")
    ours, theirs = (torch.autograd.grad(loss, x, incoming)[0] for loss in (losses, exact))
    torch.testing.assert_close(ours, theirs)


def test_cross_entropy_of_many_rows(ops, device):
    x = torch.randn(200_000, 24, device=device)
    check(ops, "cross_entropy", x, targets([200_000], 24, device))


@pytest.mark.parametrize(
    ("dim", "width"), [(64, 64), (128, 128), (80, 80), (256, 256), (6, 6), (128, 32), (77, 10)]
)
@pytest.mark.parametrize("leading", [(3, 37), (1, 37), (37,)])
def test_rope(ops, like, dim, width, leading):
    q, k = randn(3, 37, 6, dim, like=like).transpose(1, 2), randn(3, 2, 37, dim, like=like)
    tables = [randn(*leading, width, like=like) for _ in range(2)]
    check(ops, "apply_rope", q, k, *tables, differentiated=2)
    check(ops, "apply_rope", q, k, *(each.float() for each in tables), differentiated=2)


def test_rope_with_heads_last(ops, like):
    q, k = randn(2, 9, 4, 64, like=like), randn(2, 9, 1, 64, like=like)
    cos, sin = randn(2, 2, 9, 64, like=like)
    expected = ops.apply_rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    for found, each in zip(ops.apply_rope(q, k, cos, sin, 2), expected, strict=True):
        assert found.is_contiguous()
        assert torch.equal(found, each.transpose(1, 2))


@pytest.mark.parametrize("half", [5, 64])
def test_rotary_tables(ops, dtype, device, half):
    positions = torch.randint(131072, (3, 50), device=device)
    frequencies = 500000.0 ** -torch.linspace(0, 1, half, device=device)
    angles = (positions[..., None].float() * frequencies).repeat(1, 1, 2)
    tables = ops.rotary_tables(positions, frequencies, dtype, 1.25)
    for found, wave in zip(tables, [torch.cos, torch.sin], strict=True):
        assert_as_exact(found, (wave(angles) * 1.25).to(dtype), wave(angles.double()) * 1.25)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 40, 97])
def test_attention(ops, like, dim, causal):
    for queries, keys in (1, 1), (1, 333), (5, 70), (128, 128), (300, 300), (77, 260), (260, 77):
        q = randn(2, queries, 4, dim, like=like).transpose(1, 2)
        k, v = randn(2, 2, 2, keys, dim, like=like)
        named = {"is_causal": causal, "enable_gqa": True, "differentiated": 0}
        check(ops, "scaled_dot_product_attention", q, k, v, **named)


@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 3)])
@pytest.mark.parametrize("scale", [0.3, -0.3, 0.0])
def test_attention_ranks_and_scales(ops, device, leading, scale):
    q, k, v = torch.randn(3, *leading, 150, 64, device=device)
    check(ops, "scaled_dot_product_attention", q, k, v, scale=scale, differentiated=0)
