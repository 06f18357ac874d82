"""Swaps the operators into one Hugging Face model. Classes and other models stay as they are."""

import collections
import functools
import logging
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ._cross_entropy import cross_entropy_rows
from ._elementwise import geglu, swiglu
from ._norms import rms_norm
from ._rope import apply_rope

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_ROPE = "apply_rotary_pos_emb"
# By `hidden_act`: the operator's name, and `approximate`.
_GATES = {
    "silu": ("swiglu", None),
    "swish": ("swiglu", None),
    "gelu": ("geglu", "none"),
    "gelu_new": ("geglu", "tanh"),
    "gelu_pytorch_tanh": ("geglu", "tanh"),
}
_attention_forwards: dict[type, Callable[..., Any]] = {}


def patch(model: nn.Module) -> dict[str, list[str]]:
    """Make a Llama, Mistral, Qwen2 or Qwen3 model use these operators, in place.

    Returns the names of the modules that use each operator, and logs the counts. The parameters,
    the state dict and the classes do not change.
    """
    swapped = collections.defaultdict(list)
    for name, module in model.named_modules():
        if operator := _swap(module):
            swapped[operator].append(name)
    if not swapped:
        raise ValueError(
            f"patch: {type(model).__name__} has no module of Hugging Face's {', '.join(_FAMILIES)}"
        )
    counts = ", ".join(f"{operator} in {len(names)}" for operator, names in swapped.items())
    logging.getLogger("kiln_ops").info("Patched modules of %s: %s", type(model).__name__, counts)
    return dict(swapped)


def _part(module: nn.Module) -> str | None:
    """MLP for a LlamaMLP, and so on. A subclass may compute anything, so it is left alone."""
    kind = type(module)
    for family in _FAMILIES:
        if kind.__module__ == "transformers.models.{0}.modeling_{0}".format(family.lower()):
            return kind.__name__.removeprefix(family)
    return None


def _swap(module: nn.Module) -> str | None:
    part = _part(module)
    if part == "RMSNorm":
        _set_forward(module, _norm_forward)
        return "rms_norm"
    if part == "MLP" and module.config.hidden_act in _GATES:
        operator, approximate = _GATES[module.config.hidden_act]
        _set_forward(module, _mlp_forward, approximate)
        return operator
    if part == "Attention" and _rotating_forward(type(module)):
        _set_forward(module, _attention_forward)
        return "apply_rope"
    if (
        part == "ForCausalLM"
        and getattr(module.loss_function, "__name__", "") in _REPLACEABLE_LOSSES
    ):
        module.loss_function = _causal_lm_loss
        return "cross_entropy"
    return None


def _set_forward(module: nn.Module, function: Callable[..., Any], *settings: object) -> None:
    # Unlike a bound method, a partial survives pickling. Accelerate's hooks call `_old_forward`.
    name = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
    setattr(module, name, functools.partial(function, module, *settings))


def _norm_forward(module: nn.Module, hidden_states: Tensor) -> Tensor:
    x, weight = hidden_states, module.weight
    if x.dtype != weight.dtype:  # The original's product promotes them.
        x, weight = x.float(), weight.float()
    return rms_norm(x, weight.shape, weight, module.variance_epsilon)


def _mlp_forward(module: nn.Module, approximate: str | None, x: Tensor) -> Tensor:
    gate, up = module.gate_proj(x), module.up_proj(x)
    return module.down_proj(geglu(gate, up, approximate) if approximate else swiglu(gate, up))


def _attention_forward(module: nn.Module, *positional: Any, **named: Any) -> Any:
    forward: Any = _attention_forwards.get(type(module)) or _rotating_forward(type(module))
    return forward(module, *positional, **named)


def _rotating_forward(kind: Any) -> Callable[..., Any] | None:
    if kind not in _attention_forwards and (forward := _with_our_rope(kind.forward)):
        _attention_forwards[kind] = forward
    return _attention_forwards.get(kind)


def _with_our_rope(function: Any) -> Callable[..., Any] | None:
    """A copy of a function, and of its decorators, in which the global `_ROPE` is ours.

    The rest of attention changes with each release of transformers, so it is not rewritten here.
    """
    scope, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        held = [cell.cell_contents is inner for cell in closure or ()]
        if not any(held) or not (replaced := _with_our_rope(inner)):
            return None
        closure = tuple(CellType(replaced) if i else c for i, c in zip(held, closure, strict=True))
    elif _ROPE in function.__code__.co_names:
        # Given a `__name__`, torch.compile would read the globals from the module of that name.
        scope = {key: value for key, value in scope.items() if key != "__name__"}
        scope[_ROPE] = apply_rope
    else:
        return None
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: object,
) -> Tensor:
    """The fp32 loss of each token's successor, with no fp32 copy of the logits."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows, target = logits.reshape(-1, vocab_size), shift_labels.reshape(-1).to(logits.device)
    if target.shape != rows.shape[:1]:
        raise ValueError(f"there are {target.numel()} labels for {rows.shape[0]} rows of logits")
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss, _saved = cross_entropy_rows(
        rows, target, None, ignore_index, 0.0, reduction, torch.float32
    )
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


_REPLACEABLE_LOSSES = ("ForCausalLMLoss", _causal_lm_loss.__name__)
