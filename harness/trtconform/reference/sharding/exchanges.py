"""Judging what an engine's collectives delivered, from what its ranks sent."""

import dataclasses
import math

import ml_dtypes
import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.graph import walk
from trtconform.model.kernel_verdict import LayersVerdict, StepVerdict
from trtconform.parallel.collectives import OP_TYPE, Collective
from trtconform.processes.world import World
from trtconform.reference.kernels.fit import percent


def with_collectives(verdict: LayersVerdict, model: ir.Model, seen: tensors.Tensors, world: World) -> LayersVerdict:
    """`verdict` with a step for each collective, after the one that makes its input. All ranks call this.

    `seen` has this rank's inputs, and both ends of each collective of its `model`.
    """
    steps = list(verdict.steps)
    for node in model.graph if world.size > 1 else ():
        if node.op_type == OP_TYPE and (step := _judge(node, seen, world)):
            sent = walk.reads(node)[0]
            after = [position for position, earlier in enumerate(steps, 1) if earlier.tensor == sent.name]
            steps.insert(max(after, default=len(steps) if sent.producer() else 0), step)
    return dataclasses.replace(verdict, steps=tuple(steps)) if verdict.steps else verdict


def _judge(node: ir.Node, seen: tensors.Tensors, world: World) -> StepVerdict | None:
    """Moved values must be exact. A sum or a product may be rounded once for each rank."""
    from trtconform.backends.cpu.exchange import exchange  # starts MPI

    collective = Collective.of(node)
    source = walk.reads(node)[0]
    name = walk.name_of(node.outputs[0])
    sent = seen[walk.name_of(source)] if source.const_value is None else source.const_value.numpy()
    received = tensors.to_host(seen[name])
    sent = tensors.convert(tensors.to_host(sent), received.dtype)  # an input or a weight, as the engine has it
    wide = sent.astype(np.float64 if tensors.is_float(received.dtype) else received.dtype)
    expected = exchange(collective, wide, world.comm).astype(np.float64)
    limits = np.zeros_like(expected)
    if tensors.is_float(received.dtype) and collective.reduction in ("sum", "avg", "prod"):
        facts = ml_dtypes.finfo(received.dtype)
        sizes = exchange(collective, np.abs(wide), world.comm)
        limits = world.size * (float(facts.eps) / 2 * sizes + float(facts.smallest_subnormal))
    if not collective.reaches(world.rank):
        return None

    step = StepVerdict(name, (walk.label(node),), (OP_TYPE,), "passed", usage=0.0, error=0.0, limit=0.0)
    if received.shape != expected.shape:
        problem = f"has the shape {received.shape}, where the {collective} gives {expected.shape}"
        return dataclasses.replace(step, status="wrong", usage=math.inf, problem=problem)
    fits = np.isfinite(tensors.convert(expected, received.dtype).astype(np.float64))  # overflow is the model's fault
    errors = np.nan_to_num(np.abs(received.astype(np.float64)[fits] - expected[fits]), nan=np.inf)
    limits = limits[fits]
    scale = np.linalg.norm(expected[fits]) or 1.0
    with np.errstate(all="ignore"):
        usage = float(np.max(errors / limits, where=errors > 0, initial=0.0))
        error = float(np.linalg.norm(errors) / scale)
    step = dataclasses.replace(step, usage=usage, error=error, limit=float(np.linalg.norm(limits) / scale))
    if usage <= 1:
        return step
    count = np.count_nonzero(errors > limits)
    problem = f"is not the {collective} of what the ranks sent, in {count:,} of {received.size:,} values"
    if math.isfinite(error):
        problem += f". It is {percent(error)} off"
    return dataclasses.replace(step, status="wrong", problem=problem)
