"""A collective done by NCCL alone, to tell NCCL's faults from TensorRT's."""

import numpy as np
import torch

from trtconform._util import tensors
from trtconform.backends.tensorrt.nccl import Communicator, nccl_type
from trtconform.backends.tensorrt.torch_gpu import TorchGpu
from trtconform.backends.tensorrt.types import from_target, to_target, type_name
from trtconform.parallel.collectives import REDUCING, ROOTED, Collective
from trtconform.processes.world import World
from trtconform.target.buffers import Buffer

_METHODS = {"all_reduce": "allreduce", "all_gather": "allgather", "all_to_all": "alltoall"}


def exchange(collective: Collective, source: np.ndarray, communicator: Communicator, world: World) -> np.ndarray:
    """All ranks of `world`, which are those of `communicator`, take part."""
    import nccl.core

    operation = collective.operation
    dtype = tensors.dtype_of(source)
    carried = getattr(torch, nccl_type(type_name(dtype), reducing=operation in REDUCING))
    gpu = TorchGpu(torch.cuda.current_device())
    sent = Buffer.holding(to_target(source), gpu)
    received = Buffer(dtype.name, collective.result_shape(source.shape), gpu)
    arguments = [each.memory.owner[: each.size].view(carried) for each in (sent, received)]
    arguments += [getattr(nccl.core, collective.reduction.upper())] if operation in REDUCING else []
    arguments += [collective.root] if operation in ROOTED else []

    stream = torch.cuda.Stream(gpu.device)
    gpu.finish_copies()
    world.barrier()
    getattr(communicator.native, _METHODS.get(operation, operation))(*arguments, stream=stream.cuda_stream)
    communicator.wait(stream.query, f"NCCL's {operation}")
    return from_target(received.read())
