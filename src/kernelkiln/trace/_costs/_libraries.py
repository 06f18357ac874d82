"""Costs of the products and the streaming operators of vLLM, SGLang, aiter and kiln_ops."""

from functools import partial

from kernelkiln.trace._costs._attention import heads_first
from kernelkiln.trace._costs._model import Cost, Rule, like, product, read, rows_of
from kernelkiln.trace._tensors import Inputs

_SERVER = r"(_C|_rocm_C|_moe_C|_C_cache_ops|vllm|aiter|sgl_kernel|sglang|sglang_profiler)::"
_RESULT_BYTES = 2  # of a quantised product whose output is not among its inputs


def _linear(inputs: Inputs, first: int, dtype: str | None = None) -> Cost:
    """The activations are input `first` and the weights follow. An output may come before."""
    a, b = inputs[first], inputs[first + 1]
    columns = b.elements // a.shape[-1]  # whichever way round the weights are stored
    written = rows_of(a) * columns * max(a.dtype.size, _RESULT_BYTES)
    listed = any(tensor.shape == (*a.shape[:-1], columns) for tensor in inputs.tensors[2:])
    return product(a, columns, read(*inputs.values) + (0 if first or listed else written), dtype)


def _streaming(inputs: Inputs, family: str, passes: int, flops: int = 1) -> Cost:
    """At least `passes` over tensors the size of the largest, whether or not they are listed."""
    main = max(inputs.tensors, key=lambda tensor: (tensor.elements, tensor.dtype.size))
    listed = sum(tensor.elements == main.elements for tensor in inputs.tensors)
    moved = read(*inputs.values) + max(0, passes - listed) * like(main)
    return Cost(family, flops * main.elements, moved, main.dtype.name)


