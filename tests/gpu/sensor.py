"""The board's energy counter and power, read without submeter."""

import ctypes
import multiprocessing
import os
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple


class Reading(NamedTuple):
    at: float
    millijoules: int

    def joules_since(self, earlier: "Reading") -> float:
        return (self.millijoules - earlier.millijoules) / 1e3

    def watts_since(self, earlier: "Reading") -> float:
        return self.joules_since(earlier) / (self.at - earlier.at)


class Sensor(ABC):
    uuid: str | None
    name: str
    driver: str
    power_limit_watts: int

    @abstractmethod
    def millijoules(self) -> int: ...

    @abstractmethod
    def milliwatts(self) -> int: ...

    def read(self) -> Reading:
        millijoules = self.millijoules()
        return Reading(time.monotonic(), millijoules)

    def edge(self) -> Reading:
        """Waits for the counter to move. A plain read is up to a tick old, which is tens of joules under load."""
        first = self.read()
        while (reading := self.read()).millijoules == first.millijoules:
            if reading.at > first.at + 3:
                raise RuntimeError("the energy counter has not moved for 3 s")
            time.sleep(0.002)
        return reading

    def mean_watts(self, seconds: float) -> float:
        first = self.edge()
        time.sleep(seconds)
        return self.edge().watts_since(first)


class Nvml(Sensor):
    def __init__(self, uuid: str | None) -> None:
        self.library = ctypes.CDLL("libnvidia-ml.so.1")
        self._call("nvmlInit_v2")
        self.device = ctypes.c_void_p()
        if uuid:
            self._call("nvmlDeviceGetHandleByUUID", uuid.encode(), ctypes.byref(self.device))
        elif (count := self._number("nvmlDeviceGetCount_v2")) == 1:
            self._call("nvmlDeviceGetHandleByIndex_v2", 0, ctypes.byref(self.device))
        else:
            raise OSError(f"{count} GPUs are visible: choose one from `nvidia-smi -L` with --gpu")
        self.uuid = self._text("nvmlDeviceGetUUID", self.device)
        self.name = self._text("nvmlDeviceGetName", self.device)
        self.driver = self._text("nvmlSystemGetDriverVersion")
        self.power_limit_watts = self._number("nvmlDeviceGetEnforcedPowerLimit", self.device) // 1000
        self.millijoules()  # a board without the counter should fail before the model is built

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.library, function)(*arguments):
            raise OSError(f"{function} failed with NVML error {status}")

    def _number(self, function: str, *arguments: object) -> int:
        value = ctypes.c_uint()
        self._call(function, *arguments, ctypes.byref(value))
        return value.value

    def _text(self, function: str, *arguments: object) -> str:
        text = ctypes.create_string_buffer(96)
        self._call(function, *arguments, text, len(text))
        return text.value.decode()

    def millijoules(self) -> int:
        value = ctypes.c_ulonglong()
        self._call("nvmlDeviceGetTotalEnergyConsumption", self.device, ctypes.byref(value))
        return value.value

    def milliwatts(self) -> int:
        return self._number("nvmlDeviceGetPowerUsage", self.device)


class StandIn(Sensor):
    """Not a measurement: invented watts for time and for the server's CPU time, so that the check can run anywhere."""

    IDLE_WATTS, BUSY_WATTS, TICK_SECONDS = 10, 40, 0.1
    uuid, name, driver, power_limit_watts = None, "none (a stand-in made from CPU time)", "none", BUSY_WATTS

    def __init__(self) -> None:
        self.last, self.watts = Reading(0.0, 0), 0.0

    def millijoules(self) -> int:
        now = time.monotonic() // self.TICK_SECONDS * self.TICK_SECONDS
        if now > self.last.at:
            stats = [Path(f"/proc/{child.pid}/stat").read_text() for child in multiprocessing.active_children()]
            ticks = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:13])
            joules = self.IDLE_WATTS * now + (self.BUSY_WATTS - self.IDLE_WATTS) * ticks / os.sysconf("SC_CLK_TCK")
            reading = Reading(now, round(joules * 1e3))
            self.last, self.watts = reading, reading.watts_since(self.last)
        return self.last.millijoules

    def milliwatts(self) -> int:
        self.millijoules()
        return round(self.watts * 1e3)
