"""What a release of TensorRT can do, as far as its version tells. This imports no TensorRT."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import dataclass

from ..errors import PrecisionUnavailable, SetupError

MODULES = ("tensorrt", "tensorrt_rtx")
OLDEST = (8, 5)
"""The first with named tensors and ``execute_async_v3``."""
_FIRST_RELEASE = {"bf16": (9, 0), "fp8": (10, 0), "int4": (10, 0)}
_LEAST_CAPABILITY = {"fp16": 5.3, "int8": 6.1, "tf32": 8.0, "bf16": 8.0, "int4": 8.0, "fp8": 8.9}


def is_installed(module: str) -> bool:
    """Whether `module` can be found. It is not imported."""
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.name == module  # TensorRT-RTX may stand in for ``tensorrt``


def installed_module() -> str | None:
    """``tensorrt`` if installed, else ``tensorrt_rtx``. TRTCONFORM_TENSORRT picks one where both are."""
    chosen = os.environ.get("TRTCONFORM_TENSORRT")
    return next((name for name in MODULES if chosen in (None, "", name) and is_installed(name)), None)


@dataclass(frozen=True)
class Release:
    """One version of TensorRT or of TensorRT-RTX."""

    module: str
    version: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def is_rtx(self) -> bool:
        return self.module == "tensorrt_rtx"

    @property
    def name(self) -> str:
        return "TensorRT-RTX" if self.is_rtx else "TensorRT"

    @property
    def number(self) -> tuple[int, ...]:
        """The major and the minor version."""
        return tuple(int(part) for part in self.version.split(".")[:2] if part.isdigit())

    @property
    def times_tactics(self) -> bool:
        """TensorRT times its kernels while it builds. TensorRT-RTX compiles them when it loads a plan."""
        return not self.is_rtx

    @property
    def types_strongly(self) -> bool:
        return self.is_rtx or self.number >= (10, 0)

    @property
    def types_weakly(self) -> bool:
        return not self.is_rtx and self.number < (11, 0)

    @property
    def shows_unfused_tensors(self) -> bool:
        """Whether an engine can hand over the tensors between its kernels, without fusing otherwise."""
        return self.is_rtx or self.number >= (10, 12)

    @property
    def has_tensor_scatter(self) -> bool:
        return self.is_rtx or self.number >= (10, 15)

    def require_typing(self, *, weak: bool) -> None:
        """Refuse a kind of network that this release does not build."""
        if weak and not self.types_weakly:
            raise SetupError(
                f"{self} builds no weakly typed networks. Use TensorRT 8.5 to 10, or drop --weakly-typed and "
                "trtexec's --fp16, --bf16, --int8 and --best."
            )
        if not weak and not self.types_strongly:
            raise SetupError(f"{self} builds no strongly typed networks. Use TensorRT 10 or later, or --weakly-typed.")

    def require_precision(self, precision: str, capability: str | None) -> None:
        """Refuse a precision in which the builder would fail, or use a wider one without a word."""
        if not self.is_rtx and self.number < _FIRST_RELEASE.get(precision, OLDEST):
            raise PrecisionUnavailable(f"{self} has no {precision}. Use a later TensorRT, or another precision.")
        least = _LEAST_CAPABILITY.get(precision, 0.0)
        if capability and float(capability) < least:
            raise PrecisionUnavailable(
                f"{precision} needs a GPU of compute capability {least} or more, and this one has {capability}. "
                "Use another precision."
            )
