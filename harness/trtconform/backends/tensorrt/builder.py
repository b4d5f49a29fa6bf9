"""Building TensorRT plans, through the cache. With TensorRT-RTX this needs no GPU."""

import dataclasses
import hashlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from trtconform.backends import machine, tf32
from trtconform.backends.base import BuildOptions, Plan
from trtconform.backends.tensorrt import flavor
from trtconform.backends.tensorrt.flavor import trt
from trtconform.backends.tensorrt.log import LOG
from trtconform.backends.tensorrt.memory import explain
from trtconform.cache import Cache
from trtconform.errors import BuildError
from trtconform.graphs import walk
from trtconform.graphs.collectives import OP_TYPE, collectives
from trtconform.graphs.fingerprint import fingerprint
from trtconform.graphs.signature import Profile
from trtconform.graphs.types import is_standard
from trtconform.precision import Precision

_RECIPE = 1
"""Raise this when the same graph and options come to be built differently."""


class TensorRTBuilder:
    def __init__(self, cache: Cache | None = None) -> None:
        self.cache = cache or Cache()
        self.device = 0
        flavor.register_standard_plugins(LOG)

    def identity(self) -> Mapping[str, Any]:
        return {
            "tensorrt": f"{flavor.NAME} {flavor.VERSION}",
            "gpu": dataclasses.asdict(machine.gpus()[self.device]) if machine.gpus() else None,
            "driver": machine.driver_version(),
            "tf32": tf32.enabled(),
        }

    def compile(self, model: onnx.ModelProto, options: BuildOptions) -> Plan:
        tf32.require(options.precision)
        plugins = _plugin_versions(model)
        if plugins is None:
            return Plan(_build(model, options))
        key = {
            "recipe": _RECIPE,
            "graph": fingerprint(model),
            "options": dataclasses.asdict(options),
            "plugins": plugins,
            **self.identity(),
        }
        entry = self.cache.fetch(key, lambda: _build(model, options))
        return Plan(entry.data, entry.origin)


def _plugin_versions(model: onnx.ModelProto) -> list[list[str]] | None:
    """The graph's plugins with a hash of their source, or None if some plugin's code cannot be identified."""
    names = {node.op_type for node in walk.all_nodes(model.graph) if not is_standard(node)} - {OP_TYPE}
    found = []
    for creator in trt.get_plugin_registry().all_creators if names else ():
        if creator.name in names:
            try:
                source = Path(inspect.getsourcefile(type(creator)) or "").read_bytes()
            except (OSError, TypeError):
                return None
            found.append(
                [creator.name, creator.plugin_version, creator.plugin_namespace, hashlib.sha256(source).hexdigest()]
            )
    return sorted(found)


def _build(model: onnx.ModelProto, options: BuildOptions) -> memoryview:
    LOG.clear()
    try:
        builder = trt.Builder(LOG)
    except TypeError:  # how the bindings report a null pointer
        raise BuildError(explain(f"{flavor.NAME} could not start its builder.")) from None
    network, config = flavor.create_network(builder), builder.create_builder_config()
    if network is None or config is None:
        raise BuildError(explain(f"{flavor.NAME} could not create a network."))
    if any(collective.ranks > 1 for collective in collectives(model)):
        flavor.enable_collectives(config)
    parser = trt.OnnxParser(network, LOG)
    if not parser.parse(model.SerializeToString()):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        lines = dict.fromkeys(f"  node {each.node_name()!r} ({each.node_operator()}): {each.desc()}" for each in errors)
        raise BuildError(explain("\n".join([f"{flavor.NAME}'s parser refused the graph:", *lines])))

    (config.set_flag if options.precision == Precision.TF32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
    for profile in options.profiles:
        _add_profile(builder, config, profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise BuildError(explain(f"{flavor.NAME} could not build the graph."))
    return memoryview(plan).cast("B")


def _add_profile(builder: Any, config: Any, ranges: Profile) -> None:
    profile = builder.create_optimization_profile()
    for name, span in ranges.items():
        try:
            profile.set_shape(name, span.min, span.opt, span.max)
        except (ValueError, RuntimeError) as error:
            raise BuildError(explain(f"{flavor.NAME} refused the range of {name!r}, {span}: {error}")) from None
    if not profile or config.add_optimization_profile(profile) < 0:
        raise BuildError(explain(f"{flavor.NAME} refused the profile {dict(ranges)}."))
