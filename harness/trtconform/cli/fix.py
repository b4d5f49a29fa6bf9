"""``trtconform fix``."""

import argparse
import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterator
from pathlib import Path

from trtconform._util import progress
from trtconform._util.files import require_writable
from trtconform._util.plurals import plural
from trtconform.backends import choice, sessions
from trtconform.case import Case
from trtconform.cli import check
from trtconform.cli.model_options import names_precision, spec_from
from trtconform.errors import InputError, SetupError, TrtconformError
from trtconform.graph.retype import TYPED_AS, own_precision
from trtconform.model.precision import HALF_PRECISIONS, Precision
from trtconform.model.result import BUILD_ONLY, CaseResult
from trtconform.prepare import saved_models
from trtconform.prepare.build import prepare_build
from trtconform.prepare.converted import ConvertedCase
from trtconform.prepare.typing import typed_for
from trtconform.processes.world import World
from trtconform.reporting import digest
from trtconform.reporting.environment import describe, headline
from trtconform.runner.fp32_search import in_precision
from trtconform.runner.run import Runner
from trtconform.sources.loaded_model import LoadedModel
from trtconform.sources.opening import open_model
from trtconform.status import Status
from trtconform.tools.fix.profiles import narrower_profiles
from trtconform.tools.fix.search import Attempt, Search, build_and_run
from trtconform.tools.timing.ab import time_in_turns
from trtconform.tools.timing.candidates import Entry, Remote
from trtconform.tools.triage.reducing import Trials

_TIMING_SECONDS = 10.0
_NOT_CHECKED = (
    "With no GPU, TensorRT has only built it, and its numbers were NOT checked. "
    "In ONNX Runtime it agrees with its source."
)


def fix(options: argparse.Namespace) -> int:
    """0 once the model is written, 1 if there is no cure, and 3 if it cannot be judged."""
    backend = choice.resolve(options.backend)
    if backend == "cpu" and (reason := choice.why_no_builder()):
        raise SetupError(f"fix needs TensorRT: {reason}.")
    out = Path(options.out)
    with progress.shown(), Runner(backend) as runner, Runner(BUILD_ONLY) as builder, Runner.for_search(backend) as pool:
        model, precision = _open(options, backend)
        _require_new(out, model, force=options.force)
        print(f"{check.describe(model)}\n{headline(describe(backend))}\n", flush=True)
        case = model.case()
        if backend == "tensorrt" and case.layers is None:  # so kernels that cannot be judged are no pass
            case = case.replace(layers=True)
        case = ConvertedCase.made_from(in_precision(typed_for(case, backend), precision), precision=precision)
        timeout = options.timeout or math.inf
        run = functools.partial(build_and_run, runner, builder, precision, timeout)
        narrower = functools.partial(narrower_profiles, model)
        deadline = time.monotonic() + options.seconds
        small = Trials.on(pool, precision, timeout)
        search = Search(case, precision, run, str(sessions.release()), deadline, narrower, small)
        first = search.first()
        found = search.cured(first)
        if found and (case.against or case.dataset or case.lifecycle):  # the search leaves these out
            owed = found.case if case.against or not found.cures else found.case.replace(against=case.graph)
            found = dataclasses.replace(found, result=run(owed))
        if found is None or not found.is_right:
            print("\n".join(_no_cure(search, first, found)))
            return 3 if (found or first).result.status == Status.NOT_JUDGED else 1
        _write(found, precision, out)
        print("\n".join(_report(search, first, found, backend)), flush=True)
        if backend == "tensorrt" and found.cures:
            print(_latency(model, first, found, precision, timeout))
    print(f"wrote {out}, {_types_of(found.case, precision)}")
    return 0


def _open(options: argparse.Namespace, backend: str) -> tuple[LoadedModel, Precision]:
    """A file has one precision: the one that is named, or else the model's own."""
    spec = spec_from(options)
    is_named = names_precision(options)
    if is_named and len(spec.precisions) > 1:
        raise InputError("a fixed model has one precision. Name it, as in --precision fp16.")
    if spec.engine or spec.outputs:
        raise InputError("fix builds its own engines. Drop the case file's engine and outputs.")
    model = open_model(spec, backend, precision_given=is_named)
    if max(model.ranks) > 1 or model.sharded:
        raise InputError("fix works on one rank. Fix the model of one device, and shard the result.")
    return model, spec.precisions[0] if is_named else model.own_precision


