"""Trying a model in fp32, to find shapes that it takes and to refuse inputs that it does not.

A small one is run in ONNX Runtime. A large one gets a dry run, in which only sizes and indices are computed.
"""

import contextlib
import dataclasses
import re
import resource
from collections.abc import Iterator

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
from trtconform.reference.oracle.dry_run import DryRun, MetaTensor, NeedsValues
from trtconform.reference.oracle.evaluate import Oracle
from trtconform.reference.oracle.kernels import NodeRefused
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
    if blackwell_format(loaded.files.graph):  # it is only built
        return loaded
    original = loaded.case(Precision.FP32).original or loaded.case(Precision.FP32).unquantized
    model = loaded.case(Precision.FP32).unrolled().graph
    for step in loaded.steps[:1]:
        _ = step.sample.inputs  # refuses an input that cannot be made up, before the slow steps
    progress.report(f"trying the samples of {spec.title}")
    problems: list[str] = []
    largest = max((step.sample.inputs for step in loaded.steps), key=lambda inputs: sum(map(np.size, inputs.values())))
    small = bool(random_nodes(model)) or memory.is_small(model, {name: array.shape for name, array in largest.items()})
    trial = _in_runtime if small else _Large
    with _memory_limit() if small else contextlib.nullcontext():
        try:
            engine = trial(model)
            source = original and trial(original.graph)
        except BuildError as error:
            raise InputError(f"{spec.model} cannot be judged: {error}") from None
        for candidate in _candidates(loaded):
            filled: set[str] = set()
            failures = [(step.kind, problem) for step in candidate.steps if (problem := _try(engine, step, filled))]
            for step in candidate.steps:
                if source and not failures and (problem := _try(source, step, set())):
                    failures.append((step.kind, f"{spec.against}: {problem}"))
            problems += (fatal := [problem for kind, problem in failures if kind not in _OPTIONAL])
            if not fatal and (empty := Signature.of(model).outputs.keys() - filled):
                problems.append(f"output {min(empty)!r} is empty for every sample, so nothing could be judged. {ASK}")
            elif not fatal:
                skipped = tuple(dict.fromkeys(kind for kind, _ in failures))
                if isinstance(engine, Engine):
                    require_no_effect(model, engine, [step for step in candidate.steps if step.kind not in skipped])
                return _with(candidate, skip=(*candidate.spec.skip, *skipped)) if skipped else candidate
    raise InputError(problems[0])


def _in_runtime(model: ir.Model) -> Engine:
    return open_engine(model, Precision.FP32)


class _Large:
    """Tries inputs in a dry run or, where shapes depend on values, in the oracle."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._oracle: Oracle | None = None

    def run(self, inputs: tensors.Tensors) -> tensors.Tensors:
        run = DryRun(self._model)
        try:
            shapes = run.shapes(run.signature.conform(inputs))
        except NeedsValues:
            self._oracle = self._oracle or Oracle(self._model)
            return self._oracle.evaluate(inputs).values
        return {name: MetaTensor(shapes[name], port.dtype) for name, port in run.signature.outputs.items()}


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


def _try(trial: Engine | _Large, step: Step, filled: set[str]) -> str | None:
    """What is wrong with a step, if anything. The outputs that it gives values are added to `filled`."""
    inputs = step.sample.inputs
    given = step.kind == GIVEN
    what = f"the {'inputs' if given else 'generated inputs'} {step.sample.name!r}, of shapes " + ", ".join(
        f"{name} {list(array.shape)}" for name, array in inputs.items()
    )
    try:
        outputs = trial.run(inputs)
    except InputError as error:
        return str(error)
    except (RunError, BuildError, MemoryError) as error:
        if isinstance(error, MemoryError) or re.search("bad_alloc|Failed to allocate", str(error)):
            raise InputError(f"{what}, need more memory than there is. Use smaller shapes.") from None
        cause = str(error).rpartition("Status Message: ")[2].partition("\n")[0]
        node = re.search(r"while running (\w+) node\. Name:'(.*?)'", str(error))
        where = f"node {node[2]!r} ({node[1]}): " if node else ""
        if isinstance(error, NodeRefused):
            where = f"{error.node}: "
            cause = error.reason.rpartition("Status Message: ")[2].partition("\n")[0]
        remedy = "Correct them." if given else f"Set sizes with --shape or [[profiles]]. {ASK}"
        cause = re.sub(r"^/\S+:\d+ .*?\) (?=\w)(.*was false\. )?", "", cause)
        return f"the model cannot run {what}: {where}{cause:.300}. {remedy}"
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
