"""A GPU's clocks, and what holds them down, from NVML."""

import ctypes
from typing import Any

from trtconform.backends import machine

_REASONS = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_SM, _MEMORY = 1, 2


def read(uuid: str) -> dict[str, Any]:
    """Without the figures that the driver does not give."""
    nvml, device = machine.nvml(), ctypes.c_void_p()
    if nvml is None or nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(device)):
        return {}

    def ask(function: str, *arguments: int) -> int | None:
        value = ctypes.c_uint64()
        return None if getattr(nvml, function)(device, *arguments, ctypes.byref(value)) else value.value

    reasons = ask("nvmlDeviceGetCurrentClocksThrottleReasons")
    state = {
        "sm_mhz": ask("nvmlDeviceGetClockInfo", _SM),
        "memory_mhz": ask("nvmlDeviceGetClockInfo", _MEMORY),
        "celsius": ask("nvmlDeviceGetTemperature", 0),
        "throttled": None if reasons is None else sorted({name for bit, name in _REASONS.items() if reasons & bit}),
    }
    return {name: value for name, value in state.items() if value is not None}
