"""``trtconform ab``: is B slower than A?"""

import argparse
import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trtconform import seeded
from trtconform._util import progress, tensors
from trtconform._util.files import open_error
from trtconform._util.parsing import parse_share
from trtconform._util.percent import percent
from trtconform.backends import choice
from trtconform.backends.plan_probe import case_was_built_with_tf32
from trtconform.backends.plugin_loading import load_plugin
from trtconform.case import Case
from trtconform.cli.model_options import spec_from
from trtconform.data import arrays
from trtconform.errors import InputError, SetupError
from trtconform.graph.signature import Signature
from trtconform.model.precision import Precision
from trtconform.model.samples import Precomputed, Sample
from trtconform.model.settings import BuilderSettings
from trtconform.prepare.profiles import profiles_of
from trtconform.reporting import digest
from trtconform.reporting.environment import differences, headline
from trtconform.runner.fp32_search import in_precision
from trtconform.runner.worker import run_here
from trtconform.sources.spec import CaseSpec
from trtconform.sources.validation import validate_model
from trtconform.target import tf32
from trtconform.target.plan_files import is_plan
from trtconform.tools.timing.ab import CONFIDENCE, ABResult, time_in_turns
from trtconform.tools.timing.candidates import Entry, Local, Remote
from trtconform.tools.timing.kernels import slowdown

_EXIT_CODES = {"passed": 0, "slower": 1, "inconclusive": 3}
_REMOTE_SECONDS = 3600.0


def ab(given: argparse.Namespace) -> int:
    """0 if B is not slower, 1 if it is or if an output is wrong, and 3 if the times do not say."""
    threshold = parse_share(given.threshold)
    backend = choice.resolve(given.backend)
    pythons = [_python(each) for each in (given.python_a, given.python_b)]
    if given.b is None and not any(pythons):
        raise InputError("there is nothing to compare with. Name a second model or plan, or pass --python-b.")
    names = [given.a, given.b or given.a]
    if all(map(is_plan, names)) and (given.keep_fp32 or given.shape or given.workspace or given.precision):
        raise InputError("a plan is timed as it was built. Drop --precision, --keep-fp32, --shape and --workspace.")
    with progress.shown(), contextlib.ExitStack() as stack:
        entries = _entries(names, given, backend)
        progress.report("building")
        a, b = sides = [
            stack.enter_context(contextlib.closing(_side(entry, python)))
            for entry, python in zip(entries, pythons, strict=True)
        ]
        progress.report("timing in turns")
        result = time_in_turns(a, b, threshold, given.seconds)
        progress.report("judging the outputs")
        judged = [_judge(entry, side.outputs()) for entry, side in zip(entries, sides, strict=True)]
        grown = slowdown(a.kernels(), b.kernels()) if result.verdict == "slower" and backend == "tensorrt" else []
        environments = [side.environment() for side in sides]
    print(headline(environments[1]))
    for letter, name, entry, seconds, (_, text) in zip("AB", names, entries, result.seconds, judged, strict=True):
        print(f"{letter}: {digest.duration(seconds)}  {name}, {_setting(entry)}; {text}")
    for line in (*(f"changed: {each}" for each in differences(*environments)), *_conclusion(result), *grown):
        print(line)
    if not all(right for right, _ in judged):
        print("failed: the time of a wrong answer is no result")
        return 1
    return _EXIT_CODES[result.verdict]


def _side(entry: Entry, python: str | None) -> Local | Remote:
    """A plan that was built under another NVIDIA_TF32_OVERRIDE than this process has needs one of its own."""
    fits = isinstance(entry.source, Case) or (entry.precision == Precision.TF32) == tf32.enabled()
    return Local(entry) if fits and not python else Remote(entry, python, _REMOTE_SECONDS)


def _setting(entry: Entry) -> str:
    shapes = ", ".join(str(list(each.shape)) for each in entry.inputs.values())
    return f"in {entry.precision} on {shapes}" if isinstance(entry.source, Case) else f"on {shapes}"


def _conclusion(result: ABResult) -> Iterator[str]:
    low, high = result.interval or (0, np.inf)
    yield f"B / A = {result.ratio:.3f} ({CONFIDENCE:.0%} interval {low:.3f} to {high:.3f}, from {result.trials} trials)"
    limit = f"{100 * result.threshold:g}%"
    yield {
        "passed": f"passed: B is not slower by more than {limit}",
        "slower": f"failed: B is slower by more than {limit}",
        "inconclusive": f"inconclusive: the interval includes {limit}. Raise --seconds, or use a quieter machine.",
    }[result.verdict]


