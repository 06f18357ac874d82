"""Chains of eager operators that one fused operator replaces, and what fusing them would save.

Each thread's operators are spelt as one letter each, so that a chain is a regular expression.
Operators that launch nothing, such as views, are left out of the spelling.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kernelkiln.trace._advice._ops import forward_of
from kernelkiln.trace._analyses._tensors import Tensor, inputs_of
from kernelkiln.trace._arrays import Array, follow, groups
from kernelkiln.trace._capture import Capture
from kernelkiln.trace._kinds import BACKWARD, Kind

# A good streaming kernel reaches about 89% of the datasheet's bandwidth, and a fused one about 90%
# of that. No kernel takes much less than the floor.
STREAMING_SHARE = 0.8
KERNEL_FLOOR_NS = 2000

_LETTERS = {
    "t": "to type_as _to_copy",
    "i": "pad contiguous clone reshape",
    "p": "pow square",
    "e": "mean",
    "a": "add",
    "s": "sub",
    "m": "mul",
    "d": "div",
    "r": "rsqrt sqrt",
    "n": "neg",
    "c": "cat stack",
    "h": "tanh",
    "o": "sigmoid",
    "f": "masked_fill where",
    "D": "dropout",
    "S": "silu",
    "G": "gelu",
    "L": "linear",
    "M": "matmul bmm baddbmm einsum",
    "X": "softmax",
    "Y": "log_softmax",
    "Z": "nll_loss nll_loss_nd",
    "C": "cross_entropy_loss",
    "N": "layer_norm",
    "R": "rms_norm",
}
_LETTER = {f"aten::{name}": letter for letter, names in _LETTERS.items() for name in names.split()}


@dataclass(frozen=True)
class Fusion:
    function: str
    title: str
    pattern: str
    # How many times the fused kernels read or write a tensor the size of the main one.
    forward_passes: int
    backward_passes: int
    patched: bool = False  # kiln_ops.patch swaps it in


FUSIONS = (
    Fusion("cross_entropy", "cross entropy", "t?i{0,3}(?:C|YZ)", 1, 2, patched=True),
    Fusion("rms_norm", "RMSNorm", "t?[pm]ear[md](?:tm|mt?|t)?", 2, 3, patched=True),
    Fusion("layer_norm", "LayerNorm", "t?es[pm]eas?r[md]t?(?:ma)?", 2, 3),
    Fusion("apply_rope", "rotary embedding", "mncma|ncmma|mmsmmac", 2, 2, patched=True),
    Fusion("swiglu", "SwiGLU", "SL?m|omL?m", 3, 5, patched=True),
    Fusion("geglu", "GeGLU", "GL?m", 3, 5),
    Fusion("gelu", "tanh GELU", "mpmamham", 2, 3),
    Fusion("add_layer_norm", "residual add and LayerNorm", "aN", 4, 4),
    Fusion("add_rms_norm", "residual add and RMSNorm", "aR", 4, 4),
    Fusion("scaled_dot_product_attention", "attention", "M[mdaft]{0,5}Xt?D?M", 4, 8),
)
_CHAIN = re.compile("|".join(f"({fusion.pattern})" for fusion in FUSIONS))


@dataclass
class Chain:
    fusion: Fusion
    operators: list[int]
    tensor: Tensor | None = None  # the main input, in the type that it is stored in
    device: int = 0
    kernels: int = 0
    # Nanoseconds of the forward and of the backward kernels: their sum, and the longest.
    time: tuple[int, int] = (0, 0)
    longest: tuple[int, int] = (0, 0)

    def fused_time(self, gbps: float | None) -> float:
        """Bytes over bandwidth; without either, as long as the chain's slowest kernel."""
        passes = self.fusion.forward_passes, self.fusion.backward_passes
        total = 0.0
        for time, longest, count in zip(self.time, self.longest, passes, strict=True):
            fused: float = longest
            if self.tensor and gbps:
                fused = KERNEL_FLOOR_NS + count * self.tensor.bytes / (STREAMING_SHARE * gbps)
            if self.fusion.function == "scaled_dot_product_attention":
                fused = max(fused, 2 * longest)  # both products must still be done
            total += min(time, fused)
        return total


