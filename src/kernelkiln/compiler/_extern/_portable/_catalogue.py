"""The functions whose results are defined exactly, which therefore suit every back end."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from kernelkiln.compiler._extern._names import MODES, Form
from kernelkiln.compiler._extern._portable import _bits, _floats, _rounding
from kernelkiln.compiler._extern._portable._emit import Function, Machine, Value, llvm_type

Formula: TypeAlias = Callable[..., Value]


def write(
    symbol: str,
    form: Form,
    formula: Formula,
    machine: Machine,
    lanes: int | None,
    linkage: str = "",
) -> dict[str, str]:
    """The LLVM text of a function and of all that it needs, by symbol."""
    function = Function(machine)
    parameters = [Value(function, kind, lanes, f"%a{i}") for i, kind in enumerate(form.arguments)]
    result = formula(*parameters).to(form.result)
    head = (
        f"define {linkage}{llvm_type(form.result, lanes)} "
        f"@{symbol}({', '.join(map(str, parameters))}) alwaysinline nounwind"
    )
    return {**function.needs, symbol: function.text(head, result)}


def module_text(parts: Mapping[str, str]) -> str:
    return "".join(f"{parts[symbol]}\n\n" for symbol in sorted(parts))


def calling(symbol: str, form: Form) -> Formula:
    """A vendor's scalar function."""
    return lambda *values: values[0].function.call(symbol, form.result, None, *values)


def as_double(formula: Formula) -> Formula:
    """Compute floats as doubles. The one rounding at the end is then nearly all of the error."""
    return lambda *values: formula(*(v.to("f64") if v.kind == "f32" else v for v in values))


def _directed(mode: str) -> dict[str, Formula]:
    formulas: dict[str, Formula] = {
        "add": partial(_rounding.add, mode),
        "sub": partial(_rounding.subtract, mode),
        "mul": partial(_rounding.multiply, mode),
        "div": partial(_rounding.divide, mode),
        "rcp": partial(_rounding.reciprocal, mode),
        "sqrt": partial(_rounding.square_root, mode),
        "fma": partial(_rounding.fma, mode),
        "double2float": partial(_rounding.narrow, mode),
    }
    for real, real_kind in [("float", "f32"), ("double", "f64")]:
        for whole, whole_kind in [("int", "i32"), ("uint", "u32"), ("ll", "i64"), ("ull", "u64")]:
            formulas[f"{real}2{whole}"] = partial(_rounding.to_integer, mode, whole_kind)
            formulas[f"{whole}2{real}"] = partial(_rounding.to_float, mode, real_kind)
    return {f"{stem}_{mode}": formula for stem, formula in formulas.items()}


EXACT: dict[str, Formula] = {
    **{name: formula for mode in MODES for name, formula in _directed(mode).items()},
    "abs": abs,
    "floor": _floats.floor,
    "ceil": _floats.ceil,
    "trunc": _floats.trunc,
    "rint": _floats.rint,
    "nearbyint": _floats.rint,
    "round": _floats.round_away,
    "llrint": partial(_rounding.to_integer, "rn", "i64"),
    "llround": lambda x: _rounding.saturate("i64", _floats.round_away(x)),
    "sqrt": _floats.sqrt,
    "rsqrt_rn": as_double(lambda x: 1 / _floats.sqrt(x)),
    "fma": partial(_rounding.fma, "rn"),
    "fmod": _rounding.fmod,
    "remainder": _rounding.remainder,
    "copysign": _floats.copysign,
    "ldexp": _floats.ldexp,
    "scalbn": _floats.ldexp,
    "isnan": _floats.isnan,
    "isinf": _floats.isinf,
    "finitef": _floats.isfinite,
    "isfinited": _floats.isfinite,
    "signbit": _floats.signbit,
    "nextafter": _bits.nextafter,
    "fdim": _bits.positive_difference,
    "saturatef": _bits.clamp_to_unit,
    "ilogb": _bits.ilogb,
    "logb": _bits.logb,
    "rcp64h": _bits.rough_reciprocal,
    "float_as_int": Value.bits,
    "float_as_uint": Value.bits,
    "double_as_longlong": Value.bits,
    "int_as_float": lambda x: x.view("f32"),
    "uint_as_float": lambda x: x.view("f32"),
    "longlong_as_double": lambda x: x.view("f64"),
    "double2loint": Value.bits,
    "double2hiint": lambda x: x.bits() >> 32,
    "hiloint2double": lambda high, low: _bits.join(high, low).view("f64"),
    "clz": _rounding.leading_zeros,
    "popc": lambda x: x.intrinsic("ctpop"),
    "brev": lambda x: x.intrinsic("bitreverse"),
    "ffs": _bits.first_set,
    "byte_perm": _bits.byte_perm,
    "mulhi": _bits.multiply_high,
    "mul24": _bits.multiply_24,
    "sad": _bits.absolute_difference_plus,
    "hadd": _bits.average_down,
    "rhadd": _bits.average_up,
}
