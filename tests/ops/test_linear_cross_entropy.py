import types

import pytest
import torch
import torch.nn.functional as F
from ops.oracle import assert_as_exact, check, randn
from torch.utils._python_dispatch import TorchDispatchMode


def inputs(rows, features, classes, like):
    target = torch.randint(classes, (rows,), device=like[1])
    target[1::5] = -100
    return randn(rows, features, like=like), randn(classes, features, like=like) / 4, target


def chunks(rows):
    return types.SimpleNamespace(batch_chunk_size=rows)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "named",
    [{}, {"softcap": 2.0}, {"label_smoothing": 0.1, "options": chunks(16)}, {"options": chunks(2)}],
)
def test_values_and_gradients(ops, dtype, device, reduction, named):
    for sizes in (45, 32, 1001), (40, 24, 17000):
        arguments = inputs(*sizes, (dtype, device))
        check(ops, "linear_cross_entropy", *arguments, reduction=reduction, **named)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("frozen", [None, 0, 1, 2])
def test_bias_class_weights_and_frozen_tensors(ops, device, reduction, frozen):
    x, weight, _ = inputs(300, 16, 50, (torch.float32, device))
    target, worth = torch.randint(50, (300,), device=device), torch.rand(50, device=device)
    tensors = [x, weight, torch.randn(50, device=device)]
    leaves = [tensor.requires_grad_() for i, tensor in enumerate(tensors) if i != frozen]
    named = {"weight": worth, "ignore_index": 3, "reduction": reduction}
    found = ops.linear_cross_entropy(x, weight, target, linear_bias=tensors[2], **named)
    expected = F.cross_entropy(F.linear(*tensors), target, **named)
    torch.testing.assert_close(found, expected)
    for _ in range(2):  # The second backward finds what the first did.
        gradients = [
            torch.autograd.grad(3 * loss.mean(), leaves, retain_graph=True)
            for loss in (found, expected)
        ]
        torch.testing.assert_close(*gradients)


def test_details(ops, device):
    x, weight, target = inputs(24, 16, 20001, (torch.float32, device))
    weight[5] = weight[19000] = x[0]  # A tie goes to the first.
    x, target = x.view(4, 6, 16).requires_grad_(), target.view(4, 6)
    loss, log_probs, predictions = ops.linear_cross_entropy(
        x, weight, target, label_smoothing=0.2, details=True
    )
    logits = (x @ weight.T).movedim(-1, 1)
    expected = -F.cross_entropy(logits, target, reduction="none")
    torch.testing.assert_close(log_probs, expected, rtol=1e-5, atol=1e-5)
    assert predictions[0, 0] == 5
    assert torch.equal(predictions.flatten()[1:], logits.argmax(1).flatten()[1:])
    totals = (
        loss + log_probs.square().mean(),
        F.cross_entropy(logits, target, label_smoothing=0.2) + expected.square().mean(),
    )
    gradients = [torch.autograd.grad(total, x) for total in totals]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_tensor_is_as_large_as_the_logits(ops, reduction):
    x, weight, target = inputs(2048, 8, 4000, (torch.float32, "cpu"))
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = ops.linear_cross_entropy(
            x.requires_grad_(), weight.requires_grad_(), target, reduction=reduction
        )
        loss.sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert weight.nbytes <= largest <= 2048 * 4000 * 4 / 8


def test_a_frozen_weight_gets_no_gradient_computed(ops):
    x, weight, target = inputs(9, 8, 50, (torch.float32, "cpu"))
    shapes = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            results = function(*arguments, **(named or {}))
            if function.namespace == "kiln_ops":
                shapes.extend(result.shape for result in results)
            return results

    with Recorder():
        ops.linear_cross_entropy(x.requires_grad_(), weight, target).backward()
    assert x.shape in shapes
    assert weight.shape not in shapes


def test_a_scaled_fp16_loss_keeps_its_small_gradients(ops, device):
    x, weight, target = inputs(2000, 16, 3000, (torch.float16, device))

    def gradient(function, *tensors):
        leaf = tensors[1].detach().requires_grad_()
        with torch.autocast(device, torch.float16, enabled=leaf.dtype == torch.float16):
            loss = function(tensors[0], leaf, target)
        return torch.autograd.grad(loss * 4096, leaf)[0]

    def plain(x, weight, target):
        return F.cross_entropy(F.linear(x, weight), target)

    ours, theirs = (gradient(function, x, weight) for function in (ops.linear_cross_entropy, plain))
    assert_as_exact(ours, theirs, gradient(plain, x.double(), weight.double()))


def test_a_loss_may_be_scaled_by_more_than_fp16_holds(ops, device):
    x, weight, target = inputs(2000, 16, 300, (torch.float16, device))
    with torch.autocast(device, torch.float16):
        loss = ops.linear_cross_entropy(x, weight.requires_grad_(), target)
    (plain,) = torch.autograd.grad(loss * 1024, weight, retain_graph=True)
    (scaled,) = torch.autograd.grad(loss * 65536, weight)
    torch.testing.assert_close(scaled / 64, plain)


def test_no_rows_and_one_vector(ops, device):
    x, weight, target = inputs(3, 8, 11, (torch.float32, device))
    check(ops, "linear_cross_entropy", x[0], weight, target[0])
    check(ops, "linear_cross_entropy", x[:0], weight, target[:0])
    check(ops, "linear_cross_entropy", x[1:2], weight, target[1:2])


X, W, T = torch.ones(4, 8), torch.ones(5, 8), torch.zeros(4).long()


@pytest.mark.parametrize(
    ("arguments", "named", "error", "text"),
    [
        ((X, W.T, T), {}, ValueError, "linear_weight has the shape"),
        ((X, W, T[:3]), {}, ValueError, "target has the shape"),
        ((X, W, T + 5), {}, IndexError, "target 5 is not one of 5"),
        ((X, W, T.int()), {}, ValueError, "must be torch.int64"),
        ((X, W.half(), T), {}, ValueError, "share one dtype"),
        ((X, W.to("meta"), T), {}, ValueError, "another on meta"),
        ((X.double(), W.double(), T), {}, NotImplementedError, "no binary for torch.float64"),
        ((X, W, X[:, :5]), {}, NotImplementedError, "not probabilities"),
        ((X, W[:, None], T), {}, NotImplementedError, "two axes"),
        ((X, W, T), {"linear_bias": X[0]}, ValueError, "linear_bias has the shape"),
        ((X, W, T), {"softcap": 0}, ValueError, "softcap is a positive"),
        ((X, W, T), {"reduction": "max"}, ValueError, "reduction is"),
    ],
)
def test_refusals(ops, arguments, named, error, text):
    with pytest.raises(error, match=text):
        ops.linear_cross_entropy(*arguments, **named)
