"""One call of TensorRT's builder."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import BuildError, InputError, NeedsGpu
from ..status import Status
from . import compat, cuda, plugins, timing_cache, weak_typing
from .compat import NAME, RELEASE, trt
from .formats import Format
from .inspector import Port
from .log import LOG, OUT_OF_MEMORY
from .plan_files import as_parsed
from .recipe import Recipe
from .tensors import Tensor

_INTERNAL = re.compile(r"Internal Error|Myelin|Cuda Runtime|Could not find any implementation", re.IGNORECASE)
_REFUSAL = re.compile(r"not supported|unsupported|does not support", re.IGNORECASE)
_SKIPPED_TACTIC = re.compile(r"Skipping tactic|UNSUPPORTED_STATE")
_FORMATS_OF_OUTPUTS = {"FLOAT": ("CHW32", "HWC"), "HALF": ("CHW2", "CHW4", "HWC8", "HWC16", "DHWC8", "CDHW32")}
"""By type, those besides LINEAR."""
_SAID_BY_THE_PARSER = re.compile(
    r"While parsing node number|--- (Begin|End) node ---|ERROR: \S+ In function|cudaError 35"
)
"""The log repeats the parser's errors. With no GPU, it also says that there is no driver."""
_OPERATOR = re.compile(r"While parsing node number \d+ \[(\w+)")


class Draft:
    """A graph as TensorRT's network, with all that has to live as long as that does."""

    def __init__(self, recipe: Recipe) -> None:
        LOG.clear()
        try:
            self.builder = trt.Builder(LOG)
        except TypeError:  # how the bindings report a null pointer
            raise BuildError(LOG.explain(f"{NAME} could not start its builder."), failure=Status.BUILD_ERROR) from None
        self.network = compat.create_network(self.builder, weakly_typed=recipe.weakly_typed)
        self.config = self.builder.create_builder_config()
        if self.network is None or self.config is None:
            raise BuildError(LOG.explain(f"{NAME} could not create a network."))
        if recipe.collectives:
            compat.require_collectives(recipe.collectives)
            compat.enable_preview(self.config, "MULTIDEVICE")
        if recipe.has_plugins:
            compat.enable_preview(self.config, "ALIASED_PLUGIN_IO")  # or a plugin's aliased inputs are ignored
        self.parser = trt.OnnxParser(self.network, LOG)
        self.kept: list[object] = []
        """What the network points to, such as weights."""
        self._has_plugins = recipe.has_plugins

    def fill(self, source: bytes | str | Callable[[Draft], bool]) -> bool:
        """Add the layers of an ONNX model, or of its file. A function does that itself. False if it was refused."""
        if callable(source):
            return source(self)
        return bool(self.parser.parse_from_file(source) if isinstance(source, str) else self.parser.parse(source))

    def refusals(self) -> list[tuple[str, str, str]]:
        """The parser's errors, each with the node and its operator. TensorRT 8 names the operator only in its log."""
        errors = [self.parser.get_error(index) for index in range(self.parser.num_errors)]
        if hasattr(trt.ParserError, "node_name"):
            return [(repr(error.node_name()), error.node_operator(), error.desc()) for error in errors]
        logged = _OPERATOR.search("\n".join(LOG.errors))
        return [(f"number {error.node()}", logged[1] if logged else "", error.desc()) for error in errors]

    def require_filled(self, source: bytes | str | Callable[[Draft], bool]) -> None:
        """As `fill`, with a `BuildError` for a refusal."""
        if self.fill(source):
            return
        nodes: dict[tuple[str, str], dict[str, None]] = {}
        for node, operator, why in self.refusals():
            nodes.setdefault((operator, why.partition("\n")[0]), {})[node] = None
        lines = [
            f"  node {first} ({operator}): {why}" + (f" ({len(others):,} more like it)" if others else "")
            for (operator, why), (first, *others) in nodes.items()
        ]
        if lines:
            LOG.drop(_SAID_BY_THE_PARSER)
        hints = []
        if self._has_plugins:
            hints.append(f"If a node is a plugin, load its module or library. {plugins.listing()}")
        elif any("plugin registry" in line for line in lines):
            hints.append(f"This {NAME} lacks the plugin that its parser needs there. End the graph before that node.")
        elif any("Plugin not found" in line for line in lines):
            hints.append(f"{RELEASE} does not have that operator. Export the model in an earlier opset, such as 16.")
        raise BuildError(LOG.explain("\n".join([f"{NAME}'s parser refused the graph:", *lines, *hints])))


