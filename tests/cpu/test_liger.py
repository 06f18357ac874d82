"""Liger's operators, unmodified, against PyTorch: forward and backward."""

import pytest
import torch
import torch.nn.functional as F

ops = pytest.importorskip("liger_kernel.ops")
pytestmark = pytest.mark.usefixtures("cpu")

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2}


def rotate(x, cos, sin):
    low, high = x.chunk(2, dim=-1)
    return x * cos[:, None] + torch.cat((-high, low), dim=-1) * sin[:, None]


def angles(like):
    half = torch.arange(like.shape[2])[None, :, None] * torch.linspace(0, 1, like.shape[3] // 2)
    whole = torch.cat((half, half), dim=-1)
    return [each.bfloat16().to(like.dtype) for each in (whole.cos(), whole.sin())]


def jsd(student, teacher):
    mean = ((student.exp() + teacher.exp()) / 2).log()
    halves = (
        F.kl_div(mean, each, log_target=True, reduction="batchmean") for each in (student, teacher)
    )
    return sum(halves) / 2


LABELS = torch.tensor([3, 780, -100, 0, 411, 17, 5])
TEACHER = torch.linspace(-3, 3, 7 * 781).sin().reshape(7, 781).log_softmax(-1).bfloat16()

CASES = {
    "rms_norm": (
        [(3, 7, 781), (781,)],
        lambda x, w: ops.LigerRMSNormFunction.apply(x, w, 1e-6),
        lambda x, w: F.rms_norm(x, (781,), w, 1e-6),
    ),
    "layer_norm": (
        [(21, 781), (781,), (781,)],
        lambda x, w, b: ops.LigerLayerNormFunction.apply(x, w, b, 1e-6),
        lambda x, w, b: F.layer_norm(x, (781,), w, b, 1e-6),
    ),
    "group_norm": (
        [(3, 6, 100), (6,), (6,)],
        lambda x, w, b: ops.LigerGroupNormFunction.apply(x, w, b, 6, 2, 1e-6),
        lambda x, w, b: F.group_norm(x, 2, w, b, 1e-6),
    ),
    "swiglu": (
        [(3, 7, 781)] * 2,
        lambda a, b: ops.LigerSiLUMulFunction.apply(a, b),
        lambda a, b: F.silu(a) * b,
    ),
    "geglu": (
        [(3, 7, 781)] * 2,
        lambda a, b: ops.LigerGELUMulFunction.apply(a, b),
        lambda a, b: F.gelu(a, approximate="tanh") * b,
    ),
    "rope": (
        [(2, 6, 9, 48), (2, 3, 9, 48)],
        lambda q, k: torch.cat(ops.LigerRopeFunction.apply(q, k, *angles(q)), dim=1),
        lambda q, k: torch.cat([rotate(x, *angles(q)) for x in (q, k)], dim=1),
    ),
    "softmax": (
        [(21, 781)],
        lambda x: ops.LigerSoftmaxFunction.apply(x),
        lambda x: x.softmax(-1),
    ),
    "cross_entropy": (
        [(7, 781)],
        lambda x: ops.LigerCrossEntropyFunction.apply(x, LABELS, None, -100, 0.0, 0.1)[0],
        lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1),
    ),
    "kl_div": (
        [(7, 781)],
        lambda x: ops.LigerKLDivLossFunction.apply(x, TEACHER.exp().to(x.dtype)),
        lambda x: F.kl_div(x, TEACHER.exp().to(x.dtype), reduction="batchmean"),
    ),
    "jsd": (
        [(7, 781)],
        lambda x: ops.LigerJSDFunction.apply(x.float().log_softmax(-1), TEACHER.float()),
        lambda x: jsd(x.log_softmax(-1), TEACHER.to(x.dtype)),
    ),
}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_matches_torch(name, dtype):
    shapes, ours, reference = CASES[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    results = []
    for function, precision in (ours, dtype), (reference, torch.float64):
        leaves = [each.to(precision, copy=True).requires_grad_() for each in inputs]
        # Several of the kernels work in place.
        output = function(*(leaf.clone() for leaf in leaves))
        value = output.detach().clone()
        output.backward(
            torch.arange(1, value.numel() + 1).cos().view(value.shape).to(dtype).to(value.dtype)
        )
        results.append([value, *(leaf.grad for leaf in leaves)])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).abs().max() <= TOLERANCES[dtype] * expected.abs().max()
