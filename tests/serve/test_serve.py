import contextlib
import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import triton
import triton.language as tl
from numpy.testing import assert_array_equal
from serve import cycle
from support import import_package, run_python, write_project
from triton.runtime.autotuner import Autotuner

import kernelkiln
from kernelkiln import record_project

pytestmark = pytest.mark.triton_versions
X = np.arange(4000, dtype=np.float32)


@pytest.fixture
def serving(wheel):
    with wheel.serve(strict=True) as active:
        yield active


def test_new_sizes_ones_and_unaligned_views_need_no_new_binary(library, serving):
    views = X[:200], X[:1], X[1:778], X[3::5], X[:0], X[:16]
    for view in views * 2:
        assert_array_equal(library.scale(view), view * 3)
    assert (serving.hits, serving.misses) == ({"scale_kernel": 12}, [])


def test_calls_that_alternate_each_get_their_own_binary(library, serving):
    x, fine = X[:300], X[:300].astype(np.float64) + 2**-30
    for _ in range(3):
        assert_array_equal(library.scale(x), x * 3)
        assert_array_equal(library.scale(x, bias=x), x * 4)
        assert_array_equal(library.scale(x, block=256), x * 3)
        assert_array_equal(library.scale(fine), fine * 3)


def test_ignored_constexprs_and_schedules_do_not_matter(library, serving):
    assert_array_equal(library.scale(X, BATCH=77, num_warps=8, launch_pdl=True), X * 3)


def test_an_option_that_has_been_served_still_tells_calls_apart(library, serving):
    for _ in range(2):
        assert_array_equal(library.scale(X, enable_fp_fusion=True, num_warps=8), X * 3)
        assert_array_equal(library.scale(X), X * 3)
        with pytest.raises(RuntimeError, match="enable_fp_fusion is False"):
            library.scale(X, enable_fp_fusion=False, num_warps=8)
    assert serving.hits == {"scale_kernel": 4}


def test_a_constexpr_batch_size_is_served_by_the_generic_kernel(library, serving):
    for shape in (2, 3, 8), (5, 7, 8), (1, 1, 8), (5, 2, 8), (2, 9, 8):
        x = X[: np.prod(shape)].reshape(shape)
        assert_array_equal(library.swap(x), x.swapaxes(0, 1))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda lib: lib.scale(X, block=128), "scale_kernel .*BLOCK is 128, but .* has (64|256)"),
        (lambda lib: lib.scale(X.astype("f2")), r"x is \*fp16, but .* \*fp32; out is"),
        (lambda lib: lib.scale(X, factor=True), "factor is u1, but .* fp32"),
        (lambda lib: lib.scale(X, bias=X, block=256), "(BLOCK is 256|bias is)"),
        (lambda lib: lib.scale(X, bias=X.astype("i4")), r"bias is \*i32"),
        (lambda lib: lib.scale(X, enable_fp_fusion=False), "enable_fp_fusion is False"),
        (lambda lib: lib.scale(X, num_wraps=4), "the option num_wraps"),
        (lambda lib: lib.scale(X, bias=(X, X)), r"bias is \(bias_0, bias_1\)"),
        (lambda lib: lib.scale_kernel[(0,)](X, X, None, 2**63, 1, 1.0, 64), "n is u64"),
        (lambda lib: lib.apply(X[:8], lib.amplify), "FUNCTION is the function"),
        (lambda lib: lib.apply(X[:8], lib.negate, tl.int32), "VIA is i32, but .* fp32"),
        (lambda lib: lib.apply(X[:4], lib.negate), r"SHAPE is \(4\)"),
        (lambda lib: lib.swap(X[:24].reshape(2, 3, 4)), "D is 4, but .* 8"),
        (lambda lib: lib.shift(X[:99], bias=X), "shift_kernel .*HAS_BIAS is True"),
        (lambda lib: lib.negate[(1,)](X), "negate .*project does not have it"),
    ],
)
def test_a_strict_miss_says_what_differs(library, serving, call, reason):
    library.workload()  # A miss must not be mistaken for a call that has been seen.
    for _ in range(2):
        with pytest.raises(RuntimeError, match=reason):
            call(library)
    assert [miss.calls for miss in serving.misses] == [2]


def test_functions_dtypes_and_tuples_as_constants(library, serving):
    assert_array_equal(library.apply(X[:8], library.negate), -X[:8])


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("* factor", "/ factor", "scale_kernel"),
        ("value * GAIN", "value + GAIN", "amplify"),
        ("constexpr(2.0)", "constexpr(3.0)", "GAIN in amplify"),
    ],
)
def test_an_upgraded_library_never_runs_a_stale_binary(tmp_path, serving, old, new, named):
    upgraded = cycle.import_library(tmp_path, old, new)
    with pytest.raises(RuntimeError, match=rf"scale_kernel .*These differ: {named}\."):
        upgraded.scale(X)
    assert_array_equal(upgraded.shift(X[:99]), X[:99] + 1)


def test_moved_lines_still_match(tmp_path, serving):
    moved = cycle.import_library(tmp_path, "import triton\n", "import triton\n\n\n\n")
    assert_array_equal(moved.scale(X), X * 3)


