"""Trying a model in fp32, to find shapes that it takes and to refuse inputs that it does not.

A small one is run in ONNX Runtime. A large one gets a dry run, in which only sizes and indices are computed.
"""

import contextlib
import dataclasses
import re
import resource
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from trtconform._util import progress, resources, tensors
from trtconform.backends.base import Engine
from trtconform.backends.cpu.backend import open_engine
from trtconform.errors import BuildError, InputError, RunError
from trtconform.graph.modelopt import blackwell_format
from trtconform.graph.signature import Signature
from trtconform.model.precision import Precision
from trtconform.model.samples import GIVEN, Step
from trtconform.prepare.conversion import widened
from trtconform.prepare.refusals import refuse_unusable
from trtconform.prepare.sharding import unrolled
from trtconform.reference.oracle.dry_run import MetaTensor
from trtconform.reference.shape_trial import ShapeTrial, describe_shapes, refusal_in
from trtconform.reference.source_model import source_of
from trtconform.sources import memory
from trtconform.sources.generating import ASK
from trtconform.sources.loaded_model import LoadedModel
from trtconform.sources.randomness import random_nodes, require_no_effect
from trtconform.sources.spec import CaseSpec
from trtconform.sources.tokens import OF_DECODERS
from trtconform.sources.torch_module import names_function

_OPTIONAL = ("odd", "batch1", "equal-rows", *OF_DECODERS)


def validate_model(spec: CaseSpec) -> LoadedModel:
    """The result's spec has a range for every axis, and skips the optional samples that the model cannot run."""
    progress.report(f"reading {spec.model}")
    loaded = LoadedModel(spec)
    refuse_unusable(loaded.case())
    if blackwell_format(loaded.files.graph):  # it is only built
        return loaded
    if spec.profiles or spec.tokens:
        _refuse_too_large(loaded)
    model = unrolled(widened(loaded.files, Precision.FP32)).graph
    for step in loaded.steps[:1]:
        _ = step.sample.inputs  # refuses an input that cannot be made up, before the slow steps
    progress.report(f"trying the samples of {spec.title}")
    largest = max((step.sample.inputs for step in loaded.steps), key=lambda inputs: sum(map(np.size, inputs.values())))
    small = bool(random_nodes(model)) or memory.is_small(model, {name: array.shape for name, array in largest.items()})
    with _memory_limit() if small else contextlib.nullcontext():
        trials = _Trials(loaded, model, _in_runtime if small else ShapeTrial)
        problems = []
        for candidate in _candidates(loaded):
            problem, skipped = trials.of(candidate)
            if problem is None:
                return _with(candidate, skip=(*candidate.spec.skip, *skipped)) if skipped else candidate
            problems.append(problem)
    raise InputError(problems[0])


def _refuse_too_large(loaded: LoadedModel) -> None:
    """The user has asked for these shapes, so they are not left out."""
    if loaded.too_large:
        name, size = max(loaded.too_large.items(), key=lambda entry: entry[1])
        skips = " ".join(f"--skip {name}" for name in loaded.too_large)
        raise InputError(
            f"judging the sample {name!r} of {loaded.spec.title} needs {size / 2**30:,.1f} GiB of memory, and there "
            f"are {resources.memory() / 2**30:,.1f}. Use smaller shapes, or leave samples out with {skips} (in a case "
            "file, with skip)."
        )


class _Trials:
    """Runs samples in the model, and in its source if it has one."""

    def __init__(self, loaded: LoadedModel, model: ir.Model, trial: Callable[[ir.Model], Engine | ShapeTrial]) -> None:
        source = source_of(loaded.files)
        self._model = model
        self._spec = loaded.spec
        self._owes_shapes = not loaded.sharded
        try:
            self._ours = trial(model)
            self._theirs = source and trial(source.case.graph)
        except BuildError as error:
            raise InputError(f"{loaded.spec.model} cannot be judged: {error}") from None

    def of(self, candidate: LoadedModel) -> tuple[str | None, list[str]]:
        """Why these shapes cannot be judged, if they cannot; and the optional samples that have to be left out.

        A sample that the source runs and the model does not is kept: the model fails on it.
        """
        filled: set[str] = set()
        skipped = []
        for step in candidate.steps:
            problem = _try(self._ours, step, filled)
            if self._theirs and (problem is None or self._owes_shapes):
                theirs = _try(self._theirs, step, filled if problem else set())
                problem = theirs and (problem or f"{self._spec.against}: {theirs}")
            if problem and step.kind not in _OPTIONAL:
                return problem, []
            if problem:
                skipped.append(step.kind)
        if empty := Signature.of(self._model).outputs.keys() - filled:
            return f"output {min(empty)!r} is empty for every sample, so nothing could be judged. {ASK}", []
        if isinstance(self._ours, Engine):
            require_no_effect(self._model, self._ours, [step for step in candidate.steps if step.kind not in skipped])
        return None, list(dict.fromkeys(skipped))


def _in_runtime(model: ir.Model) -> Engine:
    return open_engine(model, Precision.FP32)


def _with(loaded: LoadedModel, **changes: object) -> LoadedModel:
    return LoadedModel(dataclasses.replace(loaded.spec, **changes), loaded.files)  # type: ignore[arg-type]


def _candidates(loaded: LoadedModel) -> Iterator[LoadedModel]:
    spec = loaded.spec
    if spec.tokens or not any(loaded.ranges) or names_function(spec.model):  # whose ranges go by input, not by axis
        yield loaded
        return
    guesses = [loaded.axes.guesses(loaded.axes.ranges(each)) for each in spec.profiles or [{}]]
    seen = []
    for profiles in zip(*guesses, strict=True):
        if profiles not in seen:
            seen.append(profiles)
            yield _with(loaded, profiles=tuple({name: list(span) for name, span in each.items()} for each in profiles))


def _try(trial: Engine | ShapeTrial, step: Step, filled: set[str]) -> str | None:
    """What is wrong with a step, if anything. The outputs that it gives values are added to `filled`."""
    inputs = step.sample.inputs
    given = step.kind == GIVEN
    what = f"the {'inputs' if given else 'generated inputs'} {step.sample.name!r}, of shapes {describe_shapes(inputs)}"
    try:
        outputs = trial.run(inputs)
    except InputError as error:
        return str(error)
    except (RunError, BuildError, MemoryError) as error:
        if isinstance(error, MemoryError) or re.search("bad_alloc|Failed to allocate", str(error)):
            raise InputError(f"{what}, need more memory than there is. Use smaller shapes.") from None
        remedy = "Correct them." if given else f"Set sizes with --shape or [[profiles]]. {ASK}"
        return f"the model cannot run {what}: {refusal_in(error)}. {remedy}"
    filled.update(name for name, output in outputs.items() if output.size)
    for name, output in outputs.items():
        if (
            not isinstance(output, MetaTensor)
            and tensors.is_float(output.dtype)
            and output.size
            and (np.all if given else np.any)(np.isnan(output))
        ):
            return f"even in fp32, output {name!r} is NaN for {what}. {'Correct them.' if given else ASK}"
    return None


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
