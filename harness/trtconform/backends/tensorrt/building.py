"""One build of a graph, with no cache of plans."""

import dataclasses
import math
import pickle
from pathlib import Path

import onnx_ir as ir

from trtconform.backends import sessions
from trtconform.backends.base import BuildOptions, Plan
from trtconform.backends.tensorrt import timing_file
from trtconform.backends.tensorrt.parsing import source_of
from trtconform.backends.tensorrt.recipes import recipe_for
from trtconform.backends.tensorrt.types import all_to_target
from trtconform.errors import BuildError
from trtconform.graph.packing import Portable
from trtconform.graph.signature import Signature
from trtconform.processes.executor import Executor, WorkerLost


def build(model: ir.Model, options: BuildOptions, *, keeps_timings: bool = True) -> Plan:
    """Without `keeps_timings`, the shared timing cache is read and not extended."""
    release = sessions.release()
    assert release is not None
    path = None if options.anew else timing_file.shared_file(release)
    if options.timing_cache:
        path = Path(options.timing_cache)
    samples = [all_to_target(Signature.of(model).conform(sample.inputs)) for sample in options.calibration or ()]
    timings = timing_file.read(path) if path else None
    with source_of(model, options.precision) as source:
        built = sessions.session().build(source, recipe_for(model, options), samples, timings)
    if path and built["timings"] is not None and (keeps_timings or options.timing_cache):
        timing_file.extend(path, built["timings"])
    return Plan(memoryview(built["plan"]), calibration_cache=built["calibration_cache"])


def build_apart(model: ir.Model, options: BuildOptions) -> Plan:
    """`build` in a process of its own, which has none of this one's plugins."""
    with Executor() as executor:
        try:
            options = dataclasses.replace(options, apart=False)
            return Plan(memoryview(executor.call(_build_to_send, Portable(model), options, timeout=math.inf)[0]))
        except WorkerLost as lost:
            raise BuildError(f"TensorRT could not build the graph: {lost}", failure=lost.failure) from None


def _build_to_send(model: ir.Model, options: BuildOptions) -> pickle.PickleBuffer:
    return pickle.PickleBuffer(build(model, options).data)
