"""Recognizes norms and gated MLPs by their formulas, and computes them with the operators."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._elementwise import GATED
from .._gated import PROJECTED, gate_and_up, packed_swiglu
from .._norms import layer_norm, normalize, rms_norm
from .._operator import DTYPES, PLAIN, autocast_dtype, autocasting
from .._private import intercepted
from .._sharded import is_sharded
from .replacing import Replacement, why_not_plain
from .terms import Term, Unrecognized, norm
from .tracing import Assumptions, Formula, ModuleFormula, called, trace_module

_X = Term("x", torch.float32)


def _gelu_tanh_spelled_out(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + (math.sqrt(2.0 / math.pi) * (x + 0.044715 * x.pow(3.0))).tanh())


# Each activation, with the gated operator that has it. They take tensors and terms alike.
_ACTIVATIONS: tuple[tuple[str, Callable[[Tensor], Tensor]], ...] = (
    ("swiglu", functional.silu),
    ("geglu", functional.gelu),
    ("geglu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
    ("geglu_tanh", _gelu_tanh_spelled_out),
)
_EAGER = dict(reversed(_ACTIVATIONS))


def is_supported(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype in DTYPES


def why_not_linear(module: nn.Module) -> str | None:
    """How calling the module differs from `linear(x, module.weight, module.bias)`."""
    if type(module).forward is not nn.Linear.forward or hasattr(module, "parametrizations"):
        return "is wrapped, or is not a linear layer"
    return why_not_plain(module)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether we may do a linear layer's work. FSDP2's weights are plain only during a call."""
    return why_not_linear(module) is None and type(module.weight) in PLAIN


