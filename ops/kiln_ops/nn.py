"""Modules for the operators. Those with a namesake in `torch.nn` are its subclasses."""

# mypy: allow-subclassing-any

import torch
from torch import Tensor, nn

from . import _attention, _cross_entropy, _elementwise, _norms, _quantize, _rope, _softmax

__all__ = [
    "GELU",
    "AddLayerNorm",
    "AddRMSNorm",
    "CrossEntropyLoss",
    "DynamicQuantize",
    "GeGLU",
    "LayerNorm",
    "MoEDynamicQuantize",
    "QuantizedLinear",
    "RMSNorm",
    "RotaryEmbedding",
    "ScaledDotProductAttention",
    "SiLU",
    "Softmax",
    "StaticQuantize",
    "SwiGLU",
]


class GELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return _elementwise.gelu(input, self.approximate)


class SiLU(nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        return _elementwise.silu(input, self.inplace)


class SwiGLU(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return _elementwise.swiglu(gate, up)


class GeGLU(nn.GELU):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return _elementwise.geglu(gate, up, self.approximate)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return _norms.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return _norms.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class AddRMSNorm(nn.RMSNorm):
    def forward(self, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return _norms.add_rms_norm(input, residual, self.normalized_shape, self.weight, self.eps)


class AddLayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.normalized_shape
        return _norms.add_layer_norm(input, residual, shape, self.weight, self.bias, self.eps)


class Softmax(nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        return _softmax.softmax(input, self.dim)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return _cross_entropy.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class RotaryEmbedding(nn.Module):
    """Rotates the first `dim` entries of each head, with frequencies from 1 down to 1 / `base`."""

    def __init__(self, dim: int, base: float = 10000.0) -> None:
        super().__init__()
        if dim <= 0 or dim % 2:
            raise ValueError(f"RotaryEmbedding: dim must be even and positive, not {dim}")
        frequencies = 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
        # Kept as integers, so that `model.bfloat16()` does not round them.
        self.register_buffer("_bits", frequencies.view(torch.int32), persistent=False)

    def forward(self, q: Tensor, k: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        tables = _rope.rotary_tables(position_ids, self._bits.view(torch.float32))
        return _rope.apply_rope(q, k, *tables)


class ScaledDotProductAttention(nn.Module):
    def __init__(
        self, is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False
    ) -> None:
        super().__init__()
        self.is_causal, self.scale, self.enable_gqa = is_causal, scale, enable_gqa

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _attention.scaled_dot_product_attention(
            query, key, value, None, 0.0, self.is_causal, self.scale, self.enable_gqa
        )


class StaticQuantize(nn.Module):
    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)

    def forward(self, input: Tensor) -> Tensor:
        return _quantize.static_quantize(input, self.scale)


class DynamicQuantize(nn.Module):
    def __init__(self, smooth_scale: Tensor | None = None, dtype: torch.dtype = torch.int8) -> None:
        super().__init__()
        self.register_buffer("smooth_scale", smooth_scale)
        self.dtype = dtype

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        return _quantize.dynamic_quantize(input, self.smooth_scale, self.dtype)


class MoEDynamicQuantize(nn.Module):
    def __init__(self, smooth_scale: Tensor, dtype: torch.dtype = torch.int8) -> None:
        super().__init__()
        self.register_buffer("smooth_scale", smooth_scale)
        self.dtype = dtype

    def forward(self, input: Tensor, token_count: Tensor) -> tuple[Tensor, Tensor]:
        return _quantize.moe_dynamic_quantize(input, self.smooth_scale, token_count, self.dtype)


class QuantizedLinear(nn.Module):
    """A copy of `linear` with int8 weights. It quantizes each token that it is given."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, scale = _quantize.dynamic_quantize(linear.weight.detach())
        self.register_buffer("weight", weight)
        self.register_buffer("weight_scale", scale)
        self.register_buffer("bias", None if linear.bias is None else linear.bias.detach().clone())

    def forward(self, input: Tensor) -> Tensor:
        codes, scale = _quantize.dynamic_quantize(input)
        return _quantize.quantized_linear(
            codes, self.weight, scale, self.weight_scale, self.bias, input.dtype
        )
