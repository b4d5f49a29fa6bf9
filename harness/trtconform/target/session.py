"""The way into this package. What a `Session` takes and returns is plain data, so `remote` can carry it."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import RunError, SetupError
from . import building, cuda, plans, plugins, timing_cache
from .compat import RELEASE, trt
from .context import Context
from .engine import Engine
from .lifecycle import Lifecycle
from .log import LOG
from .recipe import Recipe
from .tensors import Tensor

_LEAST_SECONDS_BETWEEN_BEATS = 1.0


class Session:
    """This interpreter's TensorRT, on one GPU.

    Args:
        on_progress: Is called now and then while a builder that times tactics gets on. That tells a long build from
            one that hangs.
    """

    def __init__(self, on_progress: Callable[[], object] = lambda: None) -> None:
        plugins.prepare()
        self._on_progress = on_progress
        self._last_beat = -_LEAST_SECONDS_BETWEEN_BEATS
        self.gpu: cuda.Gpu | None = None
        if cuda.gpu_count():
            self.choose(cuda.Gpu())

    def choose(self, gpu: cuda.Gpu) -> None:
        """Build and run on this GPU from now on."""
        self.gpu = LOG.gpu = gpu

    def choose_index(self, index: int) -> None:
        """As `choose`."""
        self.choose(cuda.Gpu(index))

    def facts(self) -> dict[str, Any]:
        """The versions and the hardware."""
        gpu = self.gpu
        return {
            "module": RELEASE.module,
            "version": RELEASE.version,
            "gpu": {"name": gpu.name, "capability": gpu.capability} if gpu else None,
            "cuda": cuda.version() if gpu else None,
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
            "flags": list(trt.BuilderFlag.__members__),
            "refits_from_onnx": hasattr(trt, "OnnxParserRefitter"),
        }

    def load_library(self, path: str, init: str | None = None, namespace: str = "") -> None:
        """Register the plugins of a shared library."""
        plugins.load_library(path, init, namespace)

    def load_file(self, path: str, name: str = "") -> None:
        """Register the plugins of a Python file."""
        plugins.load_file(path, name)

    def build(
        self,
        source: bytes | str | Callable[[building.Draft], bool],
        recipe: Recipe,
        samples: Sequence[Mapping[str, Tensor]] = (),
        timings: bytes | None = None,
    ) -> dict[str, Any]:
        """See `building.build`."""
        LOG.on_message = self._beat if RELEASE.times_tactics else None
        try:
            return building.build(source, recipe, self.gpu, samples, timings)
        finally:
            LOG.on_message = None

    def _beat(self) -> None:
        if time.monotonic() - self._last_beat >= _LEAST_SECONDS_BETWEEN_BEATS:
            self._last_beat = time.monotonic()
            self._on_progress()

    def combine_timings(self, timings: bytes, others: bytes) -> bytes:
        """One timing cache with the entries of both."""
        return timing_cache.combine(timings, others)

    def refused_operators(self, source: bytes | str) -> list[str]:
        """The operators at which parsing an ONNX model fails. The parser may stop at the first."""
        draft = building.Draft(Recipe("fp32"))
        return [] if draft.fill(source) else [operator for _, operator, _ in draft.refusals()]

    def describe(self, plan: bytes | memoryview, title: str) -> dict[str, Any]:
        """See `plans.describe`."""
        self._require_gpu().use()
        return plans.describe(plan, title)

    def fits_this_process(self, plan: bytes | memoryview) -> bool:
        """Whether a plan was built with TF32 as this process has it."""
        self._require_gpu().use()
        return plans.fits_this_process(plan)

    def load(self, plan: bytes | memoryview, kernels: bytes | None = None, beside: Engine | None = None) -> Engine:
        """Deserialize a plan.

        Given `kernels`, even none, TensorRT-RTX keeps those that it compiles in a runtime cache. With `beside`, it
        shares that engine's.
        """
        LOG.clear()
        stream = cuda.Stream(self._require_gpu())
        return Engine(stream, [Context(plan, stream, kernels, beside.contexts[0] if beside else None)])

    def lifecycle(self, engine: Engine, outputs: Sequence[str]) -> Lifecycle:
        return Lifecycle(engine, outputs)

    def is_usable(self) -> bool:
        """After some errors CUDA does nothing more for this process."""
        try:
            self._require_gpu().synchronize()
        except RunError:
            return False
        return True

    def _require_gpu(self) -> cuda.Gpu:
        if self.gpu is None:
            raise SetupError("running an engine needs an NVIDIA GPU. Check the driver and CUDA_VISIBLE_DEVICES.")
        return self.gpu
