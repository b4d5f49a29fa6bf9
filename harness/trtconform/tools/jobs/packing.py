"""Writing a job: a folder with all that a device needs to build and run a case, and a judge to judge it."""

import contextlib
import dataclasses
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from trtconform._util import progress, tensors
from trtconform._util.files import open_error
from trtconform.backends import machine
from trtconform.backends.plugin_loading import calls_that_load
from trtconform.backends.tensorrt.recipes import recipe_for
from trtconform.backends.tensorrt.types import all_to_target
from trtconform.case import Case
from trtconform.errors import InputError, Nonconforming
from trtconform.execute.debug_engine import observable_tensors
from trtconform.execute.tokens import has_rows_for_all_tokens
from trtconform.graph import saving
from trtconform.graph.signature import Signature
from trtconform.model.checklist import Subject
from trtconform.model.precision import Precision
from trtconform.model.samples import Step
from trtconform.prepare.checklist import is_decoded, runs_whole
from trtconform.prepare.conversion import resolved
from trtconform.prepare.converted import ConvertedCase
from trtconform.prepare.prepared import PreparedCase
from trtconform.prepare.preparing import prepare
from trtconform.prepare.prompts import decoder_of, single_steps
from trtconform.prepare.typing import with_typing
from trtconform.processes.world import World
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.runner.fp32_search import in_precision
from trtconform.status import Status
from trtconform.target import archive, job, shipping
from trtconform.tools.jobs.frozen_case import Json, freeze, freeze_variant
from trtconform.tools.jobs.frozen_dataset import write_datasets

RUN_SCRIPT = '''"""Builds and runs this job's engines with this Python's TensorRT, and records what they do."""

import sys
from pathlib import Path

sys.dont_write_bytecode = True
from trtconform_target.target.job import main

sys.exit(main(Path(__file__).parent))
'''


@dataclasses.dataclass(frozen=True)
class Order:
    """What to pack."""

    case: Case
    precisions: Sequence[Precision]
    are_named: bool
    """False for the default ones. A device may lack one of those, and a plan then tells its own."""
    timed: Step
    description: str


def pack(order: Order, folder: Path) -> None:
    """Write the job. The folder appears only once it is whole, in place of any that was there."""
    case = resolved(order.case)
    _require_packable(case)
    try:
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.absolute().parent) as scratch:
            draft = Path(scratch, "new")
            draft.mkdir()
            _fill(draft, dataclasses.replace(order, case=case))
            if folder.exists():
                folder.rename(Path(scratch, "old"))
            draft.rename(folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}. Choose a writable folder with space.") from None


def foreign_files(folder: Path) -> list[Path]:
    """What lies in a job's folder, and was put there neither by `pack` nor by its run.py."""
    own = {job.MANIFEST, job.RECORDINGS, "run.py", shipping.PACKAGE}
    with contextlib.suppress(*archive.DAMAGE):
        own.update(json.loads((folder / job.MANIFEST).read_bytes())["files"])
    return sorted(path for path in folder.iterdir() if path.name not in own)


def _require_packable(case: Case) -> None:
    on_ranks = case.shard or case.sharding or case.came_sharded
    if on_ranks or case.lifecycle or case.outputs or case.save_model:
        raise InputError(
            "a job runs an engine on one GPU, and takes no ranks, lifecycle, outputs or save_model. Drop them, or "
            "run `trtconform check` on that machine."
        )
    for sample, verdict in (case.export_verdicts if isinstance(case, ConvertedCase) else {}).items():
        if verdict.wrong:
            text = f"the exported graph is not the module, on the sample {sample}: {verdict}"
            raise Nonconforming(text, failure=Status.WRONG_VALUES)


