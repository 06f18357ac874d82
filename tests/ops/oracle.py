"""PyTorch's way to compute each operator, and the rule by which ours is judged."""

import torch
import torch.nn.functional as F

# Between them, these reach each variant of the row kernels, at and around its limits.
WIDTHS = [
    *(1, 2, 7, 8, 9, 15, 17, 64, 100, 128, 136, 256, 257, 512, 520, 1024, 1031, 1032, 2048, 2055),
    *(3072, 4096, 4099, 4103, 4105, 8192, 8199, 8200, 16384, 16393, 32768, 50257, 131072),
]
if torch.cuda.is_available():  # A GPU has more variants.
    WIDTHS += [1536, 3079, 5120, 6144, 6151, 10240, 10248, 12288, 12295, 20480, 20488, 24576, 65536]
    WIDTHS += [384, 392, 519, 768, 1280, 2560, 14336, 14343, 16391]


def rows_for(cols):
    return max(11, min(301, 60_000 // cols))


def randn(*shape, like):
    """`like` is (dtype, device)."""
    return torch.randn(shape, device=like[1]).to(like[0])


def rotate(x, cos, sin):
    width = cos.shape[-1]
    low, high = x[..., :width].chunk(2, -1)
    turned = x[..., :width] * cos.unsqueeze(-3) + torch.cat([-high, low], -1) * sin.unsqueeze(-3)
    return torch.cat([turned, x[..., width:]], -1).to(x.dtype)


def apply_rope(q, k, cos, sin):
    return rotate(q, cos, sin), rotate(k, cos, sin)


def swiglu(gate, up):
    return F.silu(gate) * up


def geglu(gate, up, approximate="none"):
    return F.gelu(gate, approximate=approximate) * up


def add_rms_norm(x, residual, *rest):
    total = x + residual
    return F.rms_norm(total, *rest), total


def add_layer_norm(x, residual, *rest):
    total = x + residual
    return F.layer_norm(total, *rest), total


def linear_cross_entropy(x, weight, target, softcap=None, options=None, **named):
    logits = F.linear(x, weight)
    return F.cross_entropy(
        softcap * (logits / softcap).tanh() if softcap else logits, target, **named
    )


def function(name):
    return globals().get(name) or getattr(F, name, None) or getattr(torch, name)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _results(call, arguments, named, differentiated, gradients):
    """The outputs, then the gradients of the first `differentiated` floating-point arguments."""
    arguments = [each.detach() if is_float(each) else each for each in arguments]
    leaves = [each.requires_grad_() for each in list(filter(is_float, arguments))[:differentiated]]
    outputs = as_tuple(call(*arguments, **named))
    if not gradients:
        gradients += [torch.randn_like(each) for each in outputs]
    given = [g.to(each.dtype) for g, each in zip(gradients, outputs, strict=True)]
    found = torch.autograd.grad(outputs, leaves, given) if leaves else ()
    return [each.detach() for each in (*outputs, *found)]


def check(ops, name, *arguments, differentiated=9, **named):
    """Values and gradients are about as near to float64's as PyTorch's own are."""
    gradients, wide = [], [each.double() if is_float(each) else each for each in arguments]
    theirs = _results(function(name), arguments, named, differentiated, gradients)
    exact = _results(function(name), wide, named, differentiated, gradients)
    ours = _results(getattr(ops, name), arguments, named, differentiated, gradients)
    shapes = [tuple(each.shape) for each in arguments if isinstance(each, torch.Tensor)]
    for index, results in enumerate(zip(ours, theirs, exact, strict=True)):
        # Attention rounds its weights to the inputs' dtype, for the second matrix product.
        inner = results[0].dtype if "attention" in name else torch.float32
        assert_as_exact(*results, f"{name}{shapes}, result {index}", inner)


def assert_as_exact(ours, theirs, exact, what="", inner=torch.float32):
    """Judges `ours` by PyTorch's result, `theirs`, both as a whole and element by element.

    `inner` is the narrowest dtype in which the operator keeps the terms of its sums.
    """
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), what
    rounded = exact.to(ours.dtype)
    finite = rounded.isfinite()
    torch.testing.assert_close(
        ours[~finite], rounded[~finite], equal_nan=True, msg=lambda text: f"{what}: {text}"
    )
    if not finite.any():
        return
    # PyTorch's fp16 sums can overflow on the way to a finite result.
    theirs = theirs.where(theirs.isfinite(), rounded)
    our_errors, their_errors = ((found.double() - exact)[finite].abs() for found in (ours, theirs))
    sizes, limits = exact[finite].abs(), torch.finfo(ours.dtype)
    _assert_close_as_a_whole(our_errors, their_errors, sizes, limits, what)
    _assert_each_close(our_errors, their_errors, sizes, limits, what, inner)


def _assert_close_as_a_whole(our_errors, their_errors, sizes, limits, what):
    """Our Euclidean error is at most twice PyTorch's."""
    error, allowed = our_errors.norm(), their_errors.norm()
    if len(sizes) < 1000:  # On a few values, PyTorch's error can be nil by luck.
        allowed = max(allowed, sizes.norm() * limits.eps / 2)
    assert error <= 2 * allowed, f"{what}: the error is {error:.3g}, and PyTorch's {allowed:.3g}"


def _assert_each_close(our_errors, their_errors, sizes, limits, what, inner):
    """Each element is within two ulps of its value, plus what cancellation can cost.

    That cost is the most by which one of PyTorch's elements is over an ulp off, and no less than
    the noise of rounding the terms of a sum: the largest in fp32, or usual ones in `inner`.
    """
    ulps = sizes.clamp(min=limits.smallest_normal) * limits.eps
    usual, fp32 = sizes.square().mean().sqrt(), torch.finfo(torch.float32)
    noise = max(fp32.eps * max(sizes.max(), 4 * usual), torch.finfo(inner).eps / 2 * usual)
    allowed = 2 * ulps + 4 * max((their_errors - ulps).max(), noise)
    worst = (our_errors - allowed).nan_to_num(torch.inf).argmax()
    assert our_errors[worst] <= allowed[worst], (
        f"{what}: an element of size {sizes[worst]:.3g} is off by {our_errors[worst]:.3g},"
        f" and may be by {allowed[worst]:.3g}"
    )
