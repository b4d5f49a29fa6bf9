"""A bug report's script: builds model.onnx, runs it on inputs.npz and holds the outputs against expected.npz."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import TrtconformError
from . import cuda, tf32
from .recipe import Recipe
from .tensors import Tensor

if TYPE_CHECKING:
    from .session import Session


def main(folder: Path, plugins: Sequence[str]) -> int:
    """0 if the fault is gone. `plugins` are Python files or shared libraries."""
    settings = json.loads((folder / "settings.json").read_text())
    os.environ.update(tf32.environment(settings["tf32"]), TRTCONFORM_TENSORRT=settings["module"])
    try:
        status = _compare(folder, settings, _outputs(folder, settings, plugins))
    except TrtconformError as error:
        print(f"FAILED: {error}", flush=True)
        status = 1
    if status and "mpi4py.MPI" in sys.modules:  # the other ranks may be waiting for this one
        sys.stdout.flush()
        sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(1)
    return status


def _outputs(folder: Path, settings: dict[str, Any], plugins: Sequence[str]) -> dict[str, np.ndarray]:
    """Every rank's outputs for inputs.npz, after the earlier inputs."""
    from .session import Session

    session = Session()
    for path in plugins:
        (session.load_file if path.endswith(".py") else session.load_library)(path)
    files = [*(f"earlier{index}.npz" for index in range(settings["earlier"])), "inputs.npz"]
    runs = [dict(zip(settings["inputs"], map(Tensor.of, np.load(folder / name).values()))) for name in files]
    world, communicator = (
        _join(session, settings["ranks"]) if settings["ranks"] > 1 and settings["runs"] else (None, None)
    )
    plan = session.build(str(folder / "model.onnx"), Recipe(**settings["recipe"]), runs)["plan"]
    if not settings["runs"]:
        return {}
    engine = session.load(plan)
    if communicator:
        engine.contexts[0].set_communicator(communicator.ptr)
    for inputs, profile in zip(runs, settings["profile_of_each_run"]):
        launch = engine.prepare(inputs, profile, settings["outputs"])
        launch.run()
    own = {name: tensor.numpy().astype(np.float64) for name, tensor in launch.outputs().items()}
    engine.close()
    everyone = enumerate(world.allgather(own) if world else [own])
    return {f"{name}@rank{rank}" if rank else name: array for rank, own in everyone for name, array in own.items()}


def _join(session: Session, ranks: int) -> tuple[Any, Any]:
    """The MPI and NCCL communicators."""
    import nccl.core
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.size != ranks:
        sys.exit(f"Start this with mpiexec -n {ranks}.")
    machine = world.Split_type(MPI.COMM_TYPE_SHARED)
    gpu = cuda.Gpu(machine.rank % cuda.gpu_count())
    gpu.use()
    session.choose(gpu)
    for name, value in nccl_settings(world.rank, world.allgather(gpu.uuid), one_machine=machine.size == ranks).items():
        os.environ.setdefault(name, value)
    identifier = nccl.core.UniqueId.from_bytes(world.bcast(None if world.rank else bytes(nccl.core.get_unique_id())))
    return world, nccl.core.Communicator.init(ranks, world.rank, identifier)


def nccl_settings(rank: int, gpus: list[str], *, one_machine: bool) -> dict[str, str]:
    """`gpus` has each rank's. NCCL lets ranks share one only if it takes them for different machines."""
    settings = {"NCCL_RUNTIME_CONNECT": "0", "NCCL_GRAPH_REGISTER": "0"}
    if len(set(gpus)) < len(gpus):
        settings["NCCL_HOSTID"] = f"rank{rank}"
        if one_machine:
            settings.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return settings


def _compare(folder: Path, settings: dict[str, Any], outputs: dict[str, np.ndarray]) -> int:
    wrong = False
    expected = np.load(folder / "expected.npz").values() if settings["limits"] else ()
    for (name, limit), wanted in zip(settings["limits"].items(), expected):
        if limit is None:  # this output was right
            continue
        if outputs[name].shape != wanted.shape:
            print(f"{name} has shape {outputs[name].shape}, expected {wanted.shape}")
            wrong = True
            continue
        close = np.isclose(outputs[name], wanted, rtol=0, atol=limit, equal_nan=True)
        print(f"{name}: {np.count_nonzero(~close)} of {close.size} elements are off by more than {limit:.3g}")
        wrong |= not close.all()
    print("FAILED" if wrong else "passed")
    return int(wrong)
