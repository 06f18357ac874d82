"""A device's peak bandwidth and arithmetic rates: from its datasheet, from the user, or unknown."""

import functools
import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelkiln._errors import suggest
from kernelkiln.trace._errors import TraceError

_KEYS = ("gbps", "fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "i8")


@dataclass(frozen=True)
class Peaks:
    name: str
    gbps: float | None
    tflops: dict[str, float]
    source: str | None


def checked(overrides: Mapping[str, float] | None) -> dict[str, float]:
    for key, value in (overrides or {}).items():
        if key not in _KEYS:
            raise TraceError(f"unknown peak {key!r}. {suggest(key, _KEYS)}")
        if not 0 < value < math.inf:
            raise TraceError(f"the peak {key} is {value}. It must be a number above 0.")
    return dict(overrides or {})


@functools.cache
def _datasheets() -> list[dict[str, Any]]:
    devices: list[dict[str, Any]] = tomllib.loads(
        Path(__file__).with_name("peaks.toml").read_text("utf-8")
    )["device"]
    return devices


def peaks_of(properties: Mapping[str, Any], overrides: Mapping[str, float]) -> Peaks:
    name = str(properties.get("name") or "an unnamed device")
    sheet = next((one for one in _datasheets() if re.search(one["match"], name)), {})
    tflops = sheet.get("tflops", {}) | overrides
    gbps = tflops.pop("gbps", sheet.get("gbps"))
    sources = [sheet.get("source"), f"{', '.join(overrides)} given by the user" * bool(overrides)]
    return Peaks(name, gbps, tflops, "; ".join(filter(None, sources)) or None)