@dataclass(frozen=True)
class Norm(Replacement):
    operator: str
    eps: float
    weight: str | None
    bias: str | None
    offset: float
    """It is added to the weight."""
    formula: Formula
    assumptions: Assumptions

    def __call__(self, module: nn.Module, /, *positional: object, **named: object) -> object:
        x = positional[0] if len(positional) == 1 and not named else None
        weight = getattr(module, self.weight) if self.weight else None
        bias = getattr(module, self.bias) if self.bias else None
        if not (is_supported(x) and self._fits(x, weight, bias) and self.assumptions.hold(module)):
            return super().__call__(module, *positional, **named)
        inner = x.dtype if weight is None else weight.dtype
        dtype = self.formula.dtypes[x.dtype, inner]
        if inner != x.dtype:
            x, weight, bias = x.float(), weight.float(), None if bias is None else bias.float()  # type: ignore[union-attr]
        shape = (x.shape[-1],)
        if self.offset:
            result = normalize("rms_norm", (x,), shape, weight, None, self.eps, self.offset)
        elif self.operator == "rms_norm":
            result = rms_norm(x, shape, weight, self.eps)
        else:
            result = layer_norm(x, shape, weight, bias, self.eps)
        return result if result.dtype is dtype else result.to(dtype)

    def _fits(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
        widened = self.formula.widens and autocasting() and autocast_dtype(x)
        if not x.ndim or (widened and x.dtype != torch.float32):
            return False
        for name, vector in (self.weight, weight), (self.bias, bias):
            if name and not (is_supported(vector) and vector.shape == (x.shape[-1],)):
                return False
            if name and is_sharded(vector) != is_sharded(x):
                return False
        return bias is None or (weight is not None and bias.dtype == weight.dtype)


@dataclass(frozen=True)
class GatedMLP(Replacement):
    """`down(activation(gate(x)) * up(x))`. With no `up`, the halves of `gate(x)` are both."""

    kernel: str
    gate: str
    up: str | None
    down: str
    assumptions: Assumptions

    @property
    def operator(self) -> str:  # type: ignore[override]
        return self.kernel.removesuffix("_tanh")

    def __call__(self, module: nn.Module, /, *positional: object, **named: object) -> object:
        if len(positional) != 1 or named or not self.assumptions.hold(module):
            return super().__call__(module, *positional, **named)
        (x,), down = positional, getattr(module, self.down)
        if self.up is None:
            gate = getattr(module, self.gate)(x)
            if is_supported(gate) and not is_sharded(gate) and gate.shape[-1] % 2 == 0:
                return down(packed_swiglu(gate))
            gate, up = gate.chunk(2, -1)
        else:
            gate, up = _both(x, getattr(module, self.gate), getattr(module, self.up))
        if not (is_supported(gate) and gate.dtype == up.dtype and gate.shape == up.shape):
            return down(_EAGER[self.kernel](gate) * up)
        if _can_project(gate, up, down):
            narrow = autocast_dtype(gate) if autocasting() else None
            weight = down.weight.to(narrow) if narrow else down.weight
            bias = down.bias.to(narrow) if narrow and down.bias is not None else down.bias
            return PROJECTED[self.kernel](gate, up, weight, bias)
        return down(GATED[self.kernel](gate, up))


def _both(x: Any, gate: nn.Module, up: nn.Module) -> tuple[Tensor, Tensor]:
    """`gate(x), up(x)`. If they are plain products in which everything learns, we do their work."""
    recording = torch.is_grad_enabled() and not (intercepted() or autocasting())
    if recording and type(x) is Tensor and x.requires_grad and x.numel() and not x.is_nested:
        learners = [m for m in (gate, up) if is_plain_linear(m) and m.weight.requires_grad]
        if len(learners) == 2 and gate.bias is None and up.bias is None:
            return gate_and_up(x, gate.weight, up.weight)  # type: ignore[no-any-return]
    return gate(x), up(x)


def _can_project(gate: Tensor, up: Tensor, down: nn.Module) -> bool:
    """Whether `down` would keep its input for the backward, and we may do its work instead."""
    if not torch.is_grad_enabled() or intercepted() or not is_plain_linear(down):
        return False
    if autocasting() and autocast_dtype(gate) not in (None, gate.dtype):
        return False
    return type(gate) is Tensor is type(up) and not gate.is_meta and down.weight.requires_grad


def _numbers(key: Hashable) -> Iterator[float]:
    if isinstance(key, float):
        yield key
    elif isinstance(key, tuple):
        for part in key:
            yield from _numbers(part)


def _as_norm(module: nn.Module, traced: ModuleFormula) -> Norm | None:
    names = traced.parameters
    if traced.calls or len(names) > 2:
        return None
    choices = itertools.product(
        set(_numbers(traced.formula.key)), itertools.permutations(names), (False, True), (0.0, 1.0)
    )
    for eps, order, centers, offset in choices:
        weight, bias = (*order, None, None)[:2]
        if (offset and (centers or not weight)) or (bias and not centers):
            continue  # The operators have no such norm.
        scale, shift = (Term(("parameter", n), _X.dtype) if n else None for n in (weight, bias))
        scale = scale + offset if offset and scale is not None else scale
        if norm(_X, centers, eps, scale, shift).key == traced.formula.key:
            for name in names:
                vector = getattr(module, name)
                if vector.ndim != 1 or vector.dtype not in DTYPES:
                    raise Unrecognized(f"its {name} is not a vector of fp16, bf16 or fp32")
            operator = "layer_norm" if centers else "rms_norm"
            return Norm(operator, eps, weight, bias, offset, traced.formula, traced.assumptions)
    return None


def _as_mlp(traced: ModuleFormula) -> GatedMLP | None:
    keeps_dtype = all(pair[0] == result for pair, result in traced.formula.dtypes.items())
    if len(traced.calls) not in (2, 3) or not keeps_dtype:
        return None
    gate, *middle, down = traced.calls
    up = middle[0] if middle else None
    gates, ups = (called(gate, _X), called(up, _X)) if up else called(gate, _X).chunk(2, -1)
    for kernel, activation in _ACTIVATIONS if up else _ACTIVATIONS[:1]:
        if called(down, activation(gates) * ups).key == traced.formula.key:
            return GatedMLP(kernel, gate, up, down, traced.assumptions)
    return None


def recognize_layer(module: nn.Module) -> Replacement:
    traced = trace_module(module)
    if replacement := _as_norm(module, traced) or _as_mlp(traced):
        return replacement
    raise Unrecognized("its formula is not that of any operator")