def _gate(inputs: Inputs) -> Cost:
    """An activation of one half of each row, times the other half."""
    both = max(inputs.tensors, key=lambda tensor: tensor.elements)
    moved = read(*inputs.values) + (like(both) // 2 if len(inputs.tensors) == 1 else 0)
    return Cost("elementwise", both.elements, moved, both.dtype.name)


def _quantise(inputs: Inputs) -> Cost:
    x = max(inputs.tensors, key=lambda tensor: tensor.bytes)
    listed = any(tensor.dtype.size == 1 for tensor in inputs.tensors)
    moved = read(*inputs.values) + (0 if listed else x.elements)
    return Cost("elementwise", x.elements, moved, x.dtype.name)


def _rotate(inputs: Inputs, first: int) -> Cost:
    """Queries and keys are read and written. Of the table of angles, little is read."""
    rotated = inputs.values[first : first + 2]
    q = rotated[0]
    return Cost("elementwise", 3 * read(*rotated) // q.dtype.size, 2 * read(*rotated), q.dtype.name)


def _store_keys(inputs: Inputs) -> Cost:
    """(keys, values, cache, ...): only the new tokens' places in the cache are written."""
    k, v, cache = inputs.tensors[:3]
    moved = read(k, v) + (k.elements + v.elements) * cache.dtype.size
    return Cost("elementwise", 0, moved, k.dtype.name)


def _rotate_and_store(inputs: Inputs) -> Cost:
    q, k, v = inputs.values[:3]
    return Cost("elementwise", 3 * (q.elements + k.elements), 2 * read(q, k, v), q.dtype.name)


def _decode_linear(inputs: Inputs) -> Cost:
    """Up to three weights share the input. Two of one size may be a gate, with one result."""
    x = inputs[0]
    columns = [weight.shape[0] for weight in inputs.values[1:4] if weight is not None]
    gated = len(columns) == 2 and columns[0] == columns[1]
    written = rows_of(x) * (columns[0] if gated else sum(columns)) * x.dtype.size
    return product(x, sum(columns), read(*inputs.values) + written)


def _gate_backward(inputs: Inputs) -> Cost:
    grad, both = inputs.values[:2]
    return Cost("elementwise", 2 * both.elements, grad.bytes + 2 * both.bytes, both.dtype.name)


def _norm_backward(inputs: Inputs) -> Cost:
    """After a fused add, the sum's own gradient is a third input."""
    return _streaming(inputs, "norm", passes=3 if inputs[1] is None else 4)


def _gated_backward(inputs: Inputs) -> Cost:
    """On request it writes the forward's result again, beside the two gradients."""
    return _streaming(inputs, "elementwise", passes=6 if inputs[3] is True else 5)


def _loss_of_logits(inputs: Inputs) -> Cost:
    """The products are operators of their own. What is left reads the logits that they write."""
    x, weight = inputs.values[:2]
    logits = rows_of(x) * weight.shape[0]
    passes = 2 if True in inputs.values[11:14] else 1  # for a gradient, it overwrites them too
    return Cost("norm", 5 * logits, passes * logits * x.dtype.size, x.dtype.name)


# The first pattern that matches a whole name applies.
RULES: dict[str, Rule] = {
    r"kiln_ops::linear_cross_entropy": _loss_of_logits,
    _SERVER + r"cutlass_scaled_mm(_azp)?": partial(_linear, first=1),
    _SERVER + r"cutlass_scaled_fp4_mm": partial(_linear, first=1, dtype="fp4"),
    r"sgl_kernel::(fp8|int8|fp8_blockwise)_scaled_mm": partial(_linear, first=0),
    r"aiter::gemm_a4w4\w*": partial(_linear, first=0, dtype="fp4"),
    _SERVER + r"(gemm_a(8w8|16w16)\w*|rocm_unquantized_gemm|wvSplitK|LLMM1"
    r"|w8a8_(triton_)?block_\w+)": partial(_linear, first=0),
    _SERVER + r"(?!.*(all_?reduce|gemm|qk_|rope))(?=.*add)\w*(rms|layer)_?norm\w*": partial(
        _streaming, family="norm", passes=4, flops=5
    ),
    _SERVER + r"(?!.*(all_?reduce|gemm|qk_|rope))\w*(rms|layer)_?norm\w*": partial(
        _streaming, family="norm", passes=2, flops=4
    ),
    _SERVER + r"((silu|gelu|gelu_tanh|swigluoai|fatrelu)_and_mul(_quant)?|mul_and_silu)": _gate,
    _SERVER + r"\w*(scaled_\w+_quant|per_(token|tensor|group)\w*_quant)\w*": _quantise,
    _SERVER + r"rotary_embedding": partial(_rotate, first=1),
    _SERVER + r"apply_rope_pos_ids_cos_sin_cache": partial(_rotate, first=0),
    _SERVER + r"(reshape_and_cache(_flash)?|concat_and_cache_mla|store_cache)": _store_keys,
    _SERVER + r"(topk_(softmax|sigmoid)|\w*grouped_topk|moe_(sum|align_block_size|fused_gate)\w*)"
    r"|TopK|SortTokens": partial(_streaming, family="reduction", passes=1),
}

_KILN_PASSES = {
    "elementwise": {
        "gelu|gelu_tanh|silu|scale": 2,
        "(gelu|gelu_tanh|silu)_backward|swiglu|geglu|geglu_tanh|add|mul": 3,
    },
    "norm": {
        "(rms|layer)_norm|softmax|cross_entropy_backward": 2,
        "softmax_backward": 3,
        "add_(rms|layer)_norm": 4,
        "cross_entropy|sample": 1,
    },
}
KILN_RULES: dict[str, Rule] = {
    f"kiln_ops::({names})": partial(_streaming, family=family, passes=passes)
    for family, table in _KILN_PASSES.items()
    for names, passes in table.items()
} | {
    "kiln_ops::(rms|layer)_norm_backward": _norm_backward,
    "kiln_ops::(swiglu|geglu|geglu_tanh)_backward": _gated_backward,
    "kiln_ops::(static|dynamic)_quantize": _quantise,
    "kiln_ops::quantized_linear": partial(_linear, first=0),
    "kiln_ops::packed_swiglu": _gate,
    "kiln_ops::packed_swiglu_backward": _gate_backward,
    "kiln_ops::decode_linear": _decode_linear,
    "kiln_ops::apply_rope": partial(_rotate, first=0),
    "kiln_ops::rope_and_cache": _rotate_and_store,
    "kiln_ops::scaled_dot_product_attention": partial(heads_first, causal_at=4),
}
