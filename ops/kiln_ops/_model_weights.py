"""Finds the weights of a Hugging Face decoder, and refuses whatever would compute something else.

Nothing is copied or kept between calls, so a change to the model is always seen.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ._attention import MAX_DIM
from ._decode_linear import Linear, Norm
from ._paged import Rotation
from ._private import forward_hooks

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
_EXACT_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention_")
# The other kinds of rope change their frequencies as a sequence grows.
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")


class Layer(NamedTuple):
    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    rotation: Rotation
    attention_scale: float
    window: int | None
    output: Linear
    mlp_norm: Norm
    gate: Linear
    up: Linear
    activation: str
    down: Linear


class Weights(NamedTuple):
    embeddings: Tensor
    layers: list[Layer]
    final_norm: Norm
    head: Linear
    heads: int
    key_heads: int
    head_dim: int
    intermediate_size: int
    inv_freq: Tensor
    rope_scale: float


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"generate: {what}. Use model.generate for this model.")


def _class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _defined_in(function: object, *prefixes: str) -> bool:
    function = getattr(function, "func", function)  # A partial's.
    return str(getattr(function, "__module__", "")).startswith(prefixes)


def _check_unaltered(name: str, module: nn.Module) -> None:
    if hasattr(module, "_hf_hook"):
        raise _unsupported(f"{name} is offloaded or dispatched by a hook of accelerate")
    for hook in forward_hooks(module):
        # transformers leaves idle hooks behind once hidden states have been asked for.
        if not _defined_in(hook, "transformers.utils."):
            raise _unsupported(f"{name} has the forward hook {hook!r}, which would not be called")
    replaced = vars(module).get("forward")
    # Our own `patch` keeps the values.
    if replaced is not None and not _defined_in(replaced, f"{__package__}."):
        raise _unsupported(f"the forward method of {name} was replaced by {replaced!r}")
    if not _defined_in(type(module).forward, "torch.", "transformers."):
        raise _unsupported(f"the forward method of the class {_class_name(module)} was replaced")


class _Reader:
    """Gives the parts of one model by their dotted names, each checked."""

    def __init__(self, model: nn.Module, family: str) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._family, self._source = family, type(model).__module__
        self._like: Tensor | None = None

    def _module(self, name: str) -> nn.Module:
        if name not in self._modules:
            raise _unsupported(f"the model has no module {name}")
        _check_unaltered(name or "the model", self._modules[name])
        return self._modules[name]

    def _exactly(self, name: str, expected: str) -> nn.Module:
        """A subclass or a wrapper may compute anything."""
        module = self._modules.get(name)
        if module is not None and _class_name(module) != expected:
            advice = " (merge a LoRA with merge_and_unload)" if hasattr(module, "lora_A") else ""
            raise _unsupported(f"{name} is a {_class_name(module)}, not a {expected}{advice}")
        return self._module(name)

    def part(self, name: str, kind: str) -> nn.Module:
        return self._exactly(name, f"{self._source}.{self._family}{kind}")

    def _tensor(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if type(tensor) not in (nn.Parameter, Tensor) or tensor.layout != torch.strided:
            raise _unsupported(f"{name} is a quantized, sparse or sharded {_class_name(tensor)}")
        if self._like is None:
            self._like = tensor
            if tensor.dtype not in _DTYPES or tensor.device.type not in ("cpu", "cuda"):
                raise _unsupported(f"{name} is {tensor.dtype} on the device {tensor.device}")
        if tensor.dtype != self._like.dtype or tensor.device != self._like.device:
            raise _unsupported(
                f"{name} is {tensor.dtype} on {tensor.device}, but the embeddings are "
                f"{self._like.dtype} on {self._like.device}"
            )
        if tensor.shape != shape:
            raise _unsupported(f"{name} has the shape {tuple(tensor.shape)}, not {shape}")
        if not tensor.is_contiguous():
            raise _unsupported(f"{name} is not contiguous")
        return tensor

    def embeddings(self, name: str, width: int) -> Tensor:
        module = self._exactly(name, "torch.nn.modules.sparse.Embedding")
        if module.max_norm is not None:
            raise _unsupported(f"{name} has a max_norm")
        return self._tensor(f"{name}.weight", module.weight, (len(module.weight), width))

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        module = self._exactly(name, "torch.nn.modules.linear.Linear")
        weight, bias = self._tensor(f"{name}.weight", module.weight, (outputs, inputs)), module.bias
        return Linear(
            weight, bias if bias is None else self._tensor(f"{name}.bias", bias, (outputs,))
        )

    def norm(self, name: str, width: int) -> Norm:
        module = self.part(name, "RMSNorm")
        return Norm(
            self._tensor(f"{name}.weight", module.weight, (width,)), module.variance_epsilon
        )

    def activation(self, name: str) -> str:
        module = self._module(name)
        if type(module).__name__ not in _ACTIVATIONS:
            raise _unsupported(f"the activation {name} is a {_class_name(module)}")
        return _ACTIVATIONS[type(module).__name__]


def _family(model: nn.Module) -> str:
    for family in _FAMILIES:
        source = "transformers.models.{0}.modeling_{0}".format(family.lower())
        if _class_name(model) == f"{source}.{family}ForCausalLM":
            return family
    advice = ". Merge a LoRA with merge_and_unload" if hasattr(model, "peft_config") else ""
    raise _unsupported(
        f"the model is a {_class_name(model)}, not the ForCausalLM class of one of "
        f"{', '.join(_FAMILIES)}{advice}"
    )


def _check_settings(model: nn.Module) -> None:
    config = model.config
    if getattr(model, "hf_quantizer", None) and getattr(model, "is_quantized", False):
        raise _unsupported(f"the weights are quantized by {_class_name(model.hf_quantizer)}")
    if not (config._attn_implementation or "eager").startswith(_EXACT_ATTENTION):
        raise _unsupported(f"the attention implementation is {config._attn_implementation!r}")
    if not getattr(config, "is_causal", True):
        raise _unsupported("the configuration has is_causal=False")
    if forward_hooks(None):
        raise _unsupported("a global forward hook is registered, and would not be called")


def _read_rotation(reader: _Reader, head_dim: int, device: torch.device) -> Rotation:
    rope = reader.part("model.rotary_emb", "RotaryEmbedding")
    if rope.rope_type not in _FIXED_ROPES:
        raise _unsupported(f"the rope_type is {rope.rope_type!r}, not one of {_FIXED_ROPES}")
    if head_dim > MAX_DIM or 2 * len(rope.inv_freq) != head_dim:
        raise _unsupported(
            f"the head size is {head_dim}, with {len(rope.inv_freq)} rope frequencies. It must be "
            f"twice their number, and at most {MAX_DIM}"
        )
    inv_freq = rope.inv_freq.to(device, torch.float32).contiguous()
    return Rotation(inv_freq, rope.attention_scaling, None, None, 0.0)


def _window(model: nn.Module, family: str, index: int) -> int | None:
    """As the family's own mask has it."""
    config = model.config
    if family == "Llama":
        return None
    kind = "sliding_attention" if family == "Mistral" else config.layer_types[index]
    if kind not in ("full_attention", "sliding_attention"):
        raise _unsupported(f"layer {index} has the type {kind!r}")
    return config.sliding_window if kind == "sliding_attention" else None


