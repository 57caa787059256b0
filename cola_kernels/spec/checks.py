"""Checks of single arguments. Each returns the value as a plain Python one."""

import math
import os
from typing import Any

MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}")
    return str(value)


def check_size(name: str, value: Any, most: int = 2**30, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, expected an integer")
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}, expected {least} to {most}")
    return int(value)


def check_rate(name: str, value: Any) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} is {value}, expected a finite value of at least 0")
    return float(value)


def check_number(name: str, value: Any, low: float, high: float) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} is {value!r}, expected a number")
    if not low <= value <= high:
        raise ValueError(f"{name} is {value}, expected {low:g} to {high:g}")
    return float(value)


def check_range(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> tuple[float, float]:
    """A pair (least, most), or one number for both."""
    pair = value if isinstance(value, tuple | list) else (value, value)
    ends = [check_number(name, end, low, high) for end in pair]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"{name} is {value!r}, expected a number or a pair (least, most)")
    return ends[0], ends[1]


def check_memory(what: str, size: int, advice: str) -> None:
    """Refuses `size` bytes that would take more than half of the machine's memory, since a call also makes a copy."""
    if size > MEMORY // 2:
        raise ValueError(
            f"{what} would take {size / 2**30:,.1f} GiB, and the limit is {MEMORY / 2**31:,.1f} GiB, "
            f"half of this machine's memory; {advice}"
        )
