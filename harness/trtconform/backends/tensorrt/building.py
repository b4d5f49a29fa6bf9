"""One call of TensorRT's builder."""

import math
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtconform.backends import machine
from trtconform.backends.base import BuildOptions
from trtconform.backends.tensorrt import compat, timing_cache
from trtconform.backends.tensorrt.compat import trt
from trtconform.backends.tensorrt.definition import define
from trtconform.backends.tensorrt.heartbeat import Heartbeat
from trtconform.backends.tensorrt.log import LOG
from trtconform.backends.tensorrt.memory import explain
from trtconform.backends.tensorrt.parsing import parse
from trtconform.backends.tensorrt.plugins import registry
from trtconform.errors import BuildError, InputError, NeedsGpu
from trtconform.graph.packing import Portable
from trtconform.graph.signature import Profile, ValueRange
from trtconform.model.precision import Precision
from trtconform.model.settings import BuilderSettings
from trtconform.parallel.collectives import collectives
from trtconform.plugins import catalog
from trtconform.plugins.network import Network
from trtconform.processes.executor import Executor, WorkerLost
from trtconform.status import Status

_INTERNAL = re.compile(r"Internal Error|Myelin|Cuda Runtime|Could not find any implementation", re.IGNORECASE)
_REFUSAL = re.compile(r"not supported|unsupported|does not support", re.IGNORECASE)


def network_of(model: ir.Model) -> Network | None:
    """The definition that `model` stands for, if it is no real ONNX graph."""
    found = catalog.find(model.graph[0]) if len(model.graph) == 1 else None
    return found if isinstance(found, Network) else None


class Draft:
    """A graph as TensorRT's network, with all that has to live as long as that does."""

    def __init__(self, model: ir.Model, precision: Precision) -> None:
        LOG.clear()
        try:
            self.builder = trt.Builder(LOG)
        except TypeError:  # how the bindings report a null pointer
            raise BuildError(explain(f"{compat.NAME} could not start its builder.")) from None
        self.network = compat.create_network(self.builder)
        self.config = self.builder.create_builder_config()
        if self.network is None or self.config is None:
            raise BuildError(explain(f"{compat.NAME} could not create a network."))
        if operations := [collective.operation for collective in collectives(model) if collective.ranks > 1]:
            compat.require_collectives(operations)
            compat.enable_collectives(self.config)
        network = network_of(model)
        self._weights = define(network, model, self.network, precision) if network else self._parse(model)

    def _parse(self, model: ir.Model) -> Any:
        if plugins := catalog.candidates(model):
            compat.prepare_for_plugins()
            compat.enable_aliasing(self.config)
        parser = trt.OnnxParser(self.network, LOG)
        parsed, weights = parse(parser, model)
        if parsed:
            return parser, weights
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        lines = dict.fromkeys(f"  node {each.node_name()!r} ({each.node_operator()}): {each.desc()}" for each in errors)
        hint = [f"If a node is a plugin, load its module or library. {registry.listing()}"] if plugins else []
        if not plugins and any("plugin registry" in line for line in lines):
            hint = [f"This {compat.NAME} lacks the plugin that its parser needs there. End the graph before that node."]
        raise BuildError(explain("\n".join([f"{compat.NAME}'s parser refused the graph:", *lines, *hint])))


def build(model: ir.Model, options: BuildOptions) -> memoryview:
    """The plan of a graph, with no cache."""
    draft = Draft(model, options.precision)
    config = draft.config
    draft.network.name = options.name or draft.network.name
    (config.set_flag if options.precision == Precision.TF32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
    _apply(options.settings, config)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # so that each kernel names its ONNX nodes
    if options.debug and not draft.network.mark_unfused_tensors_as_debug_tensors():
        raise BuildError(explain(f"{compat.NAME} would not mark the tensors between its kernels."))
    inputs = map(draft.network.get_input, range(draft.network.num_inputs))
    shapes = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
    if unknown := [name for name in shapes if name not in options.values]:
        raise InputError(f"input {unknown[0]!r} is a shape, so building needs its values. Give the case samples.")
    for profile in options.profiles or ([{}] if shapes else []):
        _add_profile(draft, profile, {name: options.values[name] for name in shapes})
    heartbeat = Heartbeat()
    if compat.TIMES_TACTICS:
        config.progress_monitor = heartbeat
    with timing_cache.attached(config, _timing_cache_file(options)):
        plan = draft.builder.build_serialized_network(draft.network, config)
    if plan is None and not machine.gpus() and "CUDA_SUCCESS" in LOG.explain(""):
        raise NeedsGpu(f"{compat.NAME} needs a GPU to build this graph with these settings")
    if plan is None:
        text = explain(f"{compat.NAME} could not build the graph.")
        raise BuildError(
            text, failure=Status.BUILD_ERROR if _INTERNAL.search(text) and not _REFUSAL.search(text) else None
        )
    return memoryview(plan).cast("B")


def build_apart(model: ir.Model, options: BuildOptions) -> memoryview:
    """`build` in a process of its own, which has none of this one's plugins."""
    with Executor() as executor:
        try:
            return memoryview(executor.call(_build_to_send, Portable(model), options, timeout=math.inf)[0])
        except WorkerLost as lost:
            raise BuildError(f"{compat.NAME} could not build the graph: {lost}", failure=lost.failure) from None


def _build_to_send(model: ir.Model, options: BuildOptions) -> pickle.PickleBuffer:
    return pickle.PickleBuffer(build(model, options))


def _timing_cache_file(options: BuildOptions) -> Path | None:
    if options.timing_cache:
        return Path(options.timing_cache)
    return None if options.anew else timing_cache.shared_file()


def _apply(settings: BuilderSettings, config: Any) -> None:
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level
    if settings.max_aux_streams is not None:
        config.max_aux_streams = settings.max_aux_streams
    flags = {name: flag for name, flag in trt.BuilderFlag.__members__.items() if name != "TF32"}
    for name in settings.flags:
        if name.upper() not in flags:
            raise InputError(f"{compat.NAME} has no builder flag {name!r} to set. It has: {', '.join(flags)}.")
        config.set_flag(flags[name.upper()])


def _add_profile(draft: Draft, ranges: Profile, values: Mapping[str, ValueRange]) -> None:
    profile = draft.builder.create_optimization_profile()
    for name, span_of_values in values.items():
        profile.set_shape_input(name, *span_of_values)
    for name, span in ranges.items():
        try:
            profile.set_shape(name, span.min, span.opt, span.max)
        except (ValueError, RuntimeError) as error:
            raise BuildError(explain(f"{compat.NAME} refused the range of {name!r}, {span}: {error}")) from None
    if not profile or draft.config.add_optimization_profile(profile) < 0:
        raise BuildError(explain(f"{compat.NAME} refused the profile {dict(ranges)}."))
