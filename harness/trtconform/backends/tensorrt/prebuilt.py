"""A plan that was built elsewhere."""

from pathlib import Path

from trtconform._util.files import open_error
from trtconform.backends.base import Plan
from trtconform.backends.tensorrt import compat
from trtconform.backends.tensorrt.compat import trt
from trtconform.backends.tensorrt.log import LOG
from trtconform.backends.tensorrt.types import DTYPES
from trtconform.errors import InputError
from trtconform.graph.signature import ShapeRange, Signature, TensorSpec


def open_plan(path: Path) -> tuple[Plan, Signature]:
    """With the types and profiles that it was built for. This needs a GPU."""
    if problem := open_error(path):
        raise InputError(problem)
    LOG.clear()
    compat.prepare_for_plugins()
    data = path.read_bytes()
    runtime = trt.Runtime(LOG)
    if (engine := runtime.deserialize_cuda_engine(data)) is None:
        problem = f"{compat.NAME} {compat.VERSION} cannot load {path}. Give a plan that it built for this GPU."
        raise InputError(LOG.explain(problem))
    sides: tuple[dict[str, TensorSpec], ...] = ({}, {})
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        shape = tuple(None if size < 0 else size for size in engine.get_tensor_shape(name))
        side = sides[engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT]
        side[name] = TensorSpec(DTYPES[engine.get_tensor_dtype(name).name], shape)
    dynamic = [name for name, port in sides[0].items() if port.dynamic]
    profiles = [
        {name: ShapeRange(*map(tuple, engine.get_tensor_profile_shape(name, index))) for name in dynamic}
        for index in range(engine.num_optimization_profiles if dynamic else 0)
    ]
    del engine  # before its runtime
    return Plan(memoryview(data), "given"), Signature(sides[0], sides[1], profiles)
