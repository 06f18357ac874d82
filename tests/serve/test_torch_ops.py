import itertools

import pytest
import torch
from serve import cycle
from support import gpu_target, write_project

SOURCE = """
    import triton
    import triton.language as tl

    @triton.jit
    def axpy(x, y, n, alpha, twice, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        added = tl.load(x + at, at < n) * tl.where(twice, 2 * alpha, alpha)
        tl.store(y + at, tl.load(y + at, at < n) + added, at < n)
"""
TABLES = """
    [tool.kernelkiln.kernels.axpy]
    source = "kernels.py:axpy"
    dtypes = ["fp32", "fp64"]
    args = { x = "*T", y = "*T", n = "i64", alpha = "fp32", twice = "i1" }
    extents = { x = "n", y = "n" }
    grid = ["cdiv(n, BLOCK)"]
    variants = [{ BLOCK = 64 }]
"""
_namespaces = (f"axpy_{number}" for number in itertools.count())


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def built(request, tmp_path_factory):
    project = write_project(tmp_path_factory.mktemp("ops"), TABLES, kernels_py=SOURCE)
    wheel = cycle.build(project, cycle.HOST if request.param == "cpu" else gpu_target())
    return wheel.register_ops(next(_namespaces)), request.param


def test_mutation_is_declared(built):
    ops, device = built
    written = [each.name for each in ops.axpy.default._schema.arguments if each.is_write]
    assert written == ["y"]
    x, y = torch.randn(2, 100, device=device).unbind()
    torch.library.opcheck(ops.axpy.default, (x.clone(), y.clone(), 100, 2.0, True))


def test_compile_traces_through_with_one_graph_for_all_sizes(built):
    ops, device = built

    def function(x):
        y = x + 1
        before = y.sum()
        ops.axpy(x, y, x.numel(), 1.5, True)
        return y - before

    # Inductor needs a C++ compiler and much time on a CPU. Mutation is handled before it.
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    torch._dynamo.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for size in 100, 333:
            x = torch.arange(size, device=device, dtype=torch.float64)
            assert torch.equal(compiled(x), 4 * x + 1 - (x + 1).sum())


def test_autograd_notices_an_overwritten_tensor(built):
    ops, device = built
    weight, saved = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
    loss = (weight * saved).sum()
    ops.axpy(torch.ones_like(saved), saved, 4, 1.0, False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        fresh = torch.ones(4, device=device)
        ops.axpy(saved, fresh, 4, 1.0, False)
    assert fresh.tolist() == [3] * 4


def test_the_launchers_checks_still_hold(built):
    ops, device = built
    with pytest.raises(ValueError, match="holds 4 elements"):
        ops.axpy(*torch.ones(2, 4, device=device), 5, 1.0, False)


def test_a_recorded_kernel_takes_its_grid_and_constants(wheel):
    ops = wheel.register_ops()
    assert ops is wheel.register_ops() is torch.ops.project

    def function(x, block):
        out = torch.zeros_like(x)
        ops.scale_kernel(x, out, len(x), 1, 1.5, [1], BLOCK=block)
        return out

    x = torch.ones(300)
    for block in 64, 256:
        out = torch.compile(function, fullgraph=True, backend="aot_eager")(x, block)
        assert out.tolist() == [3] * block + [0] * (300 - block)
    for block in None, 32:
        with pytest.raises(ValueError, match="It has: BLOCK=64; BLOCK=256"):
            function(x, block)


def test_a_namespace_that_cannot_be_used(wheel):
    library = torch.library.Library("taken_by_another", "FRAGMENT")
    library.define("swap_kernel() -> ()")
    with pytest.raises(ValueError, match="swap_kernel exists already"):
        wheel.register_ops("taken_by_another")
    with pytest.raises(ValueError, match="cannot be a namespace"):
        wheel.register_ops("a-b")
