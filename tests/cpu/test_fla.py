"""flash-linear-attention's operators, unmodified, against PyTorch: forward and backward."""

import importlib
import importlib.util
import os

import pytest
import torch
import torch.nn.functional as F

pytestmark = [
    pytest.mark.usefixtures("cpu"),
    pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs fla-core"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch.jit"),
]

HEADS = (1, 75, 2, 32)  # batch, time, heads, width


def operator(module, name):
    return getattr(importlib.import_module(f"fla.{module}"), name)


def recurrence(q, k, v, decay=None, beta=None):
    """Linear attention one step at a time, with a log decay and with the delta rule."""
    state, outputs = q.new_zeros(q.shape[0], q.shape[2], q.shape[3], v.shape[3]), []
    for t in range(q.shape[1]):
        if decay is not None:
            state = state * decay[:, t].exp().view(*state.shape[:2], -1, 1)
        value = v[:, t]
        if beta is not None:
            value = (value - (k[:, t, ..., None] * state).sum(2)) * beta[:, t, :, None]
        state = state + k[:, t, ..., None] * value[:, :, None]
        outputs.append((q[:, t, ..., None] * state).sum(2) * q.shape[3] ** -0.5)
    return torch.stack(outputs, 1)


def hgrn(x, decay):
    states = [torch.zeros_like(x[:, 0])]
    for t in range(x.shape[1]):
        states.append(decay[:, t].exp() * states[-1] + x[:, t])
    return torch.stack(states[1:], 1)


def attention(*tensors):
    heads_first = (each.transpose(1, 2) for each in tensors)
    return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


def inputs(*kinds):
    makers = {
        "plain": lambda: torch.randn(HEADS),
        "unit": lambda: F.normalize(torch.randn(HEADS), dim=-1),
        "key decay": lambda: F.logsigmoid(torch.randn(HEADS)) / 4,
        "head decay": lambda: F.logsigmoid(torch.randn(HEADS[:3])) / 4,
        "beta": lambda: torch.rand(HEADS[:3]),
        "rows": lambda: torch.randn(2, 75, 100),
        "row decay": lambda: F.logsigmoid(torch.randn(2, 75, 100)),
    }
    return [makers[kind]() for kind in kinds]


QKV, DELTA = ("plain",) * 3, ("plain", "unit", "plain")
QUICK = {
    "ops.gla.fused_recurrent_gla": ((*QKV, "key decay"), recurrence),
    "ops.simple_gla.chunk_simple_gla": ((*QKV, "head decay"), recurrence),
    "ops.linear_attn.fused_chunk_linear_attn": (QKV, recurrence),
    "ops.delta_rule.fused_recurrent_delta_rule": (
        (*DELTA, "beta"),
        lambda q, k, v, beta: recurrence(q, k, v, beta=beta),
    ),
    "ops.hgrn.fused_recurrent_hgrn": (("rows", "row decay"), hgrn),
    "ops.attn.parallel_attn": (QKV, attention),
    "modules.activations.swiglu": (("rows", "rows"), lambda x, y: F.silu(x) * y),
}
# These take seconds each to compile.
LONG = {
    "ops.gla.chunk_gla": ((*QKV, "key decay"), recurrence),
    "ops.gated_delta_rule.chunk_gated_delta_rule": ((*DELTA, "head decay", "beta"), recurrence),
    "ops.kda.chunk_kda": ((*DELTA, "key decay", "beta"), recurrence),
    "ops.simple_gla.parallel_simple_gla": ((*QKV, "head decay"), recurrence),
    "ops.hgrn.chunk_hgrn": (("rows", "row decay"), hgrn),
}
CASES = QUICK | (LONG if os.environ.get("KERNELKILN_TEST_LONG") else {})


@pytest.mark.parametrize("name", CASES)
def test_matches_torch(name):
    kinds, reference = CASES[name]
    torch.manual_seed(0)
    given = inputs(*kinds)
    options = {"normalize": False} if "linear_attn" in name else {}
    ours = operator(*name.rsplit(".", 1))
    results = []
    for function, dtype in (
        (lambda *x: ours(*x, **options), torch.float32),
        (reference, torch.float64),
    ):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in given]
        output = function(*leaves)
        output = output[0] if isinstance(output, tuple) else output
        output.backward(torch.arange(output.numel()).cos().view(output.shape).to(dtype))
        results.append([output.detach(), *(leaf.grad for leaf in leaves)])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).abs().max() <= 2e-5 * expected.abs().max()
