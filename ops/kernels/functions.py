"""Functions of fp32 values, each as exact as the result's type T calls for."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def exp(x, T: tl.constexpr):
    return libdevice.exp(x) if tl.float32 == T else tl.exp2(x * 1.4426950408889634)


@triton.jit
def divide(x, y, T: tl.constexpr):
    return tl.div_rn(x, y) if tl.float32 == T else x / y


@triton.jit
def tanh(x, T: tl.constexpr):
    return libdevice.tanh(x) if tl.float32 == T else 1.0 - 2.0 / (1.0 + exp(2.0 * x, T))


@triton.jit
def normal_cdf(x, T: tl.constexpr):
    if tl.float32 == T:
        result = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        # A minimax fit of log2(cdf(-a)). Its relative error is 3e-6 up to a = 4, and it falls
        # for ever, so it needs no clamp. erf would make the kernel compute-bound.
        a = tl.abs(x)
        power = (-1.50225378e-06 * a + 5.59972403e-05) * a - 0.000893729515
        power = ((power * a + 0.00838843621) * a - 0.0537600222) * a - 0.458628087
        power = power * a - 1.15119604
        tail = tl.exp2(power * a - 1.0)
        result = tl.where(x > 0, 1.0 - tail, tail)
    return result


@triton.jit
def silu(x, T: tl.constexpr):
    return divide(x, 1.0 + exp(-x, T), T)


@triton.jit
def silu_slope(x, T: tl.constexpr):
    sigmoid = divide(1.0, 1.0 + exp(-x, T), T)
    return sigmoid * (1.0 + x * (1.0 - sigmoid))


@triton.jit
def gelu(x, T: tl.constexpr):
    return x * normal_cdf(x, T)


@triton.jit
def gelu_slope(x, T: tl.constexpr):
    return normal_cdf(x, T) + x * (0.3989422804014327 * exp(-0.5 * x * x, T))


@triton.jit
def _tanh_odds(x, T: tl.constexpr):
    """(1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), where u = sqrt(2 / pi) * (x + 0.044715 x^3)."""
    return exp(x * (-1.5957691216057308 - 0.07135481627260025 * (x * x)), T)


@triton.jit
def gelu_tanh(x, T: tl.constexpr):
    return divide(x, 1.0 + _tanh_odds(x, T), T)


@triton.jit
def gelu_tanh_slope(x, T: tl.constexpr):
    odds = _tanh_odds(x, T)
    sigmoid = divide(1.0, 1.0 + odds, T)
    complement = tl.where(x > 0, odds * sigmoid, 1.0 - sigmoid)
    inner_slope = 1.5957691216057308 + 0.21406444881780073 * (x * x)
    return sigmoid + x * (sigmoid * complement) * inner_slope


@triton.jit
def inverse_root(x, T: tl.constexpr):
    return tl.div_rn(1.0, tl.sqrt_rn(x)) if tl.float32 == T else tl.rsqrt(x)


@triton.jit
def average(total, count, T: tl.constexpr):
    count = count.to(tl.float32)
    return tl.div_rn(total, count) if tl.float32 == T else total / count