def test_a_global_that_changes_later_is_noticed(library, serving):
    for _ in range(2):
        library.scale(X)
    library.GAIN = tl.constexpr(5.0)
    with pytest.raises(RuntimeError, match="GAIN in amplify"):
        library.scale(X)


def test_an_autotuner_gets_the_winner_for_its_size_and_times_nothing(library, serving):
    for size, block in [(100, 32), (1000, 128), (37, 32), (101, 128), (3999, 128)] * 2:
        assert_array_equal(library.shift(X[:size]), X[:size] + 1)
        assert library.shift_kernel.fn.best_config.kwargs == {"BLOCK": block}
    assert (library.timed, serving.hits) == ([], {"shift_kernel": 10})


def test_an_autotuner_passes_over_a_config_whose_heuristic_has_no_binary(library, serving):
    assert_array_equal(library.shift(X[:96]), X[:96] + 1)  # EVEN, for blocks of 32
    assert library.shift_kernel.fn.best_config.kwargs == {"BLOCK": 128}


def test_an_autotuners_pruning_is_obeyed(library, serving):
    library.shift_kernel.fn.early_config_prune = lambda configs, *_, **__: configs[2:]
    assert_array_equal(library.shift(X[:100]), X[:100] + 1)
    assert library.shift_kernel.fn.best_config.kwargs == {"BLOCK": 128}


def test_other_misses_warn_once_compile_and_can_be_fed_back(recorded, wheel, library, tmp_path):
    def calls():
        assert_array_equal(library.scale(X, block=128), X * 3)
        assert_array_equal(library.shift(X[:99], bias=X[5:]), X[:99] + 6)

    log = tmp_path / "misses.jsonl"
    with wheel.serve(log=log) as serving, kernelkiln.activate("cpu"):
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            for _ in range(3):
                calls()
        library.scale(X)
    assert [str(each.message).split()[3] for each in warned] == ["scale_kernel", "shift_kernel"]
    assert [(m.kernel, m.calls) for m in serving.misses] == [
        ("scale_kernel", 3),
        ("shift_kernel", 3),
    ]
    assert serving.hits == {"scale_kernel": 1}
    project = shutil.copytree(recorded, tmp_path / "copy") / "project"
    assert len(record_project(project, recordings=[log]).added) == 2
    with cycle.build(project).serve(strict=True):
        calls()


def test_constexpr_functions_give_the_same_results_on_the_host(serving):
    assert [triton.cdiv(7, 2), triton.cdiv(tl.constexpr(7), 2), triton.cdiv(7, y=2)] == [4, 4, 4]
    assert type(triton.next_power_of_2(tl.constexpr(5))) is int
    with pytest.raises(ZeroDivisionError):
        triton.cdiv(7, 0)


def test_closing_restores_triton(wheel, library):
    def state():
        function, driver = triton.JITFunction, triton.runtime.driver._active
        return function.run, function.__getitem__, Autotuner.run, triton.cdiv.__call__, driver

    with contextlib.suppress(RuntimeError):  # A GPU's driver stays, whoever first asks for it.
        triton.runtime.driver.active.get_current_target()
    before = state()
    with wheel.serve(strict=True) as serving:
        library.scale(X)
        kept = library.scale_kernel[(1,)]
        assert triton.runtime.driver.active.get_current_target()
    assert state() == before
    out = np.zeros(4, np.float32)
    with kernelkiln.activate("cpu"):
        kept(X, out, None, 4, 1, 1.5, 64)
    assert (out.tolist(), serving.hits) == ([0, 3, 6, 9], {"scale_kernel": 1})


def test_a_hand_written_wheel_serves_beside_a_recorded_one(wheel, library, tmp_path):
    tables = """
        [tool.kernelkiln.kernels.mine]
        source = "library.py:scale_kernel"
        dtypes = ["fp16", "fp32"]
        args = { rows = "i64", out = "*T", x = "*T", factor = "fp32", n = "i64" }
        grid = ["rows"]
        constants = { bias = { none = true }, stride = 1 }
        variants = [{ when = "rows < 9", BLOCK = 16 }, { when = "n == 5", BLOCK = 8 }]
    """
    shutil.copy(cycle.LIBRARY, write_project(tmp_path / "own", tables))
    first, second = wheel.serve(strict=True), cycle.build(tmp_path / "own").serve(strict=True)
    with first, second:
        for _ in range(2):
            assert_array_equal(library.scale(X), X * 3)
            assert_array_equal(library.scale(X, block=16), X * 3)
            assert_array_equal(library.scale(X[:99].astype("f2"), block=16), X[:99] * 3)
            assert_array_equal(library.scale(X[:5], block=8), X[:5] * 3)
        with pytest.raises(RuntimeError, match=r"stride is 2|BLOCK is 16"):
            library.scale(X[::2], block=16)
        with pytest.raises(RuntimeError, match="compiled for n == 5"):
            library.scale(X[:6], block=8)
        with pytest.raises(RuntimeError, match=r"bias is \(bias_0"):
            library.scale(X, bias=(X, X))
        first.close()
        assert_array_equal(library.scale(X, block=16), X * 3)
        with pytest.raises(RuntimeError, match="BLOCK is 64"):
            library.scale(X)
    assert (first.hits, second.hits) == ({"scale_kernel": 2}, {"scale_kernel": 7})


