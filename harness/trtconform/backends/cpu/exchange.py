"""DistCollective, done by MPI."""

import numpy as np
from mpi4py import MPI

from trtconform._util import tensors
from trtconform.errors import RunError
from trtconform.parallel.collectives import REDUCING, Collective

_REDUCTIONS = {"sum": MPI.SUM, "avg": MPI.SUM, "prod": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN}


def exchange(collective: Collective, source: np.ndarray, comm: MPI.Intracomm) -> np.ndarray:
    """This rank's result. Where a rank receives nothing, the result looks unwritten."""
    source = np.asarray(source, order="C")
    group = collective.group
    if not any(comm.allgather(group)):
        return _among_all(collective, source, comm, collective.root)
    group = group or tuple(range(comm.Get_size()))
    rank = comm.Get_rank()
    part = comm.Split(min(group), group.index(rank)) if rank in group else comm.Split(MPI.UNDEFINED)
    if rank not in group:
        return tensors.unwritten(collective.result_shape(source.shape), source.dtype)
    if part.allgather(group) != [group] * len(group):
        raise RunError(f"the ranks {list(group)} do not all name that group in their {collective.operation}.")
    result = _among_all(collective, source, part, group.index(collective.root) if collective.root in group else -1)
    part.Free()
    return result


def _among_all(collective: Collective, source: np.ndarray, comm: MPI.Comm, root: int) -> np.ndarray:
    operation = collective.operation
    size = comm.Get_size()
    _require_equal_shapes(operation, comm.allgather(source.shape))
    result = tensors.unwritten(collective.result_shape(source.shape), source.dtype)
    if operation in REDUCING:
        # MPI has no arithmetic on booleans.
        sent, received = (each.view(np.uint8) if each.dtype == bool else each for each in (source, result))
        reduction = _REDUCTIONS[collective.reduction]
    else:
        sent, received = (each.reshape(-1).view(np.uint8) for each in (source, result))
    match operation:
        case "all_reduce":
            comm.Allreduce(sent, received, reduction)
        case "reduce_scatter":
            comm.Reduce_scatter_block(sent, received, reduction)
        case "reduce":
            comm.Reduce(sent, received, reduction, root)
        case "all_gather":
            comm.Allgather(sent, received)
        case "all_to_all":
            comm.Alltoall(sent, received)
        case "gather":
            comm.Gather(sent, received, root)
        case "scatter":
            comm.Scatter(sent, received, root)
        case "broadcast":
            if comm.Get_rank() == root:
                received[:] = sent
            comm.Bcast(received, root)
    if operation in REDUCING and collective.reduction == "avg" and (operation != "reduce" or comm.Get_rank() == root):
        whole = source.dtype.kind in "iu"
        result[...] = np.sign(result) * (np.abs(result) // size) if whole else result / size
    return result


def _require_equal_shapes(operation: str, shapes: list[tuple[int, ...]]) -> None:
    if len(set(shapes)) > 1:
        raise RunError(f"the ranks bring different shapes to {operation}: {shapes}. Give every rank the same shapes.")
