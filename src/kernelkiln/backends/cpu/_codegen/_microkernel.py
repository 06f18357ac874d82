"""Matrix products of buffers, a block of registers at a time."""

from collections.abc import Callable
from typing import NamedTuple

from kernelkiln.backends.cpu._archs import Arch
from kernelkiln.backends.cpu._codegen._builder import Builder, Reg, constant, size_of
from kernelkiln.backends.cpu._codegen._system import has_bf16_dot

_PMADDWD = {
    64: "llvm.x86.avx512.pmaddw.d.512",
    32: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.sse2.pmadd.wd",
}


class Product(NamedTuple):
    """C = A B, or C += A B. C is row-major. Sizes and strides count elements as wide as C's.

    B is cut into panels of `panel_columns`, each of which has the given strides.
    """

    kind: str
    """C's type; or "bf16" or "i16", where an element of A and B is two neighbours along K."""
    rows: int
    depth: int
    columns: int
    a_row: int
    a_depth: int
    b_depth: int
    b_panel: int
    accumulate: bool

    @property
    def element(self) -> str:
        return {"bf16": "float", "i16": "i32"}.get(self.kind, self.kind)


def panel_columns(arch: Arch, element: str, columns: int) -> int:
    return min(columns, arch.registers // 8 * arch.vector_bytes // size_of(element))


Step = Callable[[Builder, Reg, Reg, Reg], Reg]


def _multiply_add(b: Builder, total: Reg, x: Reg, y: Reg) -> Reg:
    if total.element == "i32":
        return b.op("add", total, b.op("mul", x, y))
    return b.intrinsic("fmuladd", x, y, total)


def _i16_pairs(b: Builder, total: Reg, x: Reg, y: Reg) -> Reg:
    pairs = (b.reinterpret(each, "i16") for each in (x, y))
    return b.op("add", total, b.call(_PMADDWD[b.arch.vector_bytes], total, *pairs))


def _bf16_pairs(b: Builder, total: Reg, x: Reg, y: Reg) -> Reg:
    pairs = (b.reinterpret(each, "bfloat") for each in (x, y))
    return b.call("llvm.x86.avx512bf16.dpbf16ps.512", total, total, *pairs)


def _bf16_half(name: str, operand: int) -> Step:
    def step(b: Builder, total: Reg, x: Reg, y: Reg) -> Reg:
        halves = (b.op(name, b.cast("bitcast", each, "i32"), operand) for each in (x, y))
        return _multiply_add(b, total, *(b.cast("bitcast", half, "float") for half in halves))

    return step


def multiply(b: Builder, product: Product, *pointers: Reg) -> None:
    """The pointers are A, B, the C that is read, and the C that is written. Those may be one."""

    def call(variant: str, steps: list[Step], features: str = "") -> None:
        name = ".".join(["kiln.dot", *map(str, product), variant])
        b.helper(name, "void", pointers, lambda *args: _define(product, steps, *args), features)
        b.call(name, None, *pointers)

    if product.kind == "bf16":
        b.choose(
            has_bf16_dot(b),
            lambda: call("native", [_bf16_pairs], '"target-features"="+avx512bf16"'),
            lambda: call("plain", [_bf16_half("shl", 16), _bf16_half("and", 0xFFFF0000)]),
        )
    else:
        call("plain", [_i16_pairs if product.kind == "i16" else _multiply_add])


def _define(product: Product, steps: list[Step], b: Builder, *pointers: Reg) -> None:
    size = size_of(product.element)
    panel = panel_columns(b.arch, product.element, product.columns)
    vectors = max(panel * size // b.arch.vector_bytes, 1)
    # Three quarters of the registers hold sums, or half where a product needs one of its own.
    fused = product.kind != "i16" and b.arch.name != "x86_64-v1"
    height = min(b.arch.registers * (3 if fused else 2) // 4 // vectors, 8, product.rows)
    a, first_panel, old, new = pointers
    with b.loop(product.columns // panel) as column:
        across = b.op("mul", column, panel * size)
        this_panel = b.offset(first_panel, b.op("mul", column, product.b_panel * size))

        def block(row: Reg, rows: int) -> None:
            corner = b.op("add", b.op("mul", row, product.columns * size), across)
            operands = b.offset(a, b.op("mul", row, product.a_row * size)), this_panel
            results = b.offset(old, corner), b.offset(new, corner)
            _block(b, product, steps, (rows, vectors, panel // vectors), *operands, *results)

        full, rest = divmod(product.rows, height)
        with b.loop(full) as row:
            block(b.op("mul", row, height), height)
        if rest:
            block(constant("i64", full * height), rest)
    b.do("ret void")


def _block(
    b: Builder, product: Product, steps: list[Step], shape: tuple[int, int, int], *pointers: Reg
) -> None:
    (rows, vectors, lanes), (a, panel, old, new) = shape, pointers
    element, size = product.element, size_of(product.element)
    places = {
        (row, vector): (row * product.columns + vector * lanes) * size
        for row in range(rows)
        for vector in range(vectors)
    }
    sums = {key: b.variable(element, lanes) for key in places}
    for key, place in places.items():
        sums[key].set(b.load(b.offset(old, place), element, lanes) if product.accumulate else 0)
    with b.loop(product.depth) as k:
        a_column = b.offset(a, b.op("mul", k, product.a_depth * size))
        b_row = b.offset(panel, b.op("mul", k, product.b_depth * size))
        for step in steps:
            ys = [b.load(b.offset(b_row, v * lanes * size), element, lanes) for v in range(vectors)]
            for row in range(rows):
                x = b.splat(b.load(b.offset(a_column, row * product.a_row * size), element), lanes)
                for vector, y in enumerate(ys):
                    sums[row, vector].set(step(b, sums[row, vector].get(), x, y))
    for key, place in places.items():
        b.store(b.offset(new, place), sums[key].get())
