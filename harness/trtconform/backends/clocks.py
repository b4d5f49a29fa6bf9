"""A GPU's clocks, and what holds them down, from NVML."""

import contextlib
from typing import Any

import pynvml

from trtconform.backends import machine

_REASONS = {
    pynvml.nvmlClocksThrottleReasonSwPowerCap: "power cap",
    pynvml.nvmlClocksThrottleReasonHwSlowdown: "hardware slowdown",
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown: "heat",
    pynvml.nvmlClocksThrottleReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown: "power brake",
}


def _throttled(device: Any) -> list[str]:
    reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(device)
    return sorted({name for bit, name in _REASONS.items() if reasons & bit})


_FIGURES = {
    "sm_mhz": lambda device: pynvml.nvmlDeviceGetClockInfo(device, pynvml.NVML_CLOCK_SM),
    "memory_mhz": lambda device: pynvml.nvmlDeviceGetClockInfo(device, pynvml.NVML_CLOCK_MEM),
    "celsius": lambda device: pynvml.nvmlDeviceGetTemperature(device, pynvml.NVML_TEMPERATURE_GPU),
    "throttled": _throttled,
}


def read(uuid: str) -> dict[str, Any]:
    """The state of the GPU with this UUID, without the figures that the driver does not give."""
    state = {}
    if machine.driver_version():
        for name, ask in _FIGURES.items():
            with contextlib.suppress(pynvml.NVMLError):
                state[name] = ask(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    return state
