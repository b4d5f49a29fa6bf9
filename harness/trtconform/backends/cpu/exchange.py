"""DistCollective, done by MPI."""

import numpy as np
from mpi4py import MPI

from trtconform import tensors
from trtconform.errors import RunError
from trtconform.graphs.collectives import Collective

_REDUCTIONS = {"sum": MPI.SUM, "avg": MPI.SUM, "prod": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN}


def exchange(collective: Collective, source: np.ndarray, comm: MPI.Intracomm) -> np.ndarray:
    """This rank's result. Where a rank receives nothing, the result looks unwritten."""
    source = np.asarray(source, order="C")
    operation, size, root = collective.operation, comm.Get_size(), collective.root
    _require_equal_shapes(operation, comm.allgather(source.shape))
    result = tensors.unwritten(_result_shape(operation, source.shape, size), source.dtype)
    if collective.reduction in _REDUCTIONS:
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
    if collective.reduction == "avg" and (operation != "reduce" or comm.Get_rank() == root):
        whole = source.dtype.kind in "iu"
        result[...] = np.sign(result) * (np.abs(result) // size) if whole else result / size
    return result


def _require_equal_shapes(operation: str, shapes: list[tuple[int, ...]]) -> None:
    if len(set(shapes)) > 1:
        raise RunError(f"the ranks bring different shapes to {operation}: {shapes}. Give every rank the same shapes.")


def _result_shape(operation: str, shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    if operation in ("all_reduce", "reduce", "broadcast"):
        return shape
    if not shape:
        raise RunError(f"{operation} acts on axis 0, and a scalar has none. Give it a tensor.")
    if operation in ("all_gather", "gather"):
        return (shape[0] * size, *shape[1:])
    if shape[0] % size:
        raise RunError(f"{operation} cannot split {shape[0]} rows evenly over {size} ranks. Use a multiple of {size}.")
    return shape if operation == "all_to_all" else (shape[0] // size, *shape[1:])
