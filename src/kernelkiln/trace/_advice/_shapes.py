"""The shapes that a model really runs, under the names of the kernels that would serve them."""

import re
from collections import Counter

from kernelkiln.trace._advice._fusions import find_chains
from kernelkiln.trace._advice._ops import NO_SHAPES, units_of
from kernelkiln.trace._analyses._tensors import Inputs, Tensor
from kernelkiln.trace._capture import Capture
from kernelkiln.trace._errors import NotApplicableError
from kernelkiln.trace._result import Row, Tables

_SERVED_BY = {
    "aten::native_layer_norm": "layer_norm",
    "aten::_fused_rms_norm": "rms_norm",
    "aten::_softmax": "softmax",
    "aten::gelu": "gelu",
    "aten::silu": "silu",
    "aten::add": "add",
    "aten::mul": "mul",
}
_MATMUL_FROM = {"aten::mm": 0, "aten::addmm": 1, "aten::_int_mm": 0, "aten::_scaled_mm": 0}
_OURS = re.compile(r"kiln_ops::(\w+?)(?:_forward)?$")

Shape = tuple[tuple[str, str | int], ...]


def measure(capture: Capture) -> Tables:
    units = units_of(capture)
    if all(inputs.text is None for inputs in units.inputs):
        raise NotApplicableError(NO_SHAPES)
    calls: Counter[Shape] = Counter()
    chained = set()
    for chain in find_chains(capture):
        chained.update(chain.operators)
        if chain.tensor and chain.fusion.function != "scaled_dot_product_attention":
            calls[_rows_and_cols(chain.fusion.function, chain.tensor)] += 1
    library = capture.tree.outermost(capture.is_named("^aten::"))
    for row, inputs in zip(units.row.tolist(), units.inputs, strict=True):
        alone = row >= 0 and int(library[row]) not in chained
        if alone and (shape := _shape(capture.name_of(row), inputs)):
            calls[shape] += 1
    if not calls:
        raise NotApplicableError("no eager operator with shapes has a kernel in kiln_ops")
    return {"shapes": list(calls.items())}


def _rows_and_cols(function: str, tensor: Tensor, axes: int = 1) -> Shape:
    cols = Tensor(tensor.shape[-axes:], tensor.dtype).elements
    sizes = ("rows", tensor.elements // max(1, cols)), ("cols", cols)
    return ("function", function), ("dtype", tensor.dtype.name), *sizes


def _shape(name: str, inputs: Inputs) -> Shape | None:
    if name in _MATMUL_FROM:
        a, b = inputs[_MATMUL_FROM[name]], inputs[_MATMUL_FROM[name] + 1]
        if not all(isinstance(one, Tensor) and len(one.shape) == 2 for one in (a, b)):
            return None
        sizes = ("M", a.shape[0]), ("N", b.shape[1]), ("K", a.shape[1])
        return ("function", "matmul"), ("dtype", a.dtype.name), *sizes
    ours = _OURS.match(name)
    function, x = ours[1] if ours else _SERVED_BY.get(name), inputs[0]
    if not function or not isinstance(x, Tensor) or x.dtype.name not in ("fp16", "bf16", "fp32"):
        return None
    if function in ("add", "mul") and getattr(inputs[1], "shape", None) != x.shape:
        return None
    axes = len(inputs[1]) if function.endswith("_norm") and isinstance(inputs[1], tuple) else 1
    return _rows_and_cols(function, x, axes) if x.shape and x.elements else None


def merge(tables: Tables) -> Tables:
    calls: Counter[Shape] = Counter()
    for shape, count in tables["shapes"]:
        calls[shape] += count
    return {"shapes": [dict(shape) | {"calls": count} for shape, count in calls.most_common()]}


def document(rows: list[Row]) -> Row:
    """The file that `kernelkiln tune --shapes` reads."""
    shapes: dict[str, list[Row]] = {}
    for row in rows:
        own = {key: value for key, value in row.items() if key != "function"}
        shapes.setdefault(row["function"], []).append(own)
    return {"format": 1, "shapes": shapes}