def _fill(folder: Path, order: Order) -> None:
    case = order.case
    signature = Signature.of(case.graph)
    runs = []
    for precision in order.precisions:
        variants = {}
        for typing, typed in _typings(case).items():
            progress.report(f"{case.name} in {precision}: packing")
            prepared = prepare(in_precision(typed, precision), precision, World(), kernels_by_default=True)
            variants[typing] = _variant(prepared, folder, f"{precision}-{typing}")
        is_told_by_the_plan = bool(case.engine) and not order.are_named
        runs.append(
            {
                "id": "plan" if is_told_by_the_plan else str(precision),
                "precision": None if is_told_by_the_plan else str(precision),
                "optional": not order.are_named,
                "tf32": precision == Precision.TF32 or case.builder.allows_tf32,
                "variants": variants,
            }
        )
    inputs: list[tensors.Tensors] = [signature.conform(sample.inputs) for sample in case.samples]
    calls = list(_calls(prepared, order.timed, inputs))
    calibration: list[int] = []
    streamed = write_datasets(prepared, folder, len(inputs), calls, calibration)
    archive.write(folder / job.INPUTS, {}, map(all_to_target, itertools.chain(inputs, streamed)))
    manifest = {
        "format": job.FORMAT,
        "trtconform": machine.version("trtconform"),
        "description": order.description,
        "case": freeze(case, folder),
        "inputs": list(signature.inputs),
        "outputs": list(signature.outputs),
        "samples": len(case.samples),
        "calibration": calibration,
        "plugins": list(_plugins(case, folder)),
        "runs": runs,
        "calls": calls,
    }
    _drop_copies(folder, runs)
    manifest["files"] = {path.name: job.digest_of(path) for path in sorted(folder.iterdir())}
    (folder / job.MANIFEST).write_text(json.dumps(manifest, indent=1))
    (folder / "run.py").write_text(RUN_SCRIPT)
    shipping.copy_to(folder)


def _typings(case: Case) -> dict[str, Case]:
    """Unless the case decides, the device takes the strongly typed one if its TensorRT can."""
    if case.engine:
        return {"given": case}
    both = {"strong": with_typing(case, False), "weak": with_typing(case, True)}
    chosen = case.builder.weakly_typed
    if chosen is None and case.builder.calibration_cache:
        chosen = True
    return {name: typed for name, typed in both.items() if chosen in (None, typed.builder.weakly_typed)}


def _variant(prepared: PreparedCase, folder: Path, stem: str) -> Json:
    variant = freeze_variant(prepared.case, folder, stem)
    variant["kernels"] = prepared.item(Subject.KERNELS) is not None
    if prepared.build:
        graph = prepared.build.typed.graph
        saving.save(graph, folder / f"{stem}.onnx")
        recipe = dataclasses.asdict(recipe_for(graph, prepared.build.options))
        variant |= {"graph": f"{stem}.onnx", "recipe": recipe, "tensors": observable_tensors(graph)}
    return variant


def _drop_copies(folder: Path, runs: Sequence[Json]) -> None:
    """Every weakly typed variant builds the model itself."""
    model = job.digest_of(folder / "model.onnx")
    for variant in (variant for run in runs for variant in run["variants"].values() if "graph" in variant):
        if job.digest_of(folder / variant["graph"]) == model:
            (folder / variant["graph"]).unlink()
            variant["graph"] = "model.onnx"


def _calls(prepared: PreparedCase, timed: Step, inputs: list[tensors.Tensors]) -> Iterator[Json]:
    """What `execute` would have the engine do. The inputs of single tokens are added to `inputs`."""
    case = prepared.case
    timed_at = [step.sample.name for step in prepared.steps].index(timed.sample.name)
    for position, step in enumerate(prepared.steps):
        call: Json = {"position": position, "profile": step.profile, "token": None, "carried": {}, "timed": False}
        if runs_whole(prepared, step):
            index = list(case.samples).index(step.sample)
            yield call | {"inputs": index, "traced": True, "timed": position == timed_at}
        if not is_decoded(case, step):
            continue
        decoder = decoder_of(case)
        tokens = list(single_steps(decoder, step.sample, case.decode))
        prefill = tokens[0].sample.inputs
        traces_all = not has_rows_for_all_tokens(decoder, prefill, evaluate(case.graph, prefill).values)
        ports = Signature.of(case.graph).inputs
        for number, token in enumerate(tokens):
            inputs.append({name: tensors.convert(own, ports[name].dtype) for name, own in token.sample.inputs.items()})
            own = {"inputs": len(inputs) - 1, "profile": 0, "token": number, "carried": dict(token.carried or {})}
            yield call | own | {"traced": traces_all or number == case.decode}


def _plugins(case: Case, folder: Path) -> Iterator[list[str]]:
    for method, path, *arguments in calls_that_load(case.graph):
        name = Path(path).name
        if problem := open_error(Path(path)):
            raise InputError(problem)
        is_taken = (folder / name).exists() and job.digest_of(folder / name) != job.digest_of(Path(path))
        if is_taken or name in ("run.py", job.MANIFEST):
            raise InputError(f"the job already has a file {name}. Rename the plugin's file {path}.")
        shutil.copyfile(path, folder / name)
        yield [method, name, *arguments]
