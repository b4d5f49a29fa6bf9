"""A plan that was built elsewhere."""

import os
from pathlib import Path
from typing import Any

from trtconform._util.files import open_error
from trtconform.backends import tf32
from trtconform.backends.base import GIVEN_PLAN, Plan
from trtconform.backends.plan_files import ALLOW_HOST_CODE
from trtconform.backends.tensorrt import compat
from trtconform.backends.tensorrt.compat import trt
from trtconform.backends.tensorrt.log import LOG
from trtconform.backends.tensorrt.types import DTYPES
from trtconform.errors import InputError
from trtconform.graph.signature import ShapeRange, Signature, TensorSpec


def runtime() -> Any:
    """A ``trt.Runtime``. It runs the host code in a plan only if the user has asked for that."""
    made = trt.Runtime(LOG)
    if os.environ.get(ALLOW_HOST_CODE) == "1":
        made.engine_host_code_allowed = True
    return made


def open_plan(path: Path) -> tuple[Plan, Signature]:
    """With the types and profiles that it was built for. This needs a GPU."""
    if problem := open_error(path):
        raise InputError(problem)
    LOG.clear()
    compat.prepare_for_plugins()
    compat.register_standard_plugins(LOG)
    data = path.read_bytes()
    loader = runtime()
    if (engine := loader.deserialize_cuda_engine(data)) is None:
        problem = f"{compat.NAME} {compat.VERSION} cannot load {path}. Give a plan that it built for this GPU."
        if not loader.engine_host_code_allowed:
            problem += (
                " A plan that is version-compatible, or has plugin libraries inside, holds host code: if you trust"
                f" it, pass --allow-host-code, or set {ALLOW_HOST_CODE}=1."
            )
        raise InputError(LOG.explain(problem))
    try:
        _require_weights(engine, path)
        return Plan(memoryview(data), GIVEN_PLAN), _signature(engine, path)
    finally:
        del engine  # before its runtime


def fits_this_process(path: Path) -> bool:
    """Whether a plan loads and gets an execution context here, with no warning about NVIDIA_TF32_OVERRIDE."""
    if open_error(path):
        return False
    compat.prepare_for_plugins()
    compat.register_standard_plugins(LOG)
    loader = runtime()
    engine = loader.deserialize_cuda_engine(path.read_bytes())
    if engine is None:
        return False
    context, settings = compat.create_context(engine)
    succeeded = context is not None and not any(tf32.OVERRIDE in message for _, message in LOG.recent)
    del context, settings, engine  # in this order, and before their runtime
    return succeeded


def may_be_stripped(path: Path) -> bool:
    """Whether a plan can be refitted, in a TensorRT that does not say if it has its weights."""
    loader = runtime()
    engine = loader.deserialize_cuda_engine(path.read_bytes())
    possible = compat.is_stripped(engine) is None and bool(engine.refittable)
    del engine  # before its runtime
    return possible


def _require_weights(engine: Any, path: Path) -> None:
    if compat.is_stripped(engine):
        raise InputError(
            f"{path} was built without its weights (STRIP_PLAN, or trtexec's --stripWeights). Refit it, serialize "
            "it with its weights, and give that plan."
        )


def _require_linear(engine: Any, name: str, path: Path) -> None:
    for profile in range(engine.num_optimization_profiles):
        if (layout := engine.get_tensor_format(name, profile)) != trt.TensorFormat.LINEAR:
            raise InputError(
                f"{path} has {name!r} in the format {layout.name}, and only LINEAR inputs and outputs can be judged. "
                "Build it with trtexec's chw formats, or run it yourself and give its results with --outputs."
            )


def _signature(engine: Any, path: Path) -> Signature:
    sides: tuple[dict[str, TensorSpec], ...] = ({}, {})
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        _require_linear(engine, name, path)
        shape = tuple(None if size < 0 else size for size in engine.get_tensor_shape(name))
        side = sides[engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT]
        side[name] = TensorSpec(DTYPES[engine.get_tensor_dtype(name).name], shape)
    dynamic = [name for name, port in sides[0].items() if port.dynamic]
    profiles = [
        {name: ShapeRange(*map(tuple, engine.get_tensor_profile_shape(name, index))) for name in dynamic}
        for index in range(engine.num_optimization_profiles if dynamic else 0)
    ]
    return Signature(sides[0], sides[1], profiles)
