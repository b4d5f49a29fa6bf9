"""Building TensorRT plans, through the cache. With TensorRT-RTX this needs no GPU."""

import dataclasses
import hashlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtconform._util.cache import Cache
from trtconform.backends import machine, tf32
from trtconform.backends.base import BuildOptions, Plan
from trtconform.backends.tensorrt import compat
from trtconform.backends.tensorrt.building import build, build_apart, network_of
from trtconform.backends.tensorrt.log import LOG
from trtconform.backends.tensorrt.partitioning import build_partitioned
from trtconform.backends.tensorrt.plugins import registry
from trtconform.graph.fingerprint import fingerprint
from trtconform.plugins.plugin import IN_ENGINE

_RECIPE = 2
"""Raise this when the same graph and options come to be built differently."""


class TensorRTBuilder:
    """With `cut_at_plugins`, plugins run between engines even where TensorRT could build them in."""

    def __init__(self, cache: Cache | None = None, *, cut_at_plugins: bool = False) -> None:
        self.cache = cache or Cache()
        self.device = 0
        self.cut_at_plugins = cut_at_plugins or not compat.BUILDS_PLUGINS
        compat.register_standard_plugins(LOG)

    def identity(self) -> Mapping[str, Any]:
        return {
            "tensorrt": f"{compat.NAME} {compat.VERSION}",
            "gpu": dataclasses.asdict(machine.gpus()[self.device]) if machine.gpus() else None,
            "driver": machine.driver_version(),
            "tf32": tf32.enabled(),
        }

    def why_no_debug_engine(self, model: ir.Model) -> str | None:
        """Why a plan of this graph cannot hand over the tensors between its kernels, or None if it can."""
        if not hasattr(compat.trt.INetworkDefinition, "mark_unfused_tensors_as_debug_tensors"):
            return f"{compat.NAME} {compat.VERSION} does not hand over the tensors between kernels. Use a later one"
        if network_of(model):
            return "a network definition has no ONNX nodes to compute its kernels from"
        if self._cuts_at(registry.plugin_nodes(model)):
            return "the graph is cut at its plugins into several engines"
        return None

    def _cuts_at(self, plugins: list[ir.Node]) -> bool:
        return bool(plugins) and (self.cut_at_plugins or registry.cannot_be_built(plugins))

    def compile(self, model: ir.Model, options: BuildOptions) -> Plan:
        tf32.require(options.precision)
        if network_of(model):  # its definition may depend on anything
            return Plan(build(model, options))
        nodes = registry.plugin_nodes(model)
        if self._cuts_at(nodes):
            return build_partitioned(model, options, self.compile)
        how = dict.fromkeys((node.op_type for node in nodes), IN_ENGINE)
        if options.anew or (plugins := _plugin_versions(model)) is None:
            return Plan(build(model, options), plugins=how)
        key = {
            "recipe": _RECIPE,
            "graph": fingerprint(model, quick=True),
            "options": dataclasses.asdict(dataclasses.replace(options, apart=False)),
            "plugins": plugins,
            **self.identity(),
        }
        key["nodes"] = [node.name for node in model.graph]  # the plan names them
        make = build_apart if options.apart and not nodes else build
        entry = self.cache.fetch(key, lambda: make(model, options))
        return Plan(entry.data, entry.origin, how)


def _plugin_versions(model: ir.Model) -> list[list[str]] | None:
    """The graph's plugins with a hash of their source, or None if some plugin's code cannot be identified."""
    found = []
    for identity in sorted(set(map(registry.identity_of, registry.plugin_nodes(model)))):
        try:
            folder = Path(inspect.getsourcefile(type(registry.find(identity))) or "").resolve(strict=True).parent
        except (OSError, TypeError):
            return None
        # The plugin's class, which decides what goes into the plan, is often in a file beside its creator's.
        source = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")) if path.is_file())
        found.append([*identity, hashlib.sha256(source).hexdigest()])
    return found
