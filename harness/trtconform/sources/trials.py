"""Trying samples in a model in fp32, and in its source if it has one.

A small one is run in ONNX Runtime. A large one gets a dry run, in which only sizes and indices are computed.
"""

import contextlib
import functools
import math
import re
import resource
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from trtconform._util import resources, tensors
from trtconform.backends.base import Engine
from trtconform.backends.cpu.backend import open_engine
from trtconform.errors import BuildError, InputError, RunError
from trtconform.graph.input_axes import Sizes
from trtconform.graph.signature import Shape, Signature
from trtconform.model.precision import Precision
from trtconform.model.samples import GIVEN, Sample, Step
from trtconform.prepare.conversion import widened
from trtconform.prepare.sharding import unrolled
from trtconform.reference.oracle.dry_run import MetaTensor
from trtconform.reference.shape_probe import has_pools, probe
from trtconform.reference.shape_trial import ShapeTrial, describe_shapes, refusal_in
from trtconform.reference.source_model import source_of
from trtconform.sources import memory
from trtconform.sources.generating import ASK
from trtconform.sources.loaded_model import LoadedModel
from trtconform.sources.randomness import random_nodes, require_no_effect
from trtconform.sources.size_search import Outcome
from trtconform.sources.spec import OPTIONAL

_SET_SIZES = f"Set sizes with --shape or [[profiles]]. {ASK}"
_MOST_SEARCHED_VALUES = 1 << 25


class _OutOfMemory(InputError):
    """A sample needs more memory than there is."""


class _Model:
    """One graph, with both ways to try it."""

    def __init__(self, graph: ir.Model, name: str) -> None:
        self.graph = graph
        self._name = name
        self._dry = ShapeTrial(graph)
        self._is_random = bool(random_nodes(graph))
        self._has_pools = has_pools(graph)

    @functools.cached_property
    def engine(self) -> Engine:
        try:
            with _memory_limit():
                return open_engine(self.graph, Precision.FP32)
        except BuildError as error:
            raise InputError(f"{self._name} cannot be judged: {error}") from None

    def is_run(self, shapes: Mapping[str, Shape]) -> bool:
        return self._is_random or memory.is_small(self.graph, shapes)

    def problem(self, step: Step, filled: set[str], *, in_runtime: bool) -> str | None:
        """What is wrong with a step, if anything. The outputs that it gives values are added to `filled`."""
        inputs = step.sample.inputs
        given = step.kind == GIVEN
        kind = "inputs" if given else "generated inputs"
        what = f"the {kind} {step.sample.name!r}, of shapes {describe_shapes(inputs)}"
        trial = self.engine if in_runtime else self._dry
        try:
            with _memory_limit() if in_runtime else contextlib.nullcontext():
                outputs = trial.run(inputs)
        except InputError as error:
            return str(error)
        except (RunError, BuildError, MemoryError) as error:
            if isinstance(error, MemoryError) or re.search("bad_alloc|Failed to allocate", str(error)):
                raise _OutOfMemory(f"{what}, need more memory than there is. Use smaller shapes.") from None
            return f"the model cannot run {what}: {refusal_in(error)}. {'Correct them.' if given else _SET_SIZES}"
        if step.kind == "smallest" and self._has_pools and (misfit := probe(self.graph, inputs).misfit):
            return f"the model cannot run {what}: {misfit}. {_SET_SIZES}"
        filled.update(name for name, output in outputs.items() if output.size)
        for name, output in outputs.items():
            has_floats = not isinstance(output, MetaTensor) and tensors.is_float(output.dtype) and output.size
            if has_floats and (np.all if given else np.any)(np.isnan(output)):
                return f"even in fp32, output {name!r} is NaN for {what}. {'Correct them.' if given else ASK}"
        return None


class Trials:
    """Tries the candidates for one model. A sample that its source runs is kept: if the model does not, it fails."""

    def __init__(self, loaded: LoadedModel) -> None:
        source = source_of(loaded.files)
        self._ours = _Model(unrolled(widened(loaded.files, Precision.FP32)).graph, loaded.spec.model)
        self._theirs = source and _Model(source.case.graph, loaded.spec.model)
        self._against = loaded.spec.against
        self._owes_shapes = not loaded.sharded

    def of(self, candidate: LoadedModel) -> tuple[str | None, list[Step]]:
        """Why its samples cannot be judged, if they cannot; and the optional ones that the model does not run."""
        try:
            samples = [step.sample.inputs for step in candidate.steps]
        except InputError as error:
            return str(error), []
        largest = max(samples, key=lambda inputs: sum(map(np.size, inputs.values())))
        all_are_run = self._ours.is_run(tensors.shapes(largest))
        filled: set[str] = set()
        refused = []
        for step in dict.fromkeys(candidate.steps):
            problem = self._problem(step, filled, all_are_run or self._ours.is_run(tensors.shapes(step.sample.inputs)))
            if problem and step.kind not in OPTIONAL:
                return problem, []
            if problem:
                refused.append(step)
        if empty := Signature.of(self._ours.graph).outputs.keys() - filled:
            return f"output {min(empty)!r} is empty for every sample, so nothing could be judged. {ASK}", []
        if all_are_run:
            kinds = {step.kind for step in refused}
            steps = [step for step in candidate.steps if step.kind not in kinds]
            require_no_effect(self._ours.graph, self._ours.engine, steps)
        return None, refused

    def at(self, candidate: LoadedModel, sizes: Sizes) -> Outcome:
        """How a sample of these sizes fares."""
        shapes = candidate.axes.shapes(sizes)
        if sum(map(math.prod, shapes.values())) > _MOST_SEARCHED_VALUES:
            return Outcome(f"the shapes {shapes} are too large to try. {_SET_SIZES}", -1)
        try:
            inputs = candidate.generator.inputs(shapes)
        except InputError as error:
            return Outcome(str(error), -1)
        step = Step(Sample("nearest", inputs), kind="nearest")
        try:
            problem = self._problem(step, set(), self._ours.is_run(shapes))
        except _OutOfMemory as error:
            return Outcome(str(error), -1)
        deciding = self._theirs if self._theirs and self._owes_shapes else self._ours
        if not (problem or has_pools(deciding.graph)):
            return Outcome()
        reached = probe(deciding.graph, inputs)
        if reached.misfit:
            problem = f"the model cannot run the shapes {describe_shapes(inputs)}: {reached.misfit}. {_SET_SIZES}"
        return Outcome(problem, reached.position, reached.numbers)

    def _problem(self, step: Step, filled: set[str], in_runtime: bool) -> str | None:
        problem = self._ours.problem(step, filled, in_runtime=in_runtime)
        if self._theirs and (problem is None or self._owes_shapes):
            theirs = self._theirs.problem(step, filled if problem else set(), in_runtime=in_runtime)
            return theirs and (problem or f"{self._against}: {theirs}")
        return problem


@contextlib.contextmanager
def _memory_limit() -> Iterator[None]:
    """Past it an allocation fails, where otherwise the kernel would kill this process."""
    old = resource.getrlimit(resource.RLIMIT_DATA)
    if old[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (resources.memory(), old[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, old)
