"""What an engine did, with no opinion.

A recording is a sequence of these entries. It streams: each entry is judged, and freed, before the next is made. It
begins with `Started`, unless the build fails, and one that is whole ends with `Ended`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtconform.model.arithmetic import Arithmetic
from trtconform.model.result import Build, Error
from trtconform.model.samples import Step

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class KernelTrace:
    """What one kernel of an engine did in one run."""

    name: str
    nodes: Sequence[str]
    """The names of the ONNX nodes that it has a part in, as far as the engine says."""
    tensors: Arrays
    """Those that it wrote, by the engine's own names."""


@dataclass(frozen=True)
class Trace:
    """One run of a debug engine."""

    outputs: Arrays
    kernels: Sequence[KernelTrace] = ()
    """In the order in which they ran."""
    named: Arrays | None = None
    """Where the engine knows its tensors by their names in the graph. `kernels` then only say who wrote them."""
    layers: str = "{}"
    """What TensorRT's inspector says of the debug engine."""


@dataclass(frozen=True)
class DebugRun:
    """What this rank's debug engine did on the inputs of a run."""

    trace: Trace | None = None
    obstacle: str = ""
    """Why there is no trace."""
    same_outputs: bool = True
    """Whether its outputs have the bits of the engine's own."""
    own_kernels: Sequence[str] = ()
    """Its kernels that the engine lacks, or has with another tactic."""
    other_kernels: Sequence[str] = ()
    """The same for the engine's."""


@dataclass(frozen=True)
class Started:
    """The engine is ready to run."""

    backend: str
    arithmetic: Arithmetic
    build: Build | None = None
    """None for a plan or outputs that were made elsewhere."""
    notes: Sequence[str] = ()
    layers: str = "{}"
    """What TensorRT's inspector says of it."""
    calibration_cache: str = ""
    """The scales that TensorRT's calibration gave it."""
    may_be_stripped: bool = False
    """For a plan from elsewhere: it can be refitted, and TensorRT does not say whether it has its weights."""


@dataclass(frozen=True)
class Run:
    """The outputs of one step."""

    position: int
    """That of the step."""
    outputs: Arrays
    debug: DebugRun | None = None
    relative_error: float = 0.0
    """What the format of a file has added to outputs that were made elsewhere."""


@dataclass(frozen=True)
class Token:
    """The outputs of a decoder's prefill, or of one token after it."""

    position: int
    """That of the step whose sample is decoded."""
    number: int
    """0 for the prefill."""
    outputs: Arrays
    seconds: float
    debug: DebugRun | None = None


@dataclass(frozen=True)
class ExampleRun:
    """The outputs of one sample of a dataset."""

    name: str
    inputs: Arrays
    label: Any
    outputs: Arrays


@dataclass(frozen=True)
class StreamEnded:
    """The dataset's last sample has run."""

    timing: Mapping[str, Any]
    """The rounds of the case's first step."""
    layers: str
    """What TensorRT's inspector says of the engine."""
    debug: Callable[[Step, Arrays], DebugRun] | None = None
    """Runs a sample through the debug engine, while this is the last entry. Only the judge knows the worst ones."""


@dataclass(frozen=True)
class ChangedRun:
    """A run in a stage of the engine's life, whose bits are not those of the engine's first answers."""

    stage: str
    position: int
    outputs: Arrays
    first: Arrays
    deterministic: bool
    """Whether the same plan ran, and that repeats its bits when it is left alone."""


@dataclass(frozen=True)
class StageEnded:
    """A stage of the engine's life is over."""

    stage: str
    runs: int
    obstacle: str = ""
    """Why it could not be run."""


@dataclass(frozen=True)
class Ended:
    """The engine has done all that it was to do, or has failed with `error` in the step at `position`."""

    error: Error | None = None
    position: int = 0


Entry = Started | Run | Token | ExampleRun | StreamEnded | ChangedRun | StageEnded | Ended
Recording = Iterable[Entry]
