"""Splits attention's keys among programs, when the queries alone would leave the device idle."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._operator import KERNELS, allocator

merge_kernel = KERNELS["merge_attention"]
_PART_EXTRA = 4  # As in kernels/attention_state.py.
_SHORT = 1024  # So many keys take about as long as it does to start a program and merge its part.
# Below this share of the device, up to so many splits are tried, to see if they fill more of it.
_FULL_ENOUGH, _MOST_TO_FILL = 0.78, 16


class _Limits(NamedTuple):
    programs: int
    """How many it takes to keep the device busy."""
    least_keys: int
    most_splits: int


@functools.cache
def _limits(device: torch.device) -> _Limits:
    if device.type != "cuda":
        # Fixed, so that a result does not depend on the number of threads.
        return _Limits(programs=16, least_keys=256, most_splits=16)
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return _Limits(programs=2 * processors, least_keys=64, most_splits=128)


def count_splits(device: torch.device, tiles: int, keys: int) -> int:
    """How many programs share the keys of each of `tiles` tiles of queries."""
    programs, least_keys, most_splits = _limits(device)
    splits = max(min(programs // max(tiles, 1), keys // least_keys, most_splits), 1)
    if splits == 2 and keys <= _SHORT:
        return 1

    def worth(count: int) -> float:
        """The share of the device that the waves of programs use, less the cost of each split."""
        return tiles * count / (math.ceil(tiles * count / programs) * programs) - count / 100

    if not tiles or worth(splits) > _FULL_ENOUGH:
        return splits
    return max(range(splits, max(min(keys // _SHORT, _MOST_TO_FILL), splits) + 1), key=worth)


def parts_for(query: Tensor, rows: int, splits: int) -> Tensor:
    """Room for each split's part of each row of the result. One split needs none."""
    size = rows * splits * (query.shape[-1] + _PART_EXTRA) if splits > 1 else 0
    return allocator(query)((size,), (1,), torch.float32)
