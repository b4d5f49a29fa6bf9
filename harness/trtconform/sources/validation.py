"""Running a model once in fp32, to find shapes that it takes and to refuse inputs that it does not."""

import contextlib
import dataclasses
import re
import resource
from collections.abc import Iterator

import numpy as np

from trtconform import tensors
from trtconform._util import progress, resources
from trtconform.backends.base import Engine
from trtconform.backends.cpu.backend import open_engine
from trtconform.case import GIVEN, Step
from trtconform.errors import BuildError, InputError, RunError
from trtconform.graph import walk
from trtconform.precision import Precision
from trtconform.sources.generating import ASK
from trtconform.sources.loaded_model import LoadedModel
from trtconform.sources.spec import CaseSpec

_OPTIONAL = ("odd", "batch1", "equal-rows")
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def validate_model(spec: CaseSpec) -> LoadedModel:
    """The result's spec has a range for every axis, and skips the optional samples that the model cannot run."""
    progress.report(f"reading {spec.model}")
    loaded = LoadedModel(spec)
    original = loaded.case(Precision.FP32).original or loaded.case(Precision.FP32).unquantized
    model = loaded.case(Precision.FP32).unrolled().graph
    for node in (each for each in walk.all_nodes(model.graph) if each.op_type.startswith(_RANDOM)):
        raise InputError(f"node {walk.label(node)!r} is random, so no output can be judged. Make its result an input.")
    for step in loaded.steps[:1]:
        _ = step.sample.inputs  # refuses an input that cannot be made up, before the slow steps
    progress.report(f"trying {spec.title} in ONNX Runtime")
    problems: list[str] = []
    with _memory_limit():
        try:
            engine = open_engine(model, Precision.FP32)
            source = original and open_engine(original.graph, Precision.FP32)
        except BuildError as error:
            raise InputError(f"{spec.model} cannot be judged: {error}") from None
        for candidate in _candidates(loaded):
            filled: set[str] = set()
            failures = [(step.kind, problem) for step in candidate.steps if (problem := _try(engine, step, filled))]
            for step in candidate.steps:
                if source and not failures and (problem := _try(source, step, set())):
                    failures.append((step.kind, f"{spec.against}: {problem}"))
            problems += (fatal := [problem for kind, problem in failures if kind not in _OPTIONAL])
            if not fatal and (empty := engine.signature.outputs.keys() - filled):
                problems.append(f"output {min(empty)!r} is empty for every sample, so nothing could be judged. {ASK}")
            elif not fatal:
                skipped = tuple(dict.fromkeys(kind for kind, _ in failures))
                return _with(candidate, skip=(*candidate.spec.skip, *skipped)) if skipped else candidate
    raise InputError(problems[0])


def _with(loaded: LoadedModel, **changes: object) -> LoadedModel:
    return LoadedModel(dataclasses.replace(loaded.spec, **changes), loaded.files)  # type: ignore[arg-type]


def _candidates(loaded: LoadedModel) -> Iterator[LoadedModel]:
    spec = loaded.spec
    if spec.tokens or not any(loaded.ranges):
        yield loaded
        return
    guesses = [loaded.axes.guesses(loaded.axes.ranges(each)) for each in spec.profiles or [{}]]
    seen = []
    for profiles in zip(*guesses, strict=True):
        if profiles not in seen:
            seen.append(profiles)
            yield _with(loaded, profiles=tuple({name: list(span) for name, span in each.items()} for each in profiles))


def _try(engine: Engine, step: Step, filled: set[str]) -> str | None:
    """What is wrong with a step, if anything. The outputs that it gives values are added to `filled`."""
    inputs = step.sample.inputs
    given = step.kind == GIVEN
    what = f"the {'inputs' if given else 'generated inputs'} {step.sample.name!r}, of shapes " + ", ".join(
        f"{name} {list(array.shape)}" for name, array in inputs.items()
    )
    try:
        outputs = engine.run(inputs)
    except InputError as error:
        return str(error)
    except (RunError, MemoryError) as error:
        if isinstance(error, MemoryError) or re.search("bad_alloc|Failed to allocate", str(error)):
            raise InputError(f"{what}, need more memory than there is. Use smaller shapes.") from None
        cause = str(error).rpartition("Status Message: ")[2].partition("\n")[0]
        node = re.search(r"while running (\w+) node\. Name:'(.*?)'", str(error))
        remedy = "Correct them." if given else f"Set sizes with --shape or [[profiles]]. {ASK}"
        cause = re.sub(r"^/\S+:\d+ .*?\) (?=\w)(.*was false\. )?", "", cause)
        return f"the model cannot run {what}: {f'node {node[2]!r} ({node[1]}): ' if node else ''}{cause:.300}. {remedy}"
    filled.update(name for name, output in outputs.items() if output.size)
    for name, output in outputs.items():
        if tensors.is_float(output.dtype) and output.size and (np.all if given else np.any)(np.isnan(output)):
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
