"""What every backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.errors import RunError, Unavailable
from trtconform.graph.signature import Profile, Signature, ValueRange
from trtconform.model.arithmetic import Arithmetic
from trtconform.model.precision import Precision
from trtconform.model.recording import Trace
from trtconform.model.samples import Sample
from trtconform.model.settings import BuilderSettings
from trtconform.processes.world import World
from trtconform.target.rounds import Stopwatch

GIVEN_PLAN = "given"
"""The origin of a plan that was built elsewhere."""


@dataclass(frozen=True)
class BuildOptions:
    """What a build depends on, besides the graph."""

    precision: Precision
    profiles: Sequence[Profile] = ()
    workspace: int | None = None
    """The most scratch memory that a layer may use, in bytes."""
    name: str = ""
    settings: BuilderSettings = field(default_factory=BuilderSettings)
    values: Mapping[str, ValueRange] = field(default_factory=dict)
    debug: bool = False
    """Whether the engine hands over its inner tensors. Ask `Backend.why_no_debug_engine` first; never time it."""
    debug_outputs: Mapping[str, str] = field(default_factory=dict)
    """For a TensorRT that hands over no inner tensors: the debug engine's further outputs, with their formats."""
    keep_fp32: Sequence[str] = ()
    """For a weakly typed network, whose graph does not say which nodes those are."""
    calibration: Sequence[Sample] | None = None
    """For int8 by TensorRT's own calibration, the samples. A calibration cache among the `settings` goes first."""
    anew: bool = False
    """Whether to build even if the plan cache has the plan."""
    timing_cache: str | None = None
    """The file of TensorRT's timing cache to read and extend, in place of the one that all builds share."""
    apart: bool = False
    """Whether to build in another process. Within one, TensorRT-RTX makes a build wait for any other."""


@dataclass(frozen=True)
class Plan:
    """A built engine as bytes."""

    data: memoryview
    origin: str = "built"
    """``built``, ``cache``, or ``rebuilt`` when the cached one was damaged."""
    plugins: Mapping[str, str] = field(default_factory=dict)
    """By name, how each plugin of the graph runs."""
    key: str = ""
    """Its name in the plan cache, if that keeps it."""
    kernels: Mapping[int, bytes] | None = None
    """What `Engine.kernels` gave for an earlier load. Even with none, its engine has TensorRT-RTX's runtime cache."""
    beside: "Engine | None" = None
    """A loaded engine whose runtime cache its engine shares."""
    calibration_cache: str = ""
    """The scales that TensorRT's calibration gave it."""
    may_be_stripped: bool = False
    """For one from elsewhere: it can be refitted, and TensorRT does not say whether it has its weights."""


class Builder(Protocol):
    """Makes plans from graphs."""

    def identity(self) -> Mapping[str, Any]:
        """Everything besides graph and options that decides what a plan is: versions and hardware."""

    def compile(self, model: ir.Model, options: BuildOptions) -> Plan: ...


class Bindings(Protocol):
    """An engine with its inputs in place."""

    def run(self) -> float:
        """Run once, wait, and return the seconds it took."""

    def stopwatch(self, *, flush_l2: bool = False) -> Stopwatch: ...

    def blank(self) -> None:
        """Forget the outputs, so that one which the next run does not write shows."""

    def outputs(self, on_device: bool) -> dict[str, tensors.Tensor]: ...


class Lifecycle(Protocol):
    """What users do with a loaded plan, besides running it in one context. Each may raise `Unavailable`."""

    def in_turns(self, runs: Sequence[tuple[tensors.Tensors, int]]) -> Iterator[tuple[int, tensors.Tensors]]:
        """Run inputs in their profiles, with a context for each profile. Yields a run's position and outputs."""

    def at_once(self, runs: Sequence[tuple[tensors.Tensors, int]]) -> Iterator[tuple[int, tensors.Tensors]]:
        """The same in several contexts at the same time, each with a thread and a stream of its own."""

    def replayed(self, runs: Sequence[tuple[tensors.Tensors, int]]) -> Iterator[tuple[int, tensors.Tensors]]:
        """The same by replaying CUDA graphs that were captured while the buffers held other data."""

    def stream_weights(self, share: float) -> None:
        """Keep only this share of the streamable weights on the GPU."""

    def refit(self, model: ir.Model) -> None:
        """Give the engine this model's weights."""


