"""Building TensorRT plans, through the cache. With TensorRT-RTX this needs no GPU."""

import dataclasses
import hashlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtconform._util.cache import Cache, digest_of
from trtconform.backends import machine, sessions
from trtconform.backends.base import BuildOptions, Plan
from trtconform.backends.plugin_loading import load_in_other_python
from trtconform.backends.tensorrt import timing_file
from trtconform.backends.tensorrt.building import build, build_apart
from trtconform.backends.tensorrt.parsing import network_of
from trtconform.backends.tensorrt.recipes import recipe_for
from trtconform.errors import InputError, Unavailable
from trtconform.graph.fingerprint import fingerprint
from trtconform.model.precision import Precision
from trtconform.parallel.collectives import collectives
from trtconform.plugins import catalog
from trtconform.plugins.plugin import IN_ENGINE
from trtconform.target import plan_files, tf32
from trtconform.target.release import Release

_RECIPE = 3
"""Raise this when the same graph and options come to be built differently."""


class TensorRTBuilder:
    """With `cut_at_plugins`, plugins run between engines even where TensorRT could build them in."""

    def __init__(self, cache: Cache | None = None, *, cut_at_plugins: bool = False) -> None:
        facts = sessions.session().facts()
        self.release = Release(facts["module"], facts["version"])
        self.cache = cache or Cache()
        self.device = 0
        self.shares_its_gpu = timing_file.is_gpu_busy()
        self._cut_at_plugins = cut_at_plugins

    def identity(self) -> Mapping[str, Any]:
        return {
            "tensorrt": str(self.release),
            "gpu": dataclasses.asdict(machine.gpus()[self.device]) if machine.gpus() else None,
            "driver": machine.driver_version(),
            "tf32": tf32.enabled(),
        }

    def why_no_debug_engine(self, model: ir.Model) -> str | None:
        """Why a plan of this graph cannot hand over the tensors between its kernels, or None if it can."""
        if network_of(model):
            return "a network definition has no ONNX nodes to compute its kernels from"
        if self._cuts_at(_plugin_nodes(model)):
            return "the graph is cut at its plugins into several engines"
        return None

    def _cuts_at(self, plugins: list[ir.Node]) -> bool:
        if not plugins or sessions.other_python():
            return False
        from trtconform.backends.tensorrt.plugins import registry

        return self._cut_at_plugins or registry.cannot_be_built(plugins)

    def compile(self, model: ir.Model, options: BuildOptions) -> Plan:
        tf32.require(options.precision)
        if options.settings.allows_tf32 and options.precision == Precision.FP32:
            raise InputError("the builder flag TF32 is the precision tf32. Use that, and drop the flag.")
        if sessions.other_python() and any(collective.ranks > 1 for collective in collectives(model)):
            raise Unavailable("collectives need TensorRT in this Python. Drop --tensorrt-python, or run on one rank")
        if network_of(model):  # its definition may depend on anything
            return self._build(model, options)
        nodes = _plugin_nodes(model)
        if self._cuts_at(nodes):
            from trtconform.backends.tensorrt.partitioning import build_partitioned

            return build_partitioned(model, options, self.compile)
        how = dict.fromkeys((node.op_type for node in nodes), IN_ENGINE)
        if options.anew or (plugins := _plugin_versions(model)) is None:
            return dataclasses.replace(self._build(model, options), plugins=how)
        key = {
            "version": _RECIPE,
            "graph": fingerprint(model, quick=True),
            "nodes": [node.name for node in model.graph],  # the plan names them
            "recipe": dataclasses.asdict(recipe_for(model, options)),
            "calibration": [sample.digest for sample in options.calibration or ()],
            "plugins": plugins,
            **self.identity(),
        }
        make = build_apart if options.apart and not nodes else self._build
        entry = self.cache.fetch(key, lambda: _with_its_scales(make(model, options)))
        metadata, data = plan_files.split(entry.data)
        name = digest_of(key) if self.cache.limit else ""
        return Plan(data, entry.origin, how, name, calibration_cache=metadata.get("calibration_cache", ""))

    def _build(self, model: ir.Model, options: BuildOptions) -> Plan:
        return build(model, options, keeps_timings=not self.shares_its_gpu)


def _with_its_scales(plan: Plan) -> memoryview:
    if not plan.calibration_cache:
        return plan.data
    return memoryview(plan_files.joined({"calibration_cache": plan.calibration_cache}, plan.data))


def _plugin_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes that are plugins, once their creators are registered."""
    candidates = catalog.candidates(model)
    if candidates and not sessions.other_python():
        from trtconform.backends.tensorrt.plugins import registry

        return registry.plugin_nodes(model)
    for plugin in filter(None, map(catalog.find, candidates)):
        if plugin.creator is not None:
            load_in_other_python(plugin.creator)
    return candidates


def _plugin_versions(model: ir.Model) -> list[list[str]] | None:
    """The graph's plugins with a hash of their source, or None if some plugin's code cannot be identified."""
    nodes = _plugin_nodes(model)
    if not nodes or sessions.other_python():
        return None if nodes else []
    from trtconform.backends.tensorrt.plugins import registry

    found = []
    for identity in sorted(set(map(registry.identity_of, nodes))):
        try:
            folder = Path(inspect.getsourcefile(type(registry.find(identity))) or "").resolve(strict=True).parent
        except (OSError, TypeError):
            return None
        # The plugin's class, which decides what goes into the plan, is often in a file beside its creator's.
        source = b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")) if path.is_file())
        found.append([*identity, hashlib.sha256(source).hexdigest()])
    return found
