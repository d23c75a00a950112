"""Measures whether reading the counter changes it, what a read costs, and how the counter follows the work."""

import asyncio
import itertools
import statistics
import time
from typing import Any

from output import Output
from sensor import Reading, Sensor
from server import Server
from workload import Call, Client

WINDOW_SECONDS = 5
FALL_SECONDS = 6
# Seconds between reads of the counter, and of power. The two unpolled trials bracket the rest, to show drift.
TRIALS = {
    "ends": (None, None),
    "1 s": (1.0, 1.0),
    "100 ms": (0.1, 0.1),
    "10 ms": (0.01, 0.1),
    "ends, power each 100 ms": (None, 0.1),
    "ends again": (None, None),
}
# Sent again and again. It is short, so that every window holds the same mix, and unstreamed, so the client is quiet.
STEADY = [Call(8, 64, stream=False)] * 8


def spread_ms(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    return {"min": 1e3 * min(seconds), "median": 1e3 * statistics.median(seconds), "max": 1e3 * max(seconds)}


def moves(readings: list[Reading]) -> list[Reading]:
    return [new for old, new in itertools.pairwise(readings) if new.millijoules != old.millijoules]


def trial(sensor: Sensor, seconds: float, counter_every: float | None, power_every: float | None) -> dict[str, Any]:
    first = sensor.edge()
    readings, read_seconds, power, power_seconds = [first], [], [], []
    interval, cpu = counter_every or power_every or seconds, time.thread_time()
    for tick in itertools.count():
        if (start := time.monotonic()) >= first.at + seconds:
            break
        if counter_every:
            readings.append(sensor.read())
            read_seconds.append(readings[-1].at - start)
        if power_every and tick % round(power_every / interval) == 0:
            asked = time.monotonic()
            power.append(sensor.milliwatts() / 1e3)
            power_seconds.append(time.monotonic() - asked)
        time.sleep(max(0, min(start + interval, first.at + seconds) - time.monotonic()))
    cpu = time.thread_time() - cpu
    last = sensor.edge()
    return {
        "counter_watts": last.watts_since(first),
        "power_watts": statistics.mean(power) if power else None,
        "seconds": last.at - first.at,
        "counter_reads": len(read_seconds),
        "counter_read_ms": spread_ms(read_seconds),
        "power_read_ms": spread_ms(power_seconds),
        "reader_cpu_seconds": cpu,
        "counter_moves_every_ms": spread_ms([b.at - a.at for a, b in itertools.pairwise(moves(readings))]),
    }


def watch(sensor: Sensor, seconds: float) -> list[tuple[Reading, float]]:
    """The counter at each move, with the power reading beside it."""
    trace, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        trace.append((sensor.edge(), sensor.milliwatts() / 1e3))
    return trace


def fall(trace: list[tuple[Reading, float]], work_ended: float, loaded_watts: float) -> dict[str, Any]:
    readings = [reading for reading, _ in trace]
    settled = readings[len(readings) * 2 // 3]
    idle = readings[-1].watts_since(settled)
    rows = [(b.at - work_ended, b.watts_since(a), watts) for (a, _), (b, watts) in itertools.pairwise(trace)]

    def seconds_to_fall(column: int) -> float | None:
        return next((row[0] for row in rows if row[column] <= idle + 0.1 * (loaded_watts - idle)), None)

    def excess_joules(after: float) -> float:
        start = next(reading for reading in readings if reading.at >= work_ended + after)
        return settled.joules_since(start) - idle * (settled.at - start.at)

    return {
        "from_watts": loaded_watts,
        "to_watts": idle,
        "seconds_to_fall_90_percent": {"counter": seconds_to_fall(1), "power": seconds_to_fall(2)},
        "joules_above_idle_after_seconds": {str(after): excess_joules(after) for after in (0, 0.25, 0.5, 1, 2)},
        "trace_of_seconds_counter_watts_power_watts": rows,
    }


async def measure(server: Server, sensor: Sensor, scale: float, output: Output) -> None:
    section: dict[str, Any] = {"idle": {}, "loaded": {}}
    stop = asyncio.Event()

    async def load() -> None:
        client = Client(server.port, server.model)
        while not stop.is_set():
            await client.play(STEADY)

    async def trials(state: str) -> None:
        await asyncio.sleep(3)  # for clocks and the power reading's one-second mean to settle
        for name, intervals in TRIALS.items():
            server.steps.take()
            row = section[state][name] = await asyncio.to_thread(trial, sensor, WINDOW_SECONDS * scale, *intervals)
            # If polling slowed the server, the watts would change for a reason other than the counter.
            row["step_ms"] = spread_ms([step.end - step.start for step in server.steps.take()])
            output.save(polling=section)
            power = f", power {row['power_watts']:.1f} W" if row["power_watts"] else ""
            output.say(f"polling, {state}, {name}: counter {row['counter_watts']:.1f} W{power}")

    await trials("idle")
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(load())
        await trials("loaded")
        stop.set()
    work_ended = time.monotonic()
    trace = await asyncio.to_thread(watch, sensor, FALL_SECONDS)
    section["fall"] = fall(trace, work_ended, section["loaded"]["ends again"]["counter_watts"])
    output.save(polling=section)
    output.show("a counter read, ms", section["loaded"]["10 ms"]["counter_read_ms"])
    output.show("between moves of the counter, ms", section["loaded"]["10 ms"]["counter_moves_every_ms"])
    output.show("seconds for power to fall by 90%", section["fall"]["seconds_to_fall_90_percent"])
