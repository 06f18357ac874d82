"""Random Triton kernels, each with its inputs, from a seed.

Their results are exact: floats are summed only where they hold small whole numbers, and never
overflow. So a comparison with the interpreter needs no tolerance.

Run as a script under TRITON_INTERPRET=1, this saves what the interpreter makes of a range of seeds.
"""

import importlib.util
import math
import random
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

TYPES = ("int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64")
PROGRAMS = 2
REGION = 1 << 15  # the elements of each buffer that one program may touch
OUTPUT = 1 << 15

PRELUDE = """\
import triton
import triton.language as tl


@triton.jit
def compose(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def last_odd(x, y):
    return tl.where(y % 2 != 0, y, x)


@triton.jit(do_not_specialize=["one"])
def kernel(a, b, c, out, one, n, m):
    pid = tl.program_id(0)
    a, b, c = a + pid * {region}, b + pid * {region}, c + pid * {region}
    out += pid * {output}
"""


class Variable(NamedTuple):
    name: str
    shape: tuple
    type: str


def along(text, axis, rank):
    slices = ", ".join(":" if each == axis else "None" for each in range(rank))
    return f"({text})[{slices}]" if rank > 1 else f"({text})"


def positions(shape):
    if not shape:
        return "0"
    return f"tl.reshape(tl.arange(0, {math.prod(shape)}), {list(shape)})"


