"""Latency, measured in turns so that a machine's drift hits every runner alike."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any

PAUSE = 0.25  # Long enough for the last runner's idle threads to stop spinning.
TURN = 0.3
MIN_CALLS = 3


def median_latencies(calls: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """Seconds a call: the median over the turns of each turn's median."""
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            time.sleep(PAUSE)
            call()  # Wakes the threads and refills the caches.
            times: list[float] = []
            end = time.perf_counter() + TURN
            while len(times) < MIN_CALLS or time.perf_counter() < end:
                times.append(seconds(call))
            medians[name].append(statistics.median(times))
    return {name: statistics.median(values) for name, values in medians.items()}


def alternating_latencies(
    calls: Mapping[str, Callable[[], object]], turns: int
) -> dict[str, float]:
    """For runners that share their threads. They need no pause, so they alternate call by call."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    end = time.perf_counter() + turns * len(calls) * TURN
    while time.perf_counter() < end:
        for name, call in calls.items():
            call()  # Refills the caches.
            times[name].append(seconds(call))
    return {name: statistics.median(values) for name, values in times.items()}


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function in a second process, which is always the same.

    CTranslate2 must run there. Once a process has more OpenMP threads than cores, they sleep at
    every barrier, which would halve both its speed and llama.cpp's.
    """
    return _second_process().submit(function, *arguments).result()


@cache
def _second_process() -> ProcessPoolExecutor:
    # CTranslate2's threads then wait by spinning, for a few milliseconds. That is its fastest way.
    os.environ.update(OMP_WAIT_POLICY="active", GOMP_SPINCOUNT="300000")
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