def test_warmup_hooks_and_reinterpreted_tensors(library, serving):
    torch = pytest.importorskip("torch")
    rest, out = (None, 4, 1, 1.5, 64, 1), torch.zeros(4)
    compiled = library.scale_kernel.warmup(torch.float32, torch.float32, *rest, grid=(1,))
    assert (compiled.name, serving.hits) == ("scale_kernel", {})
    compiled[(1, 1, 1)](torch.ones(4), out, *rest)
    assert out.tolist() == [3] * 4
    seen = []
    library.scale_kernel.add_pre_run_hook(lambda *arguments, **_: seen.append(arguments[3]))
    bits = triton.reinterpret(torch.full([4], 2.0).view(torch.int32), tl.float32)
    for x in bits, torch.full([4], 2.0), bits:
        library.scale_kernel[(1,)](x, out.zero_(), *rest)
        assert out.tolist() == [6] * 4
    assert seen == [4, 4, 4]


def test_a_damaged_binary_is_a_miss(wheel, library, tmp_path):
    package = shutil.copytree(Path(wheel.__file__).parent, tmp_path / "damaged")
    for binary in package.glob("_kiln/data/binaries/*"):
        binary.write_bytes(binary.read_bytes()[:-1])
    with import_package(package).serve(strict=True):
        for call in library.scale, library.shift:
            with pytest.raises(RuntimeError, match=r"no binary for .*does not match the hash"):
                call(X[:99])


def test_first_calls_from_many_threads(library, serving):
    def work(size):
        assert_array_equal(library.scale(X[:size]), X[:size] * 3)
        assert_array_equal(library.shift(X[:size]), X[:size] + 1)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(1, 400, 2)))
    assert serving.hits == {"scale_kernel": 200, "shift_kernel": 200}


@pytest.mark.parametrize("order", ["import library; {}", "{}; import library"])
def test_needs_neither_kernelkiln_nor_a_compiler(recorded, wheel, tmp_path, order):
    script = (
        "import sys; sys.modules['kernelkiln'] = sys.modules['llvmlite'] = None;"
        "import project; project.load(); assert 'triton' not in sys.modules;"
        + order.format("serving = project.serve(strict=True)")
        + "; library.workload(); print(sum(serving.hits.values()))"
    )
    paths = Path(wheel.__file__).parents[1], recorded, os.environ.get("PYTHONPATH", "")
    variables = {"PATH": "", "TRITON_CACHE_DIR": str(tmp_path)}
    done = run_python(
        "-P", "-c", script, env={**variables, "PYTHONPATH": ":".join(map(str, paths))}
    )
    assert (done.stdout, list(tmp_path.iterdir())) == ("8\n", [])


def test_a_wheel_with_no_driver_for_its_binaries(wheel, library, tmp_path):
    package = shutil.copytree(Path(wheel.__file__).parent, tmp_path / "driverless")
    manifest = package / "_kiln" / "data" / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"name":"cpu"', '"name":"acme"'))
    with import_package(package).serve(strict=True), pytest.raises(RuntimeError, match="no driver"):
        library.scale(X)


@pytest.mark.parametrize(
    ("call", "helps"),
    [
        (lambda lib: lib.scale(X, block=128), True),
        (lambda lib: lib.negate[(1,)](X), True),
        (lambda lib: lib.scale(X, num_wraps=4), False),
        (lambda lib: lib.scale(X, BATCH=object()), False),
        (lambda lib: lib.negate[(1,)](3), False),
        (
            lambda lib: lib.scale_kernel[(1,)](
                X, np.frombuffer(b"1234", "f4"), None, 1, 1, 1.0, 64
            ),
            False,
        ),
    ],
)
def test_a_miss_advises_recording_only_where_that_would_help(library, serving, call, helps):
    with pytest.raises(RuntimeError, match="no binary") as raised:
        call(library)
    assert ("kernelkiln record" in str(raised.value)) == helps


def test_a_narrow_launch_is_reported_logged_and_mended(tmp_path, caplog):
    cycle.record(tmp_path, "import library, numpy as np; library.scale(np.ones(99, 'f4')[::3])")
    project, log = cycle.with_few_forms(tmp_path / "project"), tmp_path / "log"
    library = cycle.import_file("library", tmp_path / "library.py", register=False)
    with cycle.build(project).serve(strict=True, log=log) as serving:
        for view in X[::3], X, X:
            assert_array_equal(library.scale(view), view * 3)
    assert [(found.argument, found.calls) for found in serving.narrow] == [("stride", 2)]
    assert ["slower than Triton's JIT" in line for line in caplog.messages] == [True]
    assert record_project(project, recordings=[log]).skipped == ()
    with cycle.build(project).serve(strict=True) as serving:
        assert_array_equal(library.scale(X), X * 3)
    assert serving.narrow == []