class Engine(ABC):
    """A loaded plan, as ``build_engine`` returns it. If its graph has collectives, all ranks must run it together.

    Example:
        >>> outputs = build_engine(case).run({"x": np.ones((2, 32), np.float32)})
    """

    clock: str
    """What `Bindings.run` measures with."""
    placed: frozenset[str] = frozenset()
    """The inputs of which each rank has a part, so that their shapes may differ by rank."""

    def __init__(self, signature: Signature, world: World) -> None:
        self.signature = signature
        self.world = world
        self._closed = False

    def run(self, inputs: tensors.Tensors, *, on_device: bool = False, profile: int = 0) -> dict[str, tensors.Tensor]:
        """The outputs as new NumPy arrays or, with `on_device` on a GPU, as torch tensors that stay there."""
        bindings = self.prepare(inputs, profile=profile)
        bindings.run()
        return bindings.outputs(on_device)

    def prepare(self, inputs: tensors.Tensors, *, profile: int = 0) -> Bindings:
        """Put the inputs in place, in `profile` if it fits them. The result is valid until the next call."""
        if self._closed:
            raise RunError("this engine is closed: it ends with the test that built it. Build it again.")
        kept = {name: value for name, value in inputs.items() if self._stays_on_device(name, value)}
        ports = {name: port for name, port in self.signature.inputs.items() if name not in kept}
        rest = {name: value for name, value in inputs.items() if name not in kept}
        conformed = kept | replace(self.signature, inputs=ports, profiles=()).conform(rest)
        return self._prepare(conformed, self.signature.profile_for(conformed, profile))

    def _stays_on_device(self, name: str, tensor: tensors.Tensor) -> bool:
        """Whether `_prepare` takes this input as it is, with no trip through the host."""
        return False

    def trace(self, inputs: tensors.Tensors, *, profile: int = 0, most_bytes: int = 1 << 40) -> Trace:
        """Run an engine that was built with `debug`. It is a `RunError` if its tensors take more than `most_bytes`."""
        raise RunError("this engine is no debug engine.")

    def layers(self) -> str:
        """What TensorRT's inspector says of it, as JSON."""
        return "{}"

    def kernels(self) -> dict[int, bytes]:
        """By context, the serialized runtime cache, with what TensorRT-RTX has compiled."""
        return {}

    def lifecycle(self) -> Lifecycle:
        """Raises `Unavailable` unless this is one of TensorRT's engines."""
        raise Unavailable("only the tensorrt backend has execution contexts, streams and refitting")

    @abstractmethod
    def _prepare(self, inputs: Mapping[str, np.ndarray], profile: int) -> Bindings: ...

    def close(self) -> None:
        """Free its memory."""
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Backend(Builder, Protocol):
    """A builder that can also run its plans."""

    name: str
    arithmetic: Arithmetic
    """The allowances that its engines get in their error budgets."""

    judges_kernels_by_default: bool
    """Whether models and case files are judged kernel by kernel unless they say otherwise."""

    def why_no_debug_engine(self, model: ir.Model) -> str | None:
        """Why an engine of this graph cannot hand over its inner tensors, or None if it can."""

    def enter(self, world: World) -> bool:
        """Take this rank's device. True if some ranks have to share a GPU."""

    def load(self, plan: Plan, signature: Signature, precision: Precision, world: World) -> Engine:
        """`signature.ranks` is 1 for a graph without collectives, whatever the size of `world`."""

    def open_plan(self, path: Path, model: Signature) -> tuple[Plan, Signature]:
        """A plan that was built elsewhere, with the types and profiles that it was built for, by the model's names."""

    def is_usable(self) -> bool:
        """False once this process can run no more engines, as after some CUDA errors."""

    def connect(self, engine: Engine) -> None:
        """Give an engine what its collectives need. All its ranks call this, once all have loaded theirs."""

    def close(self) -> None: ...
