"""Rules for reductions, scans and `map_elementwise`: the operations that take a function."""

import math
from collections.abc import Sequence

from kernelkiln.backends.cpu._codegen import _elementwise
from kernelkiln.backends.cpu._codegen._affine import lane_offsets
from kernelkiln.backends.cpu._codegen._builder import Reg, Variable, constants
from kernelkiln.backends.cpu._codegen._control import inline
from kernelkiln.backends.cpu._codegen._floats import STORAGE, literal
from kernelkiln.backends.cpu._codegen._index import (
    ONE,
    ZERO,
    counted,
    fields,
    in_order,
    lanes_at,
    log2,
)
from kernelkiln.backends.cpu._codegen._lowering import Lowering, Rule
from kernelkiln.backends.cpu._codegen._memory import Chunk
from kernelkiln.backends.cpu._codegen._sweep import Sweep
from kernelkiln.backends.cpu._codegen._tiles import Splat, Tile, allocate, splat
from kernelkiln.compiler._ttir import Op

_IDENTITIES = {
    **dict.fromkeys(("arith.addi", "arith.ori", "arith.xori", "arith.maxui"), 0),
    **dict.fromkeys(("arith.muli", "arith.mulf"), 1),
    **dict.fromkeys(("arith.andi", "arith.minui"), -1),
    **dict.fromkeys(("arith.maxnumf", "arith.minnumf"), math.nan),
    "arith.addf": -0.0,
}
_COMMUTATIVE = (*_IDENTITIES, "arith.maxsi", "arith.minsi", "arith.maximumf", "arith.minimumf")


def _vectorises(op: Op) -> bool:
    """Whether the function can take vectors as they are: it has no branch and no memory access."""
    blocks = op.regions[0]
    return len(blocks) == 1 and all(
        inner.name in _elementwise.RULES
        or inner.name == "arith.constant"
        or (inner.name == "tt.extern_elementwise" and inner.attributes["pure"])
        for inner in blocks[0].ops[:-1]
    )


def _apply(lo: Lowering, op: Op, arguments: Sequence[Reg]) -> list[Reg]:
    results = inline(lo, op.regions[0], [splat(argument) for argument in arguments])
    lanes = arguments[0].lanes
    return [lo.b.splat(tile.value, lanes) for tile in results if isinstance(tile, Splat)]


def _only_operation(op: Op) -> str | None:
    """The name of the one operation that the combiner is, if it is no more."""
    block = op.regions[0][0]
    if len(block.ops) != 2 or len(op.operands) != 1 or len(op.regions[0]) != 1:
        return None
    inner, last = block.ops
    plain = set(inner.operands) == set(block.arguments) and last.operands == inner.results
    return inner.name if plain else None


def _commutes(op: Op) -> bool:
    """Triton's own combiners all do. For any other, the order of the elements is kept."""
    standard = op.locations and op.locations[0].file.endswith("triton/language/standard.py")
    return bool(standard) or _only_operation(op) in _COMMUTATIVE


def _fold(lo: Lowering, op: Op, values: list[Reg], bits: Sequence[int]) -> list[Reg]:
    """Combine the lanes that differ in these bits of their number, in the order given."""
    bits = list(bits)
    while bits:
        bit = bits.pop(0)
        lower = [lane for lane in range(values[0].lanes) if not lane >> bit & 1]
        upper = [lane | 1 << bit for lane in lower]
        values = _apply(lo, op, [lo.b.shuffle(x, half) for half in (lower, upper) for x in values])
        bits = [other - (other > bit) for other in bits]
    return values


class _Running:
    """What has been combined so far in a loop."""

    def __init__(self, lo: Lowering, op: Op, lanes: int) -> None:
        self._lo, self._op = lo, op
        elements = [operand.type.element for operand in op.operands]
        self.variables: list[Variable] = [lo.b.variable(STORAGE[e], lanes) for e in elements]
        identity = _IDENTITIES.get(_only_operation(op) or "")
        self._primed = identity is not None
        for variable, element in zip(self.variables, elements, strict=True):
            variable.set(literal(element, 0 if identity is None else identity))

    def get(self) -> list[Reg]:
        return [variable.get() for variable in self.variables]

    def set(self, values: Sequence[Reg]) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            variable.set(value)

    def joined(self, counter: Reg, values: list[Reg]) -> list[Reg]:
        """All that came before `values`, if anything did, combined with them."""
        lo = self._lo
        if counter.number == 0:
            return values
        if self._primed:
            return _apply(lo, self._op, self.get() + values)
        first = lo.b.compare("eq", counter, 0)
        return lo.b.choose(first, lambda: values, lambda: _apply(lo, self._op, self.get() + values))


