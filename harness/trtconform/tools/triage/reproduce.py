"""Builds model.onnx with TensorRT, runs it on inputs.npz and holds the outputs against expected.npz.

Usage: python reproduce.py [PLUGIN.py | PLUGIN.so]...
"""

import ctypes
import importlib
import json
import math
import os
import runpy
import sys
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent
CAPSULE = b"ncclComm_t"
TYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}


def build(trt: Any, logger: Any, settings: dict[str, Any]) -> Any:
    """The plan of model.onnx."""
    builder = trt.Builder(logger)
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
    config = builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    wanted = settings["builder"]
    if sys.argv[1:]:
        config.set_preview_feature(trt.PreviewFeature.ALIASED_PLUGIN_IO_10_03, True)
    for name, feature in trt.PreviewFeature.__members__.items():
        if name.startswith("MULTIDEVICE") and settings["ranks"] > 1:
            config.set_preview_feature(feature, True)
    if not parser.parse_from_file(str(HERE / "model.onnx")):
        sys.exit("FAILED: the parser refused the model")
    (config.set_flag if settings["tf32"] else config.clear_flag)(trt.BuilderFlag.TF32)
    for flag in wanted["flags"]:
        config.set_flag(getattr(trt.BuilderFlag, flag.upper()))
    for key, name in (("optimization_level", "builder_optimization_level"), ("max_aux_streams", "max_aux_streams")):
        if wanted[key] is not None:
            setattr(config, name, wanted[key])
    if wanted["workspace"] is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, wanted["workspace"])
    shapes = [each.name for each in map(network.get_input, range(network.num_inputs)) if each.is_shape_tensor]
    for ranges in settings["profiles"] or ([{}] if shapes else []):
        profile = builder.create_optimization_profile()
        for name, corners in ranges.items():
            profile.set_shape(name, *corners)
        for name in shapes:
            profile.set_shape_input(name, *settings["values"][name])
        config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config) or sys.exit("FAILED: the build returned no plan")


def join(ranks: int) -> tuple[Any, Any]:
    """The MPI and NCCL communicators."""
    import nccl.core
    import torch
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.size != ranks:
        sys.exit(f"Start this with mpiexec -n {ranks}.")
    machine = world.Split_type(MPI.COMM_TYPE_SHARED)
    device = machine.rank % torch.cuda.device_count()
    torch.cuda.set_device(device)
    gpus = world.allgather(str(torch.cuda.get_device_properties(device).uuid))
    os.environ.update(nccl_settings(world.rank, gpus, one_machine=machine.size == ranks) | dict(os.environ))
    identifier = nccl.core.UniqueId.from_bytes(world.bcast(None if world.rank else bytes(nccl.core.get_unique_id())))
    return world, nccl.core.Communicator.init(ranks, world.rank, identifier)


def nccl_settings(rank: int, gpus: list[str], *, one_machine: bool) -> dict[str, str]:
    """`gpus` has each rank's. NCCL lets ranks share one only if it takes them for different machines."""
    settings = {"NCCL_RUNTIME_CONNECT": "0", "NCCL_GRAPH_REGISTER": "0"}
    if len(set(gpus)) < len(gpus):
        settings["NCCL_HOSTID"] = f"rank{rank}"
        if one_machine:
            settings |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return settings


def run(trt: Any, logger: Any, plan: Any, settings: dict[str, Any]) -> dict[str, np.ndarray]:
    """Every rank's outputs for inputs.npz, after the earlier inputs."""
    world, communicator = join(settings["ranks"]) if settings["ranks"] > 1 else (None, None)
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan) or sys.exit("FAILED: the plan does not load")
    if hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
        config = engine.create_runtime_config()
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        context = engine.create_execution_context(config)
    else:
        context = engine.create_execution_context()
    context or sys.exit("FAILED: there is no execution context")
    if communicator:
        capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        pointer = capsule(("PyCapsule_New", ctypes.pythonapi))(communicator.ptr, CAPSULE, None)
        context.set_communicator(pointer) or sys.exit("FAILED: the communicator is refused")
    for index in range(settings["earlier"]):
        infer(trt, engine, context, HERE / f"earlier{index}.npz", settings, settings["profile_of_each_run"][index])
    outputs = infer(trt, engine, context, HERE / "inputs.npz", settings, settings["profile_of_each_run"][-1])
    everyone = enumerate(world.allgather(outputs) if world else [outputs])
    return {f"{name}@rank{rank}" if rank else name: array for rank, own in everyone for name, array in own.items()}


