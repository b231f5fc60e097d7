"""Contests for the benchmark's pool of workers."""

import time

from benchmarks.workers import Need, clock


def holding(gigabytes, alone=False):
    yield Need(gigabytes, alone)
    start = time.time()
    time.sleep(0.3)
    return {"from": start, "until": time.time()}


def timed(mark):
    while not mark.exists():
        time.sleep(0.01)
    figures = yield from holding(1, alone=True)
    mark.unlink()
    return figures


def ticking(mark):
    yield Need(1)
    ticks = [(time.time(), clock())]
    mark.touch()
    while mark.exists():
        ticks.append((time.time(), clock()))
        time.sleep(0.01)
    walls, clocks = zip(*ticks, (time.time(), clock()), strict=True)
    return {"walls": walls, "clocks": clocks}


def hanging():
    yield Need(1)
    time.sleep(100)


def greedy(cache, failures):
    yield Need(1)
    cache.mkdir()  # fails unless the start is cold
    with (record := cache.with_suffix(".attempts")).open("a") as file:
        file.write(".")
    if (attempts := len(record.read_text())) <= failures:
        raise MemoryError("CUDA out of memory")
    return {"attempts": attempts}