def _read_layer(
    reader: _Reader, model: nn.Module, family: str, index: int, head_dim: int, rotation: Rotation
) -> Layer:
    config, name = model.config, f"model.layers.{index}"
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    reader.part(name, "DecoderLayer")
    reader.part(f"{name}.mlp", "MLP")
    attention = reader.part(f"{name}.self_attn", "Attention")
    if attention.training and attention.attention_dropout:
        raise _unsupported(f"{name}.self_attn applies dropout, since model.eval() was not called")
    if family == "Qwen3":
        query_norm = reader.norm(f"{name}.self_attn.q_norm", head_dim)
        key_norm = reader.norm(f"{name}.self_attn.k_norm", head_dim)
        if query_norm.eps != key_norm.eps:
            raise _unsupported(f"q_norm and k_norm of {name}.self_attn differ in their epsilon")
        rotation = rotation._replace(
            query_norm=query_norm.weight, key_norm=key_norm.weight, eps=key_norm.eps
        )
    return Layer(
        attention_norm=reader.norm(f"{name}.input_layernorm", width),
        query=reader.linear(f"{name}.self_attn.q_proj", queries, width),
        key=reader.linear(f"{name}.self_attn.k_proj", keys, width),
        value=reader.linear(f"{name}.self_attn.v_proj", keys, width),
        rotation=rotation,
        attention_scale=attention.scaling,
        window=_window(model, family, index),
        output=reader.linear(f"{name}.self_attn.o_proj", width, queries),
        mlp_norm=reader.norm(f"{name}.post_attention_layernorm", width),
        gate=reader.linear(f"{name}.mlp.gate_proj", inner, width),
        up=reader.linear(f"{name}.mlp.up_proj", inner, width),
        activation=reader.activation(f"{name}.mlp.act_fn"),
        down=reader.linear(f"{name}.mlp.down_proj", width, inner),
    )


def read_weights(model: nn.Module) -> Weights:
    family = _family(model)
    _check_settings(model)
    reader, config = _Reader(model, family), model.config
    reader.part("", "ForCausalLM")
    count = min(len(reader.part("model", "Model").layers), config.num_hidden_layers)
    width, heads, key_heads = (
        config.hidden_size,
        config.num_attention_heads,
        config.num_key_value_heads,
    )
    if heads % key_heads:
        raise _unsupported(f"{heads} heads cannot share {key_heads} heads of keys")
    head_dim = getattr(config, "head_dim", None) or width // heads
    embeddings = reader.embeddings("model.embed_tokens", width)
    rotation = _read_rotation(reader, head_dim, embeddings.device)
    return Weights(
        embeddings=embeddings,
        layers=[_read_layer(reader, model, family, i, head_dim, rotation) for i in range(count)],
        final_norm=reader.norm("model.norm", width),
        head=reader.linear("lm_head", len(embeddings), width),
        heads=heads,
        key_heads=key_heads,
        head_dim=head_dim,
        intermediate_size=config.intermediate_size,
        inv_freq=rotation.inv_freq,
        rope_scale=rotation.scale,
    )