def build(
    source: bytes | str | Callable[[Draft], bool],
    recipe: Recipe,
    gpu: cuda.Gpu | None,
    samples: Sequence[Mapping[str, Tensor]] = (),
    timings: bytes | None = None,
) -> dict[str, Any]:
    """The ``plan`` of a graph, the ``timings`` with those of this build added, and any ``calibration_cache``."""
    RELEASE.require_typing(weak=recipe.weakly_typed)
    RELEASE.require_precision(recipe.precision, gpu.capability if gpu else None)
    if gpu:
        gpu.use()
    draft = Draft(recipe)
    draft.require_filled(source)
    draft.network.name = recipe.name or draft.network.name
    _configure(draft.config, recipe)
    parsed = [draft.network.get_input(index).name for index in range(draft.network.num_inputs)]
    samples = [as_parsed(sample, parsed) for sample in samples]
    _add_profiles(draft, recipe, parsed)
    if recipe.debug:
        _show_inner_tensors(draft.network, recipe)
    weak_typing.keep_in_fp32(draft.network, draft.config, recipe.in_fp32)
    calibrator = None
    if recipe.calibrates and gpu:
        calibrator = weak_typing.calibrate(draft.builder, draft.network, draft.config, gpu, recipe, samples)
    cache = None if timings is None else timing_cache.attach(draft.config, timings)
    LOG.clear()
    plan = draft.builder.build_serialized_network(draft.network, draft.config)
    if plan is None and gpu is None and LOG.mentions("CUDA_SUCCESS"):
        raise NeedsGpu(f"{NAME} needs a GPU to build this graph with these settings")
    if plan is None:
        messages = [message for _, message in LOG.recent]
        raise BuildError(LOG.explain(f"{NAME} could not build the graph."), failure=failure_of(messages))
    if calibrator and calibrator.problem:
        raise calibrator.problem
    return {
        "plan": memoryview(plan).cast("B"),
        "timings": None if cache is None else bytes(cache.serialize()),
        "calibration_cache": calibrator.cache if calibrator else "",
    }


def failure_of(messages: Sequence[str]) -> Status:
    """Whether a build with these warnings and errors was refused, or broke.

    A tactic that needs too much memory is logged as UNSUPPORTED_STATE, which says nothing of the graph.
    """
    if any(OUT_OF_MEMORY.search(message) for message in messages):
        return Status.BUILD_ERROR
    text = "\n".join(message for message in messages if not _SKIPPED_TACTIC.search(message))
    return Status.BUILD_ERROR if _INTERNAL.search(text) and not _REFUSAL.search(text) else Status.UNSUPPORTED


def _configure(config: Any, recipe: Recipe) -> None:
    config.clear_flag(trt.BuilderFlag.TF32)
    for name in recipe.flags:
        config.set_flag(_member(trt.BuilderFlag, name, "builder flag"))
    if recipe.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, recipe.workspace)
    numbers = {"builder_optimization_level": recipe.optimization_level, "max_aux_streams": recipe.max_aux_streams}
    for name, value in numbers.items():
        if value is not None and not hasattr(config, name):
            raise InputError(f"{RELEASE} has no {name}. Drop that setting, or use TensorRT 8.6 or later.")
        if value is not None:
            setattr(config, name, value)
    changes = recipe.tactic_sources
    if changes is None:  # TensorRT itself leaves cuDNN out from 8.6 on
        changes = () if RELEASE.is_rtx or RELEASE.number >= (8, 6) else ("-CUDNN",)
    for change in changes:
        bit = 1 << int(_member(trt.TacticSource, change[1:], "tactic source"))
        sources = config.get_tactic_sources()
        config.set_tactic_sources(sources | bit if change[0] == "+" else sources & ~bit)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # so that each kernel names its nodes and tensors


def _member(enumeration: Any, name: str, what: str) -> Any:
    members = enumeration.__members__
    if name.upper() not in members:
        raise InputError(f"{NAME} has no {what} {name!r} to set. It has: {', '.join(members)}.")
    return members[name.upper()]


def _add_profiles(draft: Draft, recipe: Recipe, parsed: Sequence[str]) -> None:
    values = as_parsed(recipe.values, parsed)
    inputs = map(draft.network.get_input, range(draft.network.num_inputs))
    shapes = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
    for name in shapes:
        if name not in values:
            raise InputError(f"input {name!r} is a shape, so building needs its values. Give the case samples.")
    for ranges in recipe.profiles or ([{}] if shapes else []):
        profile = draft.builder.create_optimization_profile()
        for name in shapes:
            profile.set_shape_input(name, *values[name])
        for name, span in as_parsed(ranges, parsed).items():
            try:
                profile.set_shape(name, *span)
            except (ValueError, RuntimeError) as error:
                raise BuildError(LOG.explain(f"{NAME} refused the range of {name!r}, {span}: {error}")) from None
        if not profile or draft.config.add_optimization_profile(profile) < 0:
            raise BuildError(LOG.explain(f"{NAME} refused the profile {dict(ranges)}."))


def _show_inner_tensors(network: Any, recipe: Recipe) -> None:
    if not recipe.debug_outputs:
        if not network.mark_unfused_tensors_as_debug_tensors():
            raise BuildError(LOG.explain(f"{NAME} would not mark the tensors between its kernels."))
        return
    for layer in map(network.get_layer, range(network.num_layers)):
        for tensor in map(layer.get_output, range(layer.num_outputs)):
            if tensor.name in recipe.debug_outputs and not tensor.is_network_output:
                network.mark_output(tensor)
                _as_in_the_engine(tensor, Port(tensor.name, recipe.debug_outputs[tensor.name]), recipe)


def _as_in_the_engine(output: Any, port: Port, recipe: Recipe) -> None:
    """An output in fp32 and LINEAR would cost a copy, and the builder would choose other tactics to save that."""
    if recipe.weakly_typed and port.precision in ("fp16", "bf16") and port.precision.upper() in recipe.flags:
        output.dtype = trt.float16 if port.precision == "fp16" else trt.bfloat16
    layout = Format.described_as(port.description)
    if layout and layout.name in _FORMATS_OF_OUTPUTS.get(output.dtype.name, ()):
        output.allowed_formats = 1 << int(trt.TensorFormat.__members__[layout.name])
