"""The one module that imports TensorRT, and knows how its bindings differ from release to release."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from typing import Any

from ..errors import SetupError, Unavailable
from . import tf32
from .release import OLDEST, Release, installed_module

_MODULE = installed_module() or "tensorrt"

tf32.configure()
try:
    trt: Any = importlib.import_module(_MODULE)
except (ImportError, OSError) as error:
    raise SetupError(
        f"{sys.executable} cannot import {_MODULE}: {error}. Use the Python that has TensorRT's bindings."
    ) from None

RELEASE = Release(_MODULE, trt.__version__)
NAME = RELEASE.name
IS_RTX = RELEASE.is_rtx
if not IS_RTX and RELEASE.number < OLDEST:
    raise SetupError(f"{RELEASE} is too old. Use TensorRT 8.5 or later.")
BUILDS_PLUGINS = not IS_RTX or RELEASE.number >= (1, 7)
TAKES_DOMAIN_AS_NAMESPACE = IS_RTX or RELEASE.number >= (10, 10)
TAKES_V2_PLUGINS = not IS_RTX and hasattr(trt.INetworkDefinition, "add_plugin_v2")


def require_aliasing_plugins() -> None:
    """``IPluginV3OneBuildV2``, which lets a plugin alias its inputs, came with TensorRT 10.3."""
    if not hasattr(trt, "IPluginV3OneBuildV2"):
        raise Unavailable(f"{RELEASE} has no IPluginV3OneBuildV2. Install TensorRT 10.3 or later.")


def stand_in_for_tensorrt() -> None:
    """Make ``import tensorrt``, as plugin files have it, give TensorRT-RTX where that is in use."""
    sys.modules.setdefault("tensorrt", trt)


def enable_preview(config: Any, prefix: str) -> None:
    """Switch on the preview features whose names begin so, where they are previews."""
    for name, feature in trt.PreviewFeature.__members__.items():
        if name.startswith(prefix):
            config.set_preview_feature(feature, True)


def create_network(builder: Any, *, weakly_typed: bool) -> Any:
    """A network with an explicit batch."""
    flags = trt.NetworkDefinitionCreationFlag.__members__
    if not RELEASE.types_strongly:
        return builder.create_network(1 << int(flags["EXPLICIT_BATCH"]))
    is_implied = weakly_typed or "STRONGLY_TYPED" not in flags
    return builder.create_network(0 if is_implied else 1 << int(flags["STRONGLY_TYPED"]))


def require_collectives(operations: Iterable[str]) -> None:
    """TensorRT 10.16 has five of the eight, and earlier versions have none."""
    known = trt.CollectiveOperation.__members__ if hasattr(trt, "CollectiveOperation") else {}
    if not known or (IS_RTX and RELEASE.number < (1, 6)):  # TensorRT-RTX 1.5 names them, and refuses them all
        raise Unavailable(f"{RELEASE} has no collectives. Install TensorRT 10.16 or TensorRT-RTX 1.6, or later.")
    missing = sorted({operation for operation in operations if operation.upper() not in known})
    if missing:
        raise Unavailable(f"{RELEASE} has no {' and no '.join(missing)}. Install TensorRT 11 or later.")


def create_context(engine: Any, kernels: bytes | None = None, others: Any = None) -> tuple[Any, Any]:
    """A context, and its settings, which have to live as long as it does.

    Given `kernels`, even none, it has a runtime cache for those it compiles. Given the settings of another context as
    `others`, it shares the runtime cache of that.
    """
    if not IS_RTX:
        return _without_nvtx(engine.create_execution_context()), None
    # By default RTX swaps in shape-specialized kernels whenever a background thread has compiled them. Bits and
    # times would then change from one run to the next, and the kernels that do the real work might never be checked.
    config = engine.create_runtime_config()
    if config is None:
        return None, None
    config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    cache = others[1] if others else None
    if cache is None and kernels is not None:
        cache = config.create_runtime_cache()
        if cache is not None and kernels:
            cache.deserialize(kernels)  # kernels that do not fit this GPU leave it empty
    if cache is not None:
        config.set_runtime_cache(cache)
    return _without_nvtx(engine.create_execution_context(config)), (config, cache)


def _without_nvtx(context: Any) -> Any:
    """Plans describe their kernels in detail, which would otherwise go into an NVTX range at every launch."""
    if context is not None:
        context.nvtx_verbosity = trt.ProfilingVerbosity.NONE
    return context


def format_description(engine: Any, name: str, profile: int) -> str:
    """The format of an input or output, in words. Before TensorRT 8.6 it is the same in all profiles."""
    has_profiles = IS_RTX or RELEASE.number > OLDEST
    return engine.get_tensor_format_desc(name, profile) if has_profiles else engine.get_tensor_format_desc(name)


def scratch_bytes(engine: Any) -> int:
    """The device memory of one context."""
    size = getattr(engine, "device_memory_size_v2", None)
    return engine.device_memory_size if size is None else size


def is_stripped(engine: Any) -> bool | None:
    """Whether a deserialized plan lacks its weights, or None if this TensorRT does not say.

    The statistic is -1 for an ordinary plan, and for a stripped one that was refitted and serialized with its weights.
    """
    if "STRIP_PLAN" not in trt.BuilderFlag.__members__:
        return False
    if not hasattr(engine, "get_engine_stat"):
        return None
    return bool(engine.get_engine_stat(trt.EngineStat.STRIPPED_WEIGHTS_SIZE) >= 0)


def kernels_of(settings: Any) -> bytes:
    """What a context has compiled, from the second result of `create_context`."""
    return bytes(settings[1].serialize()) if settings and settings[1] is not None else b""


def load_hint(capability: str) -> str:
    """The remedy for a plan that does not load on a GPU of this compute capability."""
    if IS_RTX and RELEASE.number >= (1, 7) and capability == "9.0":
        return "TensorRT-RTX 1.7 does not load plans on Hopper GPUs. Install tensorrt-rtx==1.6.1.120, or TensorRT."
    return f"Check that {RELEASE} supports this GPU."
