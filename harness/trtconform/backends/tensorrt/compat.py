"""The one module that knows how TensorRT and TensorRT-RTX differ."""

import ctypes
import functools
import importlib
import sys
from collections.abc import Iterable
from typing import Any

from trtconform.backends import machine, tf32
from trtconform.backends.tensorrt.alias import give_alias
from trtconform.errors import SetupError, Unavailable

_MODULE = machine.tensorrt_module() or "tensorrt"
IS_RTX = _MODULE == "tensorrt_rtx"
NAME = "TensorRT-RTX" if IS_RTX else "TensorRT"

tf32.configure()
try:
    trt: Any = importlib.import_module(_MODULE)
except (ImportError, OSError) as error:
    raise SetupError(f"cannot import {_MODULE}: {error}. Run `trtconform doctor`.") from None

VERSION: str = trt.__version__
_RELEASE = tuple(int(part) for part in VERSION.split(".")[:2])
if not IS_RTX and _RELEASE < (10, 0):
    raise SetupError(f"TensorRT {VERSION} has no strongly typed networks. Install TensorRT 10 or later.")
TIMES_TACTICS = not IS_RTX
"""TensorRT times its kernels while it builds, which takes long. TensorRT-RTX compiles them when it loads a plan."""
BUILDS_PLUGINS = not IS_RTX or _RELEASE >= (1, 7)
TAKES_DOMAIN_AS_NAMESPACE = IS_RTX or _RELEASE >= (10, 10)
TAKES_V2_PLUGINS = not IS_RTX and hasattr(trt.INetworkDefinition, "add_plugin_v2")


@functools.cache
def prepare_for_plugins() -> None:
    """TensorRT-RTX opens itself by a name that its wheel lacks, and aborts the process if that fails."""
    if IS_RTX:
        try:
            ctypes.CDLL("libtensorrt_rtx.so")
        except OSError:
            give_alias(f"libtensorrt_rtx.so.{_RELEASE[0]}", "libtensorrt_rtx.so")


def require_aliasing_plugins() -> None:
    """``IPluginV3OneBuildV2``, which lets a plugin alias its inputs, came with TensorRT 10.3."""
    if not hasattr(trt, "IPluginV3OneBuildV2"):
        raise Unavailable(f"{NAME} {VERSION} has no IPluginV3OneBuildV2. Install TensorRT 10.3 or later.")


def stand_in_for_tensorrt() -> None:
    """Make ``import tensorrt``, as plugin files have it, give TensorRT-RTX where that is in use."""
    sys.modules.setdefault("tensorrt", trt)


def enable_aliasing(config: Any) -> None:
    """Without this, TensorRT ignores what a plugin says of aliased inputs."""
    if (feature := getattr(trt.PreviewFeature, "ALIASED_PLUGIN_IO_10_03", None)) is not None:
        config.set_preview_feature(feature, True)


def create_network(builder: Any) -> Any:
    """A strongly typed network."""
    flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    return builder.create_network(0 if flag is None else 1 << int(flag))


def register_standard_plugins(logger: Any) -> None:
    """Register the plugins that come with TensorRT. TensorRT-RTX has none."""
    if not IS_RTX and not trt.init_libnvinfer_plugins(logger, ""):
        raise SetupError("TensorRT could not register its own plugins. Reinstall it.")


def require_collectives(operations: Iterable[str]) -> None:
    """TensorRT 10.16 has five of the eight, and earlier versions have none."""
    known = trt.CollectiveOperation.__members__ if hasattr(trt, "CollectiveOperation") else {}
    if not known or (IS_RTX and _RELEASE < (1, 6)):  # TensorRT-RTX 1.5 names them, and refuses them all
        raise Unavailable(f"{NAME} {VERSION} has no collectives. Install TensorRT 10.16 or TensorRT-RTX 1.6, or later.")
    if missing := sorted({operation for operation in operations if operation.upper() not in known}):
        raise Unavailable(f"{NAME} {VERSION} has no {' and no '.join(missing)}. Install TensorRT 11 or later.")


@functools.cache
def prepare_for_nccl() -> None:
    """TensorRT 10.16 opens ``libnccl.so``, and pip's package has only ``libnccl.so.2``. Call once that is loaded."""
    if not IS_RTX:
        give_alias("libnccl.so.2", "libnccl.so")


def enable_collectives(config: Any) -> None:
    """Switch on the preview feature, where collectives are one."""
    for name, feature in trt.PreviewFeature.__members__.items():
        if name.startswith("MULTIDEVICE"):
            config.set_preview_feature(feature, True)


def create_context(engine: Any, kernels: bytes | None = None) -> tuple[Any, Any]:
    """A context, and what has to live as long as it does. Given `kernels`, even none, it keeps those it compiles."""
    if not IS_RTX:
        return _without_nvtx(engine.create_execution_context()), None
    # By default RTX swaps in shape-specialized kernels whenever a background thread has compiled them. Bits and
    # times would then change from one run to the next, and the kernels that do the real work might never be checked.
    config = engine.create_runtime_config()
    if config is None:
        return None, None
    config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    cache = None if kernels is None else config.create_runtime_cache()
    if cache is not None and (not kernels or cache.deserialize(kernels)):
        config.set_runtime_cache(cache)
    return _without_nvtx(engine.create_execution_context(config)), (config, cache)


def _without_nvtx(context: Any) -> Any:
    """Plans describe their kernels in detail, which would otherwise go into an NVTX range at every launch."""
    if context is not None:
        context.nvtx_verbosity = trt.ProfilingVerbosity.NONE
    return context


def is_stripped(engine: Any) -> bool | None:
    """Whether a deserialized plan lacks its weights, or None if this TensorRT does not say.

    The statistic is -1 for an ordinary plan, and for a stripped one that was refitted and serialized with its weights.
    """
    if not hasattr(engine, "get_engine_stat"):
        return None
    return bool(engine.get_engine_stat(trt.EngineStat.STRIPPED_WEIGHTS_SIZE) >= 0)


def kernels_of(settings: Any) -> bytes:
    """What a context has compiled, from the second result of `create_context`."""
    return bytes(settings[1].serialize()) if settings and settings[1] is not None else b""


def load_hint(capability: str) -> str:
    """The remedy for a plan that does not load on a GPU of this compute capability."""
    if IS_RTX and _RELEASE >= (1, 7) and capability == "9.0":
        return "TensorRT-RTX 1.7 does not load plans on Hopper GPUs. Install tensorrt-rtx==1.6.1.120, or TensorRT."
    return f"Check that {NAME} {VERSION} supports this GPU."
