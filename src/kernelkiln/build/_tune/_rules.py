"""Fits a small decision tree to the times, and writes it as an ordered list of conditions."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelkiln.project import _expressions

# A shape's regret is log(time / the best time), so that sums are geometric means.
_NOISE = 0.015
"""The mean regret that is not worth another binary."""
_RULE_PRICE = 0.04
"""The total regret that one more rule must save."""
_DEPTH = 3
_BEAM = 4
"""How many of the splits that look best at once are followed to the end."""
_MAX_FACTORS = 5
_VECTOR = 16


class _Split(NamedTuple):
    condition: str
    inside: frozenset[int]


class _Leaf(NamedTuple):
    conditions: tuple[str, ...]
    shapes: frozenset[int]


def fit(
    shapes: Sequence[Mapping[str, int]], sizes: Sequence[str], times: Sequence[Sequence[float]]
) -> list[tuple[str | None, int]]:
    """Conditions, each with its candidate. The first that holds is used; the last is None.

    `times` has a row for each shape and a column for each candidate, the default first. It is
    infinite where a candidate cannot be used. `sizes` are the arguments that may be multiplied.
    """
    table = np.array(times, dtype=float)
    regret = np.log(table / table.min(axis=1, keepdims=True))
    features = {
        text: [_expressions.evaluate(text, shape) for shape in shapes]
        for text in _features(shapes, sizes)
    }

    @functools.cache
    def cost(members: frozenset[int]) -> float:
        return float(regret[sorted(members)].sum(axis=0).min())

    @functools.cache
    def grow(members: frozenset[int], depth: int) -> tuple[float, list[_Leaf]]:
        best = cost(members), [_Leaf((), members)]
        if not depth or best[0] <= _RULE_PRICE:
            return best
        splits = _splits(features, shapes, members)
        splits.sort(key=lambda split: cost(split.inside) + cost(members - split.inside))
        for condition, inside in splits[:_BEAM]:
            first, second = grow(inside, depth - 1), grow(members - inside, depth - 1)
            if (total := first[0] + second[0] + _RULE_PRICE) < best[0] - 1e-9:
                narrowed = [_Leaf((condition, *each.conditions), each.shapes) for each in first[1]]
                best = total, narrowed + second[1]
        return best

    leaves = grow(frozenset(range(len(shapes))), _DEPTH)[1]
    return _listed(leaves, _winners(leaves, regret))


def _features(shapes: Sequence[Mapping[str, int]], sizes: Sequence[str]) -> list[str]:
    """Products come first: where the shapes cannot tell, the amount of work is the safer guess."""
    varying = [name for name in shapes[0] if len({shape[name] for shape in shapes}) > 1]
    varying = [name for name in varying if all(0 <= shape[name] < 2**62 for shape in shapes)]
    factors = [name for name in sizes if name in varying][:_MAX_FACTORS]
    products = [
        " * ".join(names)
        for count in (3, 2)
        for names in itertools.combinations(factors, count)
        if all(math.prod(shape[name] for name in names) < 2**48 for shape in shapes)
    ]
    return [*products, *varying]


def _splits(
    features: Mapping[str, Sequence[int]],
    shapes: Sequence[Mapping[str, int]],
    members: frozenset[int],
) -> list[_Split]:
    """Each way to part the shapes, under the condition that leaves the widest gap."""
    found: dict[frozenset[int], tuple[float, str]] = {}
    for text, values in features.items():
        for gap, condition, inside in _cuts(text, values, members, text in shapes[0]):
            if gap > found.get(inside, (-1.0,))[0] + 1e-9:
                found[inside] = gap, condition
    return [_Split(condition, inside) for inside, (_, condition) in found.items()]


def _cuts(
    text: str, values: Sequence[int], members: frozenset[int], single: bool
) -> Iterator[tuple[float, str, frozenset[int]]]:
    for low, high in itertools.pairwise(sorted({values[each] for each in members})):
        middle = min(math.isqrt(low * high), high - 1)
        # The distance across the cut, where each argument is an axis with a logarithmic scale.
        gap = math.log(high / max(low, 0.5)) / math.sqrt(text.count("*") + 1)
        yield gap, f"{text} <= {middle}", frozenset(i for i in members if values[i] <= low)
    # A ragged size gets another form of the binary, which may like another candidate.
    ragged = frozenset(each for each in members if values[each] % _VECTOR)
    if single and ragged and ragged != members and all(values[i] > _VECTOR for i in ragged):
        yield 0.0, f"{text} % {_VECTOR} != 0", ragged


def _winners(leaves: Sequence[_Leaf], regret: NDArray[np.float64]) -> list[int]:
    """Within noise, the default is preferred, and then a candidate that is in use already."""
    used, winners = [0], {}
    for leaf in sorted(leaves, key=lambda leaf: -len(leaf.shapes)):
        means = regret[sorted(leaf.shapes)].mean(axis=0)
        near = (each for each in used if means[each] <= means.min() + _NOISE)
        winners[leaf] = next(near, int(means.argmin()))
        used.append(winners[leaf])
    return [winners[leaf] for leaf in leaves]


def _listed(leaves: Sequence[_Leaf], winners: Sequence[int]) -> list[tuple[str | None, int]]:
    rules: list[tuple[tuple[str, ...], int]] = []
    for leaf, winner in zip(leaves, winners, strict=True):
        while rules and rules[-1][1] == winner and set(leaf.conditions) <= set(rules[-1][0]):
            rules.pop()  # The wider rule that follows gives the same answer.
        rules.append((leaf.conditions, winner))
    # Of two bounds on one feature, the deeper is the tighter.
    tightest = [{each.rpartition(" ")[0]: each for each in rule[0]}.values() for rule in rules]
    return [
        (" and ".join(each) or None, rule[1]) for each, rule in zip(tightest, rules, strict=True)
    ]
