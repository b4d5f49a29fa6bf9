"""A plan's bytes, and what TensorRT says of them once they are loaded."""

from __future__ import annotations

import os
from typing import Any

from ..errors import InputError
from . import compat, tf32
from .compat import RELEASE, trt
from .formats import Format
from .log import LOG
from .plan_files import ALLOW_HOST_CODE
from .tensors import KINDS


def runtime() -> Any:
    """A ``trt.Runtime``. It runs the host code in a plan only if the user has asked for that."""
    made = trt.Runtime(LOG)
    if os.environ.get(ALLOW_HOST_CODE) == "1" and hasattr(made, "engine_host_code_allowed"):
        made.engine_host_code_allowed = True
    return made


def names(engine: Any, mode: str) -> list[str]:
    """Those of its tensors of this ``trt.TensorIOMode``."""
    every = map(engine.get_tensor_name, range(engine.num_io_tensors))
    return [name for name in every if engine.get_tensor_mode(name).name == mode]


def layers_of(engine: Any, context: Any = None) -> str:
    """The inspector's JSON. With a context it has the shapes of the last run."""
    inspector = engine.create_engine_inspector()
    if context is not None:
        inspector.execution_context = context
    errors = len(LOG.errors)
    text = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
    return text if text and len(LOG.errors) == errors else "{}"


def describe(plan: bytes | memoryview, title: str) -> dict[str, Any]:
    """The ``inputs``, ``outputs``, ``profiles`` and ``layers`` of a plan that was built elsewhere. This needs a GPU."""
    LOG.clear()
    loader = runtime()
    engine = loader.deserialize_cuda_engine(plan)
    if engine is None:
        problem = f"{RELEASE} cannot load {title}. Give a plan that it built for this GPU."
        if any("host code" in error.lower() or "HostCode" in error for error in LOG.errors):
            problem += (
                f" This one holds host code: if you trust it, pass --allow-host-code, or set {ALLOW_HOST_CODE}=1."
            )
        raise InputError(LOG.explain(problem))
    try:
        if compat.is_stripped(engine):
            raise InputError(
                f"{title} was built without its weights (STRIP_PLAN, or trtexec's --stripWeights). Refit it, "
                "serialize it with its weights, and give that plan."
            )
        inputs = _ports(engine, "INPUT", title)
        return {
            "inputs": inputs,
            "outputs": _ports(engine, "OUTPUT", title),
            "profiles": profiles_of(engine),
            "layers": layers_of(engine),
            "may_be_stripped": compat.is_stripped(engine) is None and bool(engine.refittable),
        }
    finally:
        del engine  # before its runtime


def profiles_of(engine: Any) -> list[dict[str, list[list[int]]]]:
    """For each, by dynamic input, its smallest, optimal and largest shape. None for an engine of fixed shapes."""
    dynamic = [name for name in names(engine, "INPUT") if -1 in tuple(engine.get_tensor_shape(name))]
    return [
        {name: [list(shape) for shape in engine.get_tensor_profile_shape(name, index)] for name in dynamic}
        for index in range(engine.num_optimization_profiles if dynamic else 0)
    ]


def format_of(engine: Any, name: str, profile: int, title: str = "the plan") -> Format:
    """The format of an input or output."""
    words = compat.format_description(engine, name, profile)
    found = Format.described_as(words)
    if found is None:
        raise InputError(
            f"{title} has {name!r} in a format that trtconform cannot write or read ({words}). Build it with "
            "trtexec's chw formats, or run it yourself and give its results with --outputs."
        )
    return found


def fits_this_process(plan: bytes | memoryview) -> bool:
    """Whether a plan loads and gets an execution context here, with no warning about NVIDIA_TF32_OVERRIDE."""
    LOG.clear()
    loader = runtime()
    engine = loader.deserialize_cuda_engine(plan)
    if engine is None:
        return False
    context, settings = compat.create_context(engine)
    succeeded = context is not None and not LOG.mentions(tf32.OVERRIDE)
    del context, settings, engine  # in this order, and before their runtime
    return succeeded


def _ports(engine: Any, mode: str, title: str) -> dict[str, tuple[str, list[int]]]:
    ports = {}
    for name in names(engine, mode):
        for profile in range(engine.num_optimization_profiles):
            format_of(engine, name, profile, title)
        ports[name] = (KINDS[engine.get_tensor_dtype(name).name], list(engine.get_tensor_shape(name)))
    return ports
