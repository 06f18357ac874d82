"""Splits attention's keys among programs, when the queries alone would leave the device idle."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._operator import KERNELS, allocator, units

merge_kernel = KERNELS["merge_attention"]
_PART_EXTRA = 4  # As in kernels/attention_state.py.
_SHORT = 1024  # So many keys take about as long as it does to start a program and merge its part.
# Below this share of the device, up to so many splits are tried, to see if they fill more of it.
# A single wave of programs keeps the memory busy with less.
_FULL_ENOUGH, _FULL_ENOUGH_AT_ONCE, _MOST_TO_FILL = 0.78, 0.65, 16
# Thirds of the keys have tiles of their own. They pay if the device idles for so many keys' time.
_IDLE_FOR_THIRDS, _IDLE_FOR_PAGED_THIRDS = 650, 450


class _Limits(NamedTuple):
    programs: int
    """How many it takes to keep the device busy."""
    least_keys: int
    most_splits: int
    block_programs: int
    """Up to so many, it pays to give each a single block of keys."""


def _gpu_limits(processors: int) -> _Limits:
    return _Limits(2 * processors, least_keys=64, most_splits=128, block_programs=8 * processors)


@functools.cache
def _limits(device: torch.device) -> _Limits:
    if device.type != "cuda":
        # Fixed, so that a result does not depend on the number of threads.
        return _Limits(programs=16, least_keys=256, most_splits=16, block_programs=16)
    return _gpu_limits(units(device))


def count_splits(device: torch.device, tiles: int, keys: int, paged: bool = False) -> int:
    """How many programs share the keys of each of `tiles` tiles of queries."""
    programs, least_keys, most_splits, _ = _limits(device)
    splits = max(min(programs // max(tiles, 1), keys // least_keys, most_splits), 1)
    if splits == 2 and keys <= _SHORT:
        return 1

    def worth(count: int) -> float:
        """The share of the device that the waves of programs use, less the cost of each split."""
        return tiles * count / (math.ceil(tiles * count / programs) * programs) - count / 100

    at_once = tiles <= programs
    if not tiles or worth(splits) > (_FULL_ENOUGH_AT_ONCE if at_once else _FULL_ENOUGH):
        return splits
    most = max(min(keys // _SHORT, _MOST_TO_FILL), splits)
    if keys * (1 - tiles / programs) >= (_IDLE_FOR_PAGED_THIRDS if paged else _IDLE_FOR_THIRDS):
        most = max(most, 3)
    return max(range(splits, most + 1), key=worth)


def can_split_by_block(device: torch.device, tiles: int, blocks: int) -> bool:
    """Whether each block of keys should have a program of its own."""
    limits = _limits(device)
    return blocks <= limits.most_splits and tiles * blocks <= limits.block_programs


def parts_for(query: Tensor, rows: int, splits: int) -> Tensor:
    """Room for each split's part of each row of the result. One split needs none."""
    size = rows * splits * (query.shape[-1] + _PART_EXTRA) if splits > 1 else 0
    return allocator(query)((size,), (1,), torch.float32)