def _python(name: str | None) -> str | None:
    """An interpreter, or its environment's folder."""
    if name is None:
        return None
    path = Path(name).expanduser()
    if not (found := shutil.which(path / "bin/python" if path.is_dir() else path)):
        raise InputError(f"{name} is no Python. Name an interpreter, or the folder of a virtual environment.")
    return str(found)


def _entries(names: list[str], given: argparse.Namespace, backend: str) -> list[Entry]:
    """Both sides get the same inputs if they take them. A model is opened first, as it says what is valid."""
    made: dict[str, Entry] = {}
    for name in sorted(dict.fromkeys(names), key=is_plan):
        spec = spec_from(argparse.Namespace(**vars(given), model=name, ranks=None, hints=None))
        if given.precision and len(spec.precisions) > 1:
            raise InputError("ab times one precision. Name one, as in --precision fp16.")
        if given.precision and spec.precisions == (Precision.TF32,):
            os.environ[tf32.REQUEST] = "1"
        shared = next((each.inputs for each in made.values()), None)
        source, inputs, precision = _plan(spec, backend, shared) if is_plan(name) else _model(spec, given, shared)
        made[name] = Entry(source, inputs, precision, backend, tuple(given.plugin), given.flush_l2)
    return [made[name] for name in names]


def _takes(signature: Signature, inputs: dict[str, np.ndarray] | None) -> bool:
    try:
        return inputs is not None and signature.profile_for(signature.conform(inputs)) >= 0
    except InputError:
        return False


def _model(
    spec: CaseSpec, given: argparse.Namespace, shared: dict[str, np.ndarray] | None
) -> tuple[Case, dict[str, np.ndarray], Precision]:
    model = validate_model(dataclasses.replace(spec, ranks=()))
    if model.sharded:
        raise InputError(f"{spec.model} is sharded, and ab runs on one rank. Time it with a case file and the gate.")
    precision = spec.precisions[0] if given.precision or len(spec.precisions) == 1 else model.own_precision
    case = model.case()
    inputs = dict(model.typical(1).sample.inputs)
    if shared is not None and _takes(dataclasses.replace(model.signature, profiles=profiles_of(case)), shared):
        inputs = shared
    not_decoded: dict[str, Any] = {"decode": 0, "cache": {}}
    timed = case.replace(
        samples=[Sample("timed", inputs)], steps=(), profiles=profiles_of(case), sharding=None, **not_decoded
    )
    return timed, inputs, precision


def _plan(
    spec: CaseSpec, backend: str, shared: dict[str, np.ndarray] | None
) -> tuple[Path, dict[str, np.ndarray], Precision]:
    if problem := open_error(path := spec.path(spec.model)):
        raise InputError(problem)
    if backend != "tensorrt":
        raise SetupError(f"{spec.model} is a plan, which runs only on the tensorrt backend, with a GPU.")
    with_tf32 = case_was_built_with_tf32(path, tuple((source, spec.folder) for source in spec.plugins))
    precision = Precision.TF32 if with_tf32 else Precision.FP32  # it only says how its process is set up
    from trtconform.backends.tensorrt.prebuilt import open_plan

    for source in spec.plugins:
        load_plugin(source)
    signature = open_plan(path).signature
    if shared is not None and _takes(signature, shared):
        return path, shared, precision
    if spec.samples:
        return (
            path,
            signature.conform(arrays.read(spec.files(), signature.inputs, "input")[0].values),
            precision,
        )
    if exact := [name for name, port in signature.inputs.items() if not tensors.is_float(port.dtype)]:
        raise InputError(f"a plan does not say which values of {exact[0]!r} are valid. Give them with --inputs.")
    ranges = signature.profiles[0] if signature.profiles else {}
    shapes = {name: ranges[name].opt if name in ranges else port.shape for name, port in signature.inputs.items()}
    return (
        path,
        {name: seeded.normal(name, tuple(size or 0 for size in shape or ())) for name, shape in shapes.items()},
        precision,
    )


def _judge(entry: Entry, outputs: dict[str, np.ndarray]) -> tuple[bool, str]:
    if not isinstance(entry.source, Case):
        return True, "a plan's outputs are not judged"
    built = in_precision(entry.source, entry.precision)
    of_an_engine: dict[str, Any] = {"layers": False, "lifecycle": False, "save_model": None, "shard": None}
    given = built.replace(outputs=[Precomputed(outputs)], builder=BuilderSettings(), **of_an_engine)
    result = run_here(given, entry.precision, "cpu")
    if not result.passed:
        return False, f"{'WRONG' if result.failed else 'NOT JUDGED'}: {result.message}"
    return (
        True,
        f"its outputs pass, and are {percent(max(check.error or 0 for check in result.checks))} off",
    )