def _require_new(out: Path, model: LoadedModel, *, force: bool) -> None:
    if out.is_dir() or out.suffix.lower() != ".onnx":
        raise InputError(f"--out {str(out)!r} is no name of an ONNX file. Name a new one, such as fixed.onnx.")
    require_writable(out.parent)
    taken = [path for path in (out, out.with_name(f"{out.name}.data")) if path.exists()]
    for source in saved_models.files_read(model.case()) if taken else ():
        if any(map(source.samefile, taken)):
            raise InputError(f"--out would overwrite {source}, which the model is read from. Name another file.")
    if taken and not force:
        raise InputError(f"{taken[0]} exists. Name another file, or pass --force to replace it.")


def _write(found: Attempt, precision: Precision, out: Path) -> None:
    """The graph that was built, with what was changed in its metadata."""
    graph = prepare_build(found.case, precision, World()).typed.graph.clone()
    if found.changes:
        graph.metadata_props["trtconform.fix"] = "\n".join([f"for {sessions.release()}:", *found.changes])
    if not found.case.is_mixed and own_precision(graph) != precision.compute and precision.compute in HALF_PRECISIONS:
        graph.metadata_props[TYPED_AS] = str(precision.compute)
    saved_models.save(graph, out)


def _report(search: Search, first: Attempt, found: Attempt, backend: str) -> Iterator[str]:
    if found.cures:
        yield f"{search.precision}: {_opening(first.result)}"
        yield from (f"  known: {line}" for line in search.findings.values())
        yield "changed:"
        yield from (f"  {change}" for change in found.changes)
    else:
        yield f"{search.precision}: nothing fails, so nothing was changed."
    kernels = found.result.layers
    if backend == "cpu":
        yield _NOT_CHECKED
    elif kernels and kernels.steps:
        yield f"{'fixed: it passes against its source' if found.cures else 'it passes'}; {kernels}"
    else:
        yield "its outputs pass. Its kernels were NOT checked, so a fault that the outputs hide may be left."
    yield from (f"note: {note}" for note in found.result.notes)


def _no_cure(search: Search, first: Attempt, found: Attempt | None) -> Iterator[str]:
    if found and found.cures:
        yield from ("the engine is right with these changes:", *(f"  {change}" for change in found.changes))
    yield _failure(found or first, search.precision)
    if search.furthest and not found:
        yield from ("these changes get past that:", *(f"  {change}" for change in search.furthest.changes))
        yield f"but then, in {_failure(search.furthest, search.precision)}"
    if found or not (search.count or search.is_out_of_time):
        yield "fix has no cure for that. Nothing was written."
        return
    yield f"no cure was found, in {plural(search.count, 'attempt')}. Nothing was written."
    if search.is_out_of_time:
        yield "  next:  the time ran out. Raise --seconds"
    elif (unjudged := search.first_not_judged) is not None:
        yield f"  next:  try --no-layers. One attempt could not be judged: {unjudged.message.splitlines()[0]}"


def _failure(attempt: Attempt, precision: Precision) -> str:
    """Its message, without the advice to run this command."""
    lines = attempt.result.message.splitlines()
    return f"{precision}: " + "".join(f"{line}\n" for line in lines if not line.startswith("  next:  trtconform fix"))


def _opening(result: CaseResult) -> str:
    """What is wrong and where, without whose fault it is."""
    lines = result.message.splitlines()
    return "\n".join([lines[0], *(line for line in lines[1:] if line.startswith(("  where:", "  node ")))])


def _types_of(case: Case, precision: Precision) -> str:
    if case.is_mixed:
        return f"for a weakly typed build in {precision}"
    return f"in {precision}, for a strongly typed build"


def _latency(model: LoadedModel, first: Attempt, found: Attempt, precision: Precision, timeout: float) -> str:
    """At the optimal shape, each engine in a process of its own."""
    if first.result.status not in (Status.WRONG_VALUES, Status.WRONG_SHAPE):
        return "latency: the source gives no engine that runs, so there is nothing to compare with"
    inputs = dict(model.typical(1).sample.inputs)
    try:
        with contextlib.ExitStack() as stack:
            entries = (Entry(own.case, inputs, precision, "tensorrt", model.spec.plugins) for own in (first, found))
            before, after = (stack.enter_context(contextlib.closing(Remote(own, None, timeout))) for own in entries)
            timed = time_in_turns(before, after, 0.01, _TIMING_SECONDS)
    except TrtconformError as error:
        return f"latency: not measured: {error}"
    old, new = (digest.duration(timed.seconds[0] * factor) for factor in (1, timed.ratio))
    return f"latency: {new} in place of {old} ({timed.ratio - 1:+.1%})"