def find_chains(capture: Capture) -> list[Chain]:
    activity = capture.activity
    in_backward = capture.tree.nearest(capture.is_named(BACKWARD)) >= 0
    library = capture.is_named(r"^(\w+::|triton_)") & (capture.kind == Kind.OPERATOR) & ~in_backward
    unit = capture.tree.outermost(library)
    caller = capture.caller[activity.row]
    # A kernel launched from no such operator, as a user's own is, still breaks a chain.
    launcher = np.where(follow(unit, caller) >= 0, follow(unit, caller), caller)
    working = np.unique(launcher[(launcher >= 0) & ~in_backward[launcher]])
    chains = list(_matches(capture, working))
    if not chains:
        return []
    member = _membership(capture, chains, np.flatnonzero(unit == np.arange(len(unit))))
    forward = follow(forward_of(capture), caller)
    origin = follow(unit, np.where(forward >= 0, forward, caller))
    chain_of = follow(member, origin)
    chain_of[_accumulates_input_gradient(capture, chains, caller, origin, forward)] = -1
    duration = activity.duration
    for (index,), at in groups(chain_of):
        if index >= 0:
            sides = duration[at[forward[at] < 0]], duration[at[forward[at] >= 0]]
            chain = chains[index]
            chain.kernels, chain.device = len(at), int(activity.device[at[0]])
            chain.time = int(sides[0].sum()), int(sides[1].sum())
            chain.longest = int(sides[0].max(initial=0)), int(sides[1].max(initial=0))
    _attach_tensors(capture, chains)
    return [chain for chain in chains if chain.kernels > 1]


def _letter(name: str) -> str:
    return _LETTER.get(name.removesuffix("_"), "?")


def _matches(capture: Capture, working: Array) -> Iterator[Chain]:
    letters = np.array([ord(_letter(name)) for name in capture.names], np.uint8)
    for _, at in groups(capture.thread[working]):
        rows = working[at][np.argsort(capture.start[working[at]], kind="stable")]
        spelling = letters[capture.name[rows]].tobytes().decode()
        for match in _CHAIN.finditer(spelling):
            operators = [int(rows[i]) for i in range(*match.span()) if spelling[i] != "L"]
            yield Chain(FUSIONS[(match.lastindex or 0) - 1], operators)


def _membership(capture: Capture, chains: list[Chain], units: Array) -> Array:
    """Each operator's chain. Views inside a chain belong to it: their backward does launch."""
    member = np.full(len(capture.site), -1, np.int32)
    units = units[~capture.is_named("^aten::linear$")[units]]
    units = units[np.lexsort((capture.start[units], capture.thread[units]))]
    position = np.zeros(len(member), np.int64)
    position[units] = np.arange(len(units))
    for index, chain in enumerate(chains):
        member[units[position[chain.operators[0]] : position[chain.operators[-1]] + 1]] = index
    return member


def _accumulates_input_gradient(
    capture: Capture, chains: list[Chain], caller: Array, origin: Array, forward: Array
) -> Array:
    """Autograd adds a norm's input gradient to the residual's, whether or not the norm is fused."""
    firsts = [chain.operators[0] for chain in chains if chain.fusion.function.endswith("_norm")]
    operator = follow(capture.innermost_operator, caller)
    above = follow(capture.tree.above(capture.kind == Kind.OPERATOR), operator)
    adds = follow(capture.is_named("^aten::add_?$"), operator, 0) > 0
    by_engine = follow(capture.is_named("^autograd::engine::"), above, 0) > 0
    mask: Array = adds & by_engine & (forward >= 0) & np.isin(origin, firsts)
    return mask


def _attach_tensors(capture: Capture, chains: list[Chain]) -> None:
    rows = np.unique([row for chain in chains for row in chain.operators])
    inputs = dict(zip(rows.tolist(), inputs_of(capture, rows), strict=True))
    for chain in chains:
        floats = [t for row in chain.operators for t in inputs[row].tensors if t.shape]
        floats = [tensor for tensor in floats if "f" in tensor.dtype.name]
        if chain.fusion.function == "scaled_dot_product_attention":
            floats = floats[:1]  # the largest is the matrix of scores, which fusing never stores
        # Of equals the first is taken: the input before any cast.
        chain.tensor = max(floats, key=lambda tensor: tensor.elements, default=None)
        if chain.fusion.function.startswith("add_") and floats:
            added = inputs[chain.operators[0]].tensors
            if len(added) != 2 or added[0].shape != added[1].shape:
                chain.kernels = 0  # a bias or a position embedding, not a residual
