"""Choose among a function's overloads while Triton compiles a kernel.

Every stub module carries a copy of what follows, so it may import nothing but Triton.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from triton.language import core

# The type that stands in where a function has no overload for a narrow one.
_PROMOTED = {
    "fp16": "fp32",
    "bf16": "fp32",
    "int1": "int32",
    "int8": "int32",
    "int16": "int32",
    "uint8": "uint32",
    "uint16": "uint32",
}


def _type_name(value: Any) -> str:
    return str(value.dtype) if isinstance(value, core.tensor) else type(value).__name__


def _distance(value: Any, wanted: str) -> int | None:
    """How far an argument is from a parameter's type, or None if it cannot be passed as one."""
    given, dtype = _type_name(value), core.dtype(wanted)
    if isinstance(value, core.tensor):
        return 0 if given == wanted else 16 if _PROMOTED.get(given) == wanted else None
    unusual = dtype.primitive_bitwidth != 32
    if isinstance(value, int) and dtype.is_int():
        fits = dtype.get_int_min_value() <= value <= dtype.get_int_max_value()
        return unusual + dtype.is_int_unsigned() if fits else None
    if isinstance(value, int | float) and dtype.is_floating():
        return (dtype.primitive_bitwidth < 32) + unusual + 3 * isinstance(value, int)
    return None


def _resolve(
    name: str, signatures: Iterable[tuple[str, ...]], arguments: Sequence[Any], semantic: Any
) -> tuple[tuple[str, ...], list[Any]]:
    """The nearest signature, and the arguments as tensors of its types."""
    values = [each.value if isinstance(each, core.constexpr) else each for each in arguments]
    signatures = list(signatures)
    totals = {}
    for signature in signatures:
        distances = [d for d in map(_distance, values, signature) if d is not None]
        if len(distances) == len(values) == len(signature):
            totals[signature] = sum(distances)
    if not totals:
        known = ", ".join(f"({', '.join(signature)})" for signature in signatures)
        given = ", ".join(map(_type_name, values))
        raise TypeError(f"{name} has no overload for ({given}). It takes: {known}.")
    best = min(totals, key=totals.__getitem__)
    return best, [
        semantic.cast(value, core.dtype(wanted))
        if isinstance(value, core.tensor)
        else semantic.scalar_constant(value, core.dtype(wanted))
        for value, wanted in zip(values, best, strict=True)
    ]


def _narrowed(result: Any, arguments: Sequence[Any], passed: Sequence[Any], semantic: Any) -> Any:
    """An fp32 result goes back to the 16-bit type that all float arguments were promoted from."""
    floats = [
        (given.dtype, used.dtype)
        for given, used in zip(arguments, passed, strict=True)
        if isinstance(given, core.tensor) and given.dtype.is_floating()
    ]
    if len(set(floats)) == 1 and floats[0][1] == result.dtype:
        return semantic.cast(result, floats[0][0])
    return result


def _extern(symbol: str, result: str, tensors: Sequence[Any], semantic: Any) -> Any:
    table = {tuple(tensor.dtype for tensor in tensors): (symbol, core.dtype(result))}
    return core.extern_elementwise("", "", list(tensors), table, is_pure=True, _semantic=semantic)
