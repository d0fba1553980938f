"""Clocks and gauges that the benchmarks share."""

import platform
import re
import resource
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import torch

Result = TypeVar("Result")
Row = tuple[str, str, str, str]


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - started


def ratio(theirs: float, ours: float) -> str:
    return f"{theirs / ours:.{1 if theirs < 100 * ours else 0}f}×"


def print_table(rows: Iterable[Row]) -> None:
    print("| Work | Against | Measured | Notes |\n|---|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def peak_gib() -> float:
    """This process's largest resident memory so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (30 if sys.platform == "darwin" else 20)


def hardware() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = named[1] if named else platform.processor()
    vectors = torch.backends.cpu.get_cpu_capability()
    return (
        f"{processor} ({vectors}), {torch.get_num_threads()} threads, PyTorch {torch.__version__}"
    )
