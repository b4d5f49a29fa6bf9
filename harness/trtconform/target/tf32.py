"""The process-wide switch without which fp32 matrix products are computed in TF32.

TensorRT-RTX 1.6.1 ignores a cleared ``BuilderFlag.TF32``; only NVIDIA_TF32_OVERRIDE=0 gives real fp32. NVIDIA's
libraries read that variable only once, so a process keeps the setting it started with. A plan records the
setting, and gets no context under another.
"""

from __future__ import annotations

import os

from ..errors import SetupError

OVERRIDE = "NVIDIA_TF32_OVERRIDE"
REQUEST = "TRTCONFORM_TF32"


def enabled() -> bool:
    """Whether this process was started for tf32."""
    return os.environ.get(REQUEST) == "1"


def environment(enable: bool) -> dict[str, str]:
    """The variables that start a process with this setting."""
    return {REQUEST: str(int(enable))}


def configure() -> None:
    """Call before any NVIDIA library is loaded."""
    if enabled():
        os.environ.pop(OVERRIDE, None)
    else:
        os.environ[OVERRIDE] = "0"


def needed_elsewhere() -> str:
    """What another program has to do to run the plans that this process builds."""
    return f"with {OVERRIDE} unset" if enabled() else f"with {OVERRIDE}=0 in the environment"


def advice_for_plans() -> str:
    """For a plan from elsewhere that gets no context."""
    return (
        f"It was tried {needed_elsewhere()}, and must run as it was built. `trtconform check`, `trtconform.run` and "
        "case files find that setting themselves."
    )


def require(precision: str) -> None:
    """Refuse fp32 in a process that has TF32 on, and tf32 in one that has it off."""
    if precision in ("fp32", "tf32") and enabled() != (precision == "tf32"):
        raise SetupError(
            f"this process has TF32 switched {'on' if enabled() else 'off'}, so it cannot run {precision}. Mark the "
            f"test @pytest.mark.ranks(1) to give it a process of its own, or set {REQUEST}={int(not enabled())}."
        )