def infer(
    trt: Any, engine: Any, context: Any, path: Path, settings: dict[str, Any], profile: int
) -> dict[str, np.ndarray]:
    """The outputs for the inputs in one file."""
    import torch

    stream = torch.cuda.Stream()

    def dtype_of(name: str) -> Any:
        kind = engine.get_tensor_dtype(name).name
        return getattr(torch, TYPES.get(kind, kind.lower()))

    def bind(name: str, tensor: Any) -> Any:
        device = "cpu" if engine.get_tensor_location(name) == trt.TensorLocation.HOST else "cuda"
        tensor = tensor.to(device, dtype_of(name))
        context.set_tensor_address(name, tensor.data_ptr() or 256)
        return tensor

    arrays = dict(zip(settings["inputs"], np.load(path).values(), strict=True))
    if settings["profiles"]:
        context.set_optimization_profile_async(profile, stream.cuda_stream)
    tensors = {}
    for name, array in arrays.items():
        context.set_input_shape(name, array.shape)
        tensors[name] = bind(name, torch.from_numpy(array))
    names = [name for name in map(engine.get_tensor_name, range(engine.num_io_tensors)) if name not in arrays]
    late = {name: late_output(trt) for name in names if depends_on_data(context.get_tensor_shape(name))}
    for name in names:
        if name in late:
            context.set_output_allocator(name, late[name])
        else:
            tensors[name] = bind(name, torch.full(tuple(context.get_tensor_shape(name)), 77.0))
        if source := getattr(engine, "get_aliased_input_tensor", lambda name: None)(name):
            tensors[name] = bind(name, tensors[source])
    torch.cuda.synchronize()
    context.execute_async_v3(stream.cuda_stream) or sys.exit("FAILED: the engine cannot be enqueued")
    stream.synchronize()
    for name, output in late.items():
        size = math.prod(output.shape) * dtype_of(name).itemsize
        tensors[name] = output.memory[:size].view(dtype_of(name)).reshape(output.shape)
    return {name: tensors[name].cpu().double().numpy() for name in names}


def depends_on_data(shape: Any) -> bool:
    """Whether TensorRT knows this output's shape only once the engine runs."""
    return -1 in tuple(shape)


def late_output(trt: Any) -> Any:
    """The allocator of an output whose shape depends on the data. After the run it has `memory` and `shape`."""
    import torch

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            self.memory = torch.empty(max(size, 8), dtype=torch.uint8, device="cuda")
            return self.memory.data_ptr()

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()


def main() -> int:
    """0 if the fault is gone."""
    settings = json.loads((HERE / "settings.json").read_text())
    if not settings["tf32"]:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    trt = importlib.import_module(settings["module"])
    logger = trt.Logger(trt.Logger.WARNING)
    if settings["module"] == "tensorrt":
        trt.init_libnvinfer_plugins(logger, "")
    sys.modules.setdefault("tensorrt", trt)  # plugin files import it by this name
    _plugins = [runpy.run_path(each) if each.endswith(".py") else ctypes.CDLL(each) for each in sys.argv[1:]]
    plan = build(trt, logger, settings)
    outputs = run(trt, logger, plan, settings) if settings["runs"] else {}
    wrong = False
    expected = np.load(HERE / "expected.npz").values() if settings["limits"] else ()
    for (name, limit), wanted in zip(settings["limits"].items(), expected, strict=True):
        if limit is None:  # this output was right
            continue
        if outputs[name].shape != wanted.shape:
            sys.exit(f"FAILED: {name} has shape {outputs[name].shape}, expected {wanted.shape}")
        close = np.isclose(outputs[name], wanted, rtol=0, atol=limit, equal_nan=True)
        print(f"{name}: {np.count_nonzero(~close)} of {close.size} elements are off by more than {limit:.3g}")
        wrong |= not close.all()
    print("FAILED" if wrong else "passed")
    return int(wrong)


if __name__ == "__main__":
    try:
        status: Any = main()
    except SystemExit as stop:
        status = stop.code
    if status and "mpi4py.MPI" in sys.modules:  # the other ranks may be waiting for this one
        print(status, flush=True)
        sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(1)
    sys.exit(status)
