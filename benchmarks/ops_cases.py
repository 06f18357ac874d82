"""What the benchmarks of kiln_ops time: each operator's inputs, peers and least traffic."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

TABLE = ("rms_norm", "layer_norm", "softmax", "swiglu", "gelu", "cross_entropy")
SHAPES = ((16384, 4096), (8192, 16384), (2048, 131072), (262144, 128), (16384, 4099))
OTHERS = (
    *("silu", "geglu", "add", "add_rms_norm", "add_layer_norm", "apply_rope"),
    *("static_quantize", "dynamic_quantize", "dynamic_quantize_fp8"),
)


class Case(NamedTuple):
    inputs: str
    """A letter for each: x a matrix, v a vector, s scales, t targets; q, k and c are rope's."""
    forward: float
    """The fewest passes over a matrix that the forward can make."""
    backward: float
    eager: Callable
    ours: Callable
    liger: Callable | None = None


def draw(letter: str, rows: int, cols: int, device: str, dtype=torch.bfloat16) -> torch.Tensor:
    if letter == "t":
        return torch.randint(cols, (rows,), device=device)
    if letter == "s":
        return torch.rand(cols, device=device) / 50 + 0.02
    heads = cols // 128
    shapes = {"x": (rows, cols), "v": (cols,), "c": (1, rows, 128)}
    shapes |= {"q": (1, rows, heads, 128), "k": (1, rows, heads // 4, 128)}
    tensor = torch.randn(shapes[letter], device=device, dtype=dtype)
    return tensor.transpose(1, 2) if letter in "qk" else tensor


def _rope(q, k, cos, sin):
    def turned(x):
        return x * cos[:, None] + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin[:, None]

    return turned(q), turned(k)


def _dynamic(x, dtype=torch.int8):
    scale = x.abs().amax(-1, keepdim=True).float() / (127 if dtype == torch.int8 else 448)
    return ((x / scale).round() if dtype == torch.int8 else x / scale).to(dtype), scale


def _added(norm):
    def fused(x, residual, *vectors):
        total = x + residual
        return norm(total, x.shape[-1:], *vectors, 1e-6), total

    return fused


def cases(ops, liger) -> dict[str, Case]:
    fp8 = torch.float8_e4m3fn
    return {
        "rms_norm": Case(
            "xv", 2, 3,
            lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
            lambda x, w: ops.rms_norm(x, w.shape, w, 1e-6),
            lambda x, w: liger.liger_rms_norm(x, w, 1e-6),
        ),
        "layer_norm": Case(
            "xvv", 2, 3,
            lambda x, w, b: F.layer_norm(x, w.shape, w, b),
            lambda x, w, b: ops.layer_norm(x, w.shape, w, b),
            lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-5),
        ),
        "softmax": Case(
            "x", 2, 3, lambda x: F.softmax(x, -1), lambda x: ops.softmax(x, -1),
            lambda x: liger.liger_softmax(x),
        ),
        "swiglu": Case(
            "xx", 3, 5, lambda a, b: F.silu(a) * b, ops.swiglu,
            lambda a, b: liger.liger_swiglu(a, b),
        ),
        "gelu": Case("x", 2, 3, F.gelu, ops.gelu),
        # Liger computes this gradient in its forward, so here "backward" times both directions.
        "cross_entropy": Case(
            "xt", 1, 2, F.cross_entropy, ops.cross_entropy,
            lambda x, t: liger.liger_cross_entropy(x, t),
        ),
        "silu": Case("x", 2, 3, F.silu, ops.silu),
        "geglu": Case(
            "xx", 3, 5,
            lambda a, b: F.gelu(a, approximate="tanh") * b,
            lambda a, b: ops.geglu(a, b, "tanh"),
            lambda a, b: liger.liger_geglu(a, b),
        ),
        "add": Case("xx", 3, 0, torch.add, ops.add),
        "mul": Case("xx", 3, 0, torch.mul, ops.mul),
        "add_rms_norm": Case(
            "xxv", 4, 4, _added(F.rms_norm),
            lambda x, r, w: ops.add_rms_norm(x, r, w.shape, w, 1e-6),
        ),
        "add_layer_norm": Case(
            "xxvv", 4, 4, _added(F.layer_norm),
            lambda x, r, w, b: ops.add_layer_norm(x, r, w.shape, w, b, 1e-6),
        ),
        "apply_rope": Case(
            "qkcc", 2.5625, 2.5625, _rope, ops.apply_rope,
            lambda *inputs: liger.liger_rope(*inputs),
        ),
        "static_quantize": Case(
            "xs", 1.5, 0, lambda x, s: (x / s).round().clamp(-128, 127).to(torch.int8),
            ops.static_quantize,
        ),
        "dynamic_quantize": Case("x", 1.5, 0, _dynamic, ops.dynamic_quantize),
        "dynamic_quantize_fp8": Case(
            "x", 1.5, 0, lambda x: _dynamic(x, fp8), lambda x: ops.dynamic_quantize(x, dtype=fp8)
        ),
    }  # fmt: skip