def _reduce(lo: Lowering, op: Op) -> list[Tile]:
    b, shape = lo.b, op.operands[0].type.shape
    axis, commutes = fields(shape)[op.attributes["axis"]], _commutes(op)
    most_bits = 0 if not _vectorises(op) else None if commutes else log2(b.arch.lanes)
    sweep = Sweep(b, lo.operands(op), shape, most_bits=most_bits)
    across = [lane_bit for lane_bit, bit in enumerate(sweep.lanes) if bit in axis]
    staying = [bit for bit in sweep.lanes if bit not in axis]
    steps = [bit for bit in axis if bit not in sweep.lanes]
    buffers = [allocate(b, tile.element, range(sweep.bits - len(axis))) for tile in sweep.roots]
    with sweep.loops(skipping=axis) as index:
        running = _Running(lo, op, 1 << len(sweep.lanes if commutes else staying))
        with b.loop(1 << len(steps)) as counter:
            values = sweep.values(index | counted(counter, steps))
            running.set(
                running.joined(counter, values if commutes else _fold(lo, op, values, across))
            )
        totals = _fold(lo, op, running.get(), across[::-1]) if commutes else running.get()
        place = {bit: each for bit, each in index.items() if bit not in axis} | lanes_at(staying)
        for buffer, total in zip(buffers, totals, strict=True):
            buffer.write(Chunk(b, len(staying)), in_order(place), total)
    sweep.finish()
    return [splat(total) for total in totals] if sweep.bits == len(axis) else list(buffers)


def _scan_lanes(lo: Lowering, op: Op, values: list[Reg], bits: Sequence[int]) -> list[Reg]:
    """Scan within a vector. Each bit in turn adds the total of one half to the other half."""
    b, reverse = lo.b, op.attributes["reverse"]
    lanes = range(values[0].lanes)
    for count, bit in enumerate(bits):
        lower = sum(1 << each for each in bits[:count])
        if reverse:
            ends = [lane & ~lower | 1 << bit for lane in lanes]
        else:
            ends = [(lane | lower) & ~(1 << bit) for lane in lanes]
        combined = _apply(lo, op, [b.shuffle(value, ends) for value in values] + values)
        later = constants("i1", [bool(lane >> bit & 1) != reverse for lane in lanes])
        values = [b.select(later, new, old) for new, old in zip(combined, values, strict=True)]
    return values


def _scan(lo: Lowering, op: Op) -> list[Tile]:
    b, shape, reverse = lo.b, op.operands[0].type.shape, op.attributes["reverse"]
    axis = fields(shape)[op.attributes["axis"]]
    most_bits = log2(b.arch.lanes) + 1 if _vectorises(op) else 0
    sweep = Sweep(b, lo.operands(op), shape, most_bits=most_bits)
    across = [bit for bit in sweep.lanes if bit in axis]
    steps = [bit for bit in axis if bit not in sweep.lanes]
    buffers = [allocate(b, tile.element, range(sweep.bits)) for tile in sweep.roots]
    end = 0 if reverse else sum(1 << bit for bit in across)
    last = [
        end + lane for lane in lane_offsets([0 if bit in axis else 1 << bit for bit in sweep.lanes])
    ]
    with sweep.loops(skipping=axis) as index:
        running = _Running(lo, op, len(last))
        with b.loop(1 << len(steps)) as counter:
            step = b.op("sub", (1 << len(steps)) - 1, counter) if reverse else counter
            place = index | counted(step, steps)
            values = running.joined(counter, _scan_lanes(lo, op, sweep.values(place), across))
            running.set([b.shuffle(value, last) for value in values])
            for buffer, value in zip(buffers, values, strict=True):
                buffer.write(Chunk(b, len(sweep.lanes)), in_order(place), value)
    sweep.finish()
    return list(buffers)


def _map(lo: Lowering, op: Op) -> list[Tile]:
    """The function takes `pack` neighbouring elements of each operand, and returns as many."""
    b, shape, pack = lo.b, op.results[0].type.shape, op.attributes["pack"]
    if not shape:
        return inline(lo, op.regions[0], lo.operands(op))
    packed = range(log2(pack))
    sweep = Sweep(b, lo.operands(op), shape, most_bits=None if _vectorises(op) and pack == 1 else 0)
    buffers = [allocate(b, STORAGE[each.type.element], range(sweep.bits)) for each in op.results]
    with sweep.loops(skipping=packed) as index:
        places = [
            index | {bit: ONE if i >> bit & 1 else ZERO for bit in packed} for i in range(pack)
        ]
        elements = [sweep.values(place) for place in places]
        results = _apply(lo, op, [each[i] for i in range(len(op.operands)) for each in elements])
        for i, result in enumerate(results):
            buffers[i // pack].write(Chunk(b, len(sweep.lanes)), in_order(places[i % pack]), result)
    sweep.finish()
    return list(buffers)


RULES: dict[str, Rule] = {"tt.reduce": _reduce, "tt.scan": _scan, "tt.map_elementwise": _map}