class Kernel:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        shared = self.pick(TYPES)
        self.buffers = {"a": shared, "b": shared, "c": self.pick(TYPES)}
        # a and b are views of one storage: the same, overlapping, or apart.
        self.distance = self.pick([0, 0, 1, 3, 60, 99, 200, 9000])
        self.scalars = {"one": 1, "n": self.pick([3, 17, 61, 100, 700]), "m": 3}
        self.lines, self.variables, self.depth, self.count, self.written = [], [], 1, 0, 0
        self.shapes = [self.new_shape() for _ in range(2)]
        self.load()
        for _ in range(self.random.randint(4, 14)):
            self.statement()
        for variable in self.variables[-1:] + self.some(self.variables, 3):
            self.show(variable)
        head = PRELUDE.format(region=REGION, output=OUTPUT)
        self.source = head + "\n".join(self.lines) + "\n"

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, items, most):
        return self.random.sample(items, self.random.randint(1, min(most, len(items))))

    def new_shape(self):
        while True:
            rank = self.pick([1, 1, 2, 2, 2, 3])
            shape = tuple(self.pick([1, 2, 4, 8, 16, 32, 64, 128, 512]) for _ in range(rank))
            if math.prod(shape) <= 1024:
                return shape

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def define(self, text, shape, type):
        variable = Variable(self.name(), tuple(shape), type)
        self.line(f"{variable.name} = ({text}).to(tl.{type})")
        self.variables.append(variable)
        return variable

    def tensor(self, wanted=lambda shape: True):
        found = [each for each in self.variables if each.shape and wanted(each.shape)]
        return self.pick(found[-4:] if self.chance(0.7) else found) if found else None

    def like(self, shape, type):
        """An expression of this shape and type, from what there is."""

        def fits(own):
            pairs = zip(own, shape, strict=False)
            return not own or (len(own) == len(shape) and all(x in (1, y) for x, y in pairs))

        found = [each for each in self.variables if fits(each.shape)]
        if not found:
            found = [self.load(shape)]
        chosen = self.pick(found[-5:])
        text = self.converted(chosen, type)
        return text if chosen.shape == shape else f"({text} + tl.zeros({list(shape)}, tl.{type}))"

    def converted(self, variable, type):
        text = variable.name
        if "float" in variable.type and "int" in type:
            text += ".to(tl.int32)"
        if "int" in variable.type and "float" in type:
            text = f"({text}.to(tl.int32) % 128)"
        return f"{text}.to(tl.{type})"

    def address(self, shape, distinct):
        """Offsets within a region. Those of a store are distinct."""
        order = list(reversed(range(len(shape))))
        if self.chance(0.25):
            self.random.shuffle(order)
        stride, terms = self.pick([1] * 7 + [2, 4, -1]), []
        for axis in order:
            index = f"tl.arange(0, {shape[axis]})"
            if self.chance(0.15):
                index += ".to(tl.int64)"
            if self.chance(0.1):
                index = f"({index} + {self.pick(['m', '5', '16'])}) % {shape[axis]}"
            elif not distinct and self.chance(0.25):
                forms = ["({} + m) % n", "{} // 2", "{} // m", "{} & 7", "tl.minimum({}, n)"]
                index = self.pick([*forms, "{} * 0", "{} >> 4"]).format(index)
            factor = f"(one * {stride})" if self.chance(0.35) else stride
            terms.append(f"{along(index, axis, len(shape))} * {factor}")
            stride = abs(stride) * shape[axis] + self.pick([0, 0, 0, 1, 3])
        if not distinct and self.chance(0.15):
            picks = tuple(self.pick([1, size]) for size in shape)
            terms.append(f"({self.like(picks, 'int32')} & 63)")
        return " + ".join([str(2048 + self.pick([0, 0, 0, 1, 7, 64])), *terms])

    def mask(self, shape):
        parts = []
        for axis, size in enumerate(shape):
            if self.chance(0.7):
                rare = [">= m", f"<= {size} - m", f"< {size} * one", "!= 5", "+ 9 < n"]
                bound = "< n" if self.chance(0.6) else self.pick(rare)
                parts.append(along(f"tl.arange(0, {size}) {bound}", axis, len(shape)))
        if self.variables and self.chance(0.15):
            parts.append(f"({self.like(shape, 'int32')} % 3 != 0)")
        if shape and self.chance(0.1):
            parts.append(f"(pid + 0 * {positions(shape)} == 0)")
        return self.pick([" & ", " & ", " & ", " | "]).join(parts) or None

    def load(self, shape=None):
        if shape is None:
            shape = () if self.variables and self.chance(0.1) else self.pick(self.shapes)
        buffer = self.pick("abc")
        address = self.address(shape, distinct=not self.variables)
        mask = self.mask(shape) if self.variables or self.chance(0.5) else None
        options = f", mask={mask}, other={self.pick([0, 3])}" if mask else ""
        return self.define(f"tl.load({buffer} + ({address}){options})", shape, self.buffers[buffer])

    def store(self):
        shape, buffer = self.pick(self.variables[-3:]).shape, self.pick("abc")
        value, mask = self.like(shape, self.buffers[buffer]), self.mask(shape)
        hint = ', cache_modifier=".cs"' if self.chance(0.1) else ""
        self.line(f"tl.store({buffer} + ({self.address(shape, True)}), {value}, {mask}{hint})")

    def update(self):
        """Load and store through the same offsets, as an in-place kernel does."""
        shape, offsets = self.pick(self.shapes), self.name()
        self.line(f"{offsets} = {self.address(shape, True)}")
        mask, (source, target) = self.mask(shape), self.random.choices("ab", k=2)
        options = f", {mask}, 3" if mask and self.chance(0.7) else ""
        value = self.define(f"tl.load({source} + {offsets}{options})", shape, self.buffers[source])
        self.line(f"tl.store({target} + {offsets}, {value.name} + 1, {mask})")
        if self.chance(0.6):
            self.variables.pop()

    def atomic(self):
        buffers = [name for name, type in self.buffers.items() if type in ("int32", "int64")]
        if buffers and (x := self.tensor()):
            buffer, kind = self.pick(buffers), self.pick(["add", "max", "xor", "xchg"])
            address, type = self.address(x.shape, True), self.buffers[buffer]
            text = f"tl.atomic_{kind}({buffer} + ({address}), {self.converted(x, type)})"
            self.define(text, x.shape, type)

    def expression(self, shape, type):
        x, y = self.like(shape, type), self.like(shape, type)
        forms = ["{x} + {y}", "{x} - {y}", "{x} * {y}", "tl.maximum({x}, {y})", "tl.abs({x})"]
        forms += ["tl.where({x} < {y}, {x}, {y} + 1)", "{x} + 2"]
        if shape and (mask := self.mask(shape)):
            forms.append(f"tl.where({mask}, {{x}}, {{y}})")
        if "int" in type:
            forms += ["{x} ^ {y}", "{x} // (({y} & 15) + 1)", "{x} % (({y} & 7) + 2)"]
            forms += ["{x} << ({y} & 3)", "{x} >> 1", "tl.minimum({x}, {y}) | 1"]
            return self.pick(forms).format(x=x, y=y)
        forms += ["{x} / (tl.abs({y}) + 1)", "tl.sqrt_rn(tl.abs({x}).to(tl.float32))"]
        return f"tl.minimum(tl.maximum({self.pick(forms).format(x=x, y=y)}, -200), 200)"

    def compute(self):
        x = self.pick(self.variables[-4:])
        type = self.pick(TYPES) if self.chance(0.3) else x.type
        self.define(self.expression(x.shape, type), x.shape, type)

    def rearrange(self):
        name, shape, type = x = self.tensor()
        size, kind = math.prod(shape), self.pick(["permute", "reshape", "join", "split", "stretch"])
        if kind == "permute":
            order = self.random.sample(range(len(shape)), len(shape))
            self.define(f"tl.permute({name}, {order})", [shape[axis] for axis in order], type)
        elif kind == "join" and size <= 512 and len(shape) < 4:
            self.define(f"tl.join({name}, {self.like(shape, type)})", (*shape, 2), type)
        elif kind == "split" and size > 2:
            halves = f"tl.split(tl.reshape({name}, [{size // 2}, 2]))"
            self.define(f"{halves}[{self.pick([0, 1])}]", [size // 2], type)
        elif kind == "stretch" and len(shape) == 1 and size <= 128:
            axis, count = self.pick([0, 1]), self.pick([2, 8])
            wide = [size, count] if axis == 0 else [count, size]
            other = along(f"tl.arange(0, {count}).to(tl.{type})", 1 - axis, 2)
            self.define(f"{along(x.name, axis, 2)} + {other}", wide, type)
        else:
            rows = 1 << self.random.randint(0, size.bit_length() - 1)
            self.define(f"tl.reshape({name}, [{rows}, {size // rows}])", [rows, size // rows], type)

    def reduce(self):
        x = self.tensor()
        axis, whole = self.random.randrange(len(x.shape)), self.converted(x, "int32")
        keep = self.chance(0.6)
        forms = [(f"tl.sum({whole}, {{}})", "int32"), (f"tl.xor_sum({whole}, {{}})", "int32")]
        forms += [(f"tl.{end}({x.name}, {{}})", x.type) for end in ("max", "min")]
        forms += [(f"tl.sum(({whole} & 7).to(tl.float32), {{}}) % 128", "float32")]
        if math.prod(x.shape) <= 256:
            forms += [(f"tl.argmax({whole}, {{}})", "int32")]
            forms += [(f"tl.reduce({whole}, combine_fn=last_odd, axis={{}})", "int32")]
        text, type = self.pick(forms)
        shape = (*x.shape[:axis], *[1] * keep, *x.shape[axis + 1 :])
        self.define(text.format(f"{axis}, keep_dims={keep}"), shape, type)

    def scan(self):
        x = self.tensor()
        axis, whole = self.random.randrange(len(x.shape)), self.converted(x, "int32")
        reverse = f"reverse={self.chance(0.4)}"
        forms = [f"tl.cumsum({whole}, {axis}, {reverse})"]
        forms += [
            f"tl.gather({whole}, {self.like(x.shape, 'int32')} & {x.shape[axis] - 1}, {axis})"
        ]
        if math.prod(x.shape) <= 128:
            pair = f"({whole} | 1, {self.like(x.shape, 'int32')})"
            forms += [f"tl.associative_scan({pair}, {axis}, compose, {reverse})[1]"] * 2
        if 1 < x.shape[axis] <= 8:
            forms.append(f"tl.flip({whole}, {axis})")
        self.define(self.pick(forms), x.shape, "int32")

    def dot(self):
        if (x := self.tensor(lambda shape: len(shape) == 2 and max(shape) <= 64)) is None:
            return
        (rows, depth), columns = x.shape, self.pick([1, 4, 16, 32])
        columns = min(columns, 1024 // max(x.shape))
        type = self.pick(["int8", "float16", "float32"])
        left = f"({self.converted(x, 'int32')} % 8).to(tl.{type})"
        if self.chance(0.3):
            right = f"tl.trans({self.like((columns, depth), 'int32')} % 8).to(tl.{type})"
        else:
            right = f"({self.like((depth, columns), 'int32')} % 8).to(tl.{type})"
        self.define(f"tl.dot({left}, {right})", (rows, columns), "int32")

    @contextmanager
    def block(self, header):
        """A nested block, which ends by assigning to some variables from outside, all at once."""
        outer = list(self.variables)
        self.line(header)
        self.depth += 1
        yield
        for _ in range(self.random.randint(0, 3)):
            self.statement()
        targets = self.some(outer[-5:], 3)
        values = [
            f"({self.pick([self.like, self.expression])(shape, type)}).to(tl.{type})"
            for _, shape, type in targets
        ]
        self.line(f"{', '.join(target.name for target in targets)} = {', '.join(values)}")
        self.depth -= 1
        self.variables = outer

    def loop(self):
        shape, buffer, pointer, counter = self.pick(self.shapes), "b", self.name(), self.name()
        self.line(f"{pointer} = {buffer} + ({self.address(shape, True)})")
        if self.chance(0.3):
            self.line(f"{counter} = pid")
            header, advance = f"while {counter} < m:", f"{counter} += 1"
        else:
            bounds = self.pick(["m", "pid * 2", "3", "m, 0, -2", "1, 8, m"])
            header, advance = f"for {counter} in range({bounds}):", "pass"
        with self.block(header):
            self.define(f"tl.load({pointer})", shape, self.buffers[buffer])
            if self.chance(0.3):
                self.line(f"if {counter} % 2 == 0:")
                self.line(f"    {pointer} += 5")
            self.line(f"{pointer} += {self.pick(['16', 'm', counter, positions(shape) + ' % 2'])}")
            self.line(advance)

    def branch(self):
        with self.block(
            f"if {self.pick(['pid == 0', 'n > 20', self.like((), 'int32') + ' > 1'])}:"
        ):
            pass
        if self.chance(0.5):
            with self.block("else:"):
                pass

    def leave(self):
        if self.depth == 1:
            self.line("if (pid == 1) & (n > 20):")
            self.line("    return")

    def statement(self):
        simple = [
            self.load,
            self.compute,
            self.compute,
            self.store,
            self.rearrange,
            self.reduce,
        ] * 2
        rare = [self.update, self.update, self.atomic, self.scan, self.dot, self.dot]
        nested = [self.loop, self.loop, self.branch, self.leave] if self.depth < 3 else []
        self.pick(simple + rare + nested)()

    def show(self, variable):
        name, shape, type = variable
        bits = f"{name}.to(tl.float64).to(tl.int64, bitcast=True)"
        # Adding zero makes -0.0 positive: max(0.0, -0.0) may be either.
        bits = bits.replace(name, f"({name} + 0.0)") if "float" in type else name
        self.line(f"tl.store(out + {self.written} + {positions(shape)}, {bits})")
        self.written += math.prod(shape)

    def run(self, folder):
        """Launch it on fresh inputs, and return all the memory that it could have written."""
        path = Path(folder, "generated.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.source)
        spec = importlib.util.spec_from_file_location("generated", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        numbers = torch.Generator().manual_seed(0)
        shared, own = (
            torch.randint(-100, 100, (PROGRAMS * REGION,), generator=numbers).to(
                getattr(torch, self.buffers[name])
            )
            for name in "ac"
        )
        out = torch.zeros(PROGRAMS * OUTPUT, dtype=torch.int64)
        arguments = shared, shared[self.distance :], own, out, *self.scalars.values()
        module.kernel[(PROGRAMS,)](*arguments, enable_fp_fusion=False)
        return shared, own, out


if __name__ == "__main__":
    folder, first, last = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    for seed in range(first, last):
        torch.save(Kernel(seed).run(folder / str(seed)), folder / f"{seed}.pt")
