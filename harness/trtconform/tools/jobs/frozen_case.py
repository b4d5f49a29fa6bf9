"""A case as a job holds it: plain data and files, with every sample written out. Reading it runs no code."""

import dataclasses
import math
import shutil
from pathlib import Path
from typing import Any

from trtconform.backends.tensorrt.types import all_from_target
from trtconform.case import Case
from trtconform.compare.tolerance import Tolerance
from trtconform.graph import calibration_cache, saving
from trtconform.graph.loading import load_graph
from trtconform.graph.signature import ShapeRange
from trtconform.model.precision import Precision
from trtconform.model.samples import DatasetSample, Sample, Step
from trtconform.model.settings import BuilderSettings
from trtconform.prepare.conversion import widened
from trtconform.prepare.converted import ConvertedCase
from trtconform.prepare.quantizing import as_quantized
from trtconform.target.archive import Archive
from trtconform.target.job import INPUTS, Job
from trtconform.tools.jobs.frozen_dataset import freeze_scoring, thaw_dataset

Json = dict[str, Any]
_PLAIN = ("name", "layers", "max_loss", "decode", "cache", "dropped_outputs")
"""Fields of a case."""


def freeze(case: Case, folder: Path) -> Json:
    """Write the files of a case, and return the rest. Its samples are the first entries of the job's inputs."""
    saving.save(case.graph, folder / "model.onnx")
    if case.against is not None:
        saving.save(load_graph(case.against), folder / "source.onnx")
    if case.engine:
        shutil.copyfile(case.engine, folder / "model.plan")
    cache = case.builder.calibration_cache
    if cache:
        (folder / "calibration.cache").write_bytes(calibration_cache.read(Path(cache)).encode())
    samples = list(case.samples)
    return {
        **{name: getattr(case, name) for name in _PLAIN},
        "max_loss": "inf" if case.max_loss == math.inf else case.max_loss,
        "dataset": freeze_scoring(case),
        "model": "model.onnx",
        "against": None if case.against is None else "source.onnx",
        "engine": "model.plan" if case.engine else None,
        "builder": dataclasses.asdict(case.builder) | {"calibration_cache": "calibration.cache" if cache else None},
        "profiles": [{name: dataclasses.astuple(span) for name, span in own.items()} for own in case.profiles],
        "tolerances": {name: dataclasses.asdict(tolerance) for name, tolerance in case.tolerances.items()},
        "samples": [sample.name for sample in samples],
        "steps": [[samples.index(step.sample), step.profile, step.equal_rows, step.kind] for step in case.all_steps],
    }


def thaw(job: Job) -> Case:
    """The reverse of `freeze`."""
    frozen = job.manifest["case"]
    inputs = Archive(job.file(INPUTS))

    def sample(index: int, name: str) -> Sample:
        if frozen.get("dataset"):
            return DatasetSample(name, all_from_target(inputs[index]))
        return Sample(name, lambda: all_from_target(inputs[index]), needs_golden=False)

    def file(name: str | None) -> str | None:
        return name and str(job.file(name))

    samples = [sample(index, name) for index, name in enumerate(frozen["samples"])]
    builder: Json = {key: tuple(own) if isinstance(own, list) else own for key, own in frozen["builder"].items()}
    builder["calibration_cache"] = file(builder["calibration_cache"])
    fields = {name: frozen[name] for name in _PLAIN}
    fields["max_loss"] = None if frozen["max_loss"] is None else float(frozen["max_loss"])
    return Case(
        **fields,
        source=job.file(frozen["model"]),
        against=file(frozen["against"]),
        engine=file(frozen["engine"]),
        builder=BuilderSettings(**builder),
        profiles=[{name: ShapeRange(*span) for name, span in own.items()} for own in frozen["profiles"]],
        tolerances={name: Tolerance(**tolerance) for name, tolerance in frozen["tolerances"].items()},
        samples=samples,
        dataset=thaw_dataset(job),
        steps=[Step(samples[index], *rest) for index, *rest in frozen["steps"]],
    )


def freeze_variant(built: Case, folder: Path, stem: str) -> Json:
    """What searching and calibrating have made of a case in one precision. Another machine might decide otherwise."""
    quantized = None
    if isinstance(built, ConvertedCase) and built.float_case is not None:
        quantized = f"{stem}-quantized.onnx"
        saving.save(built.graph, folder / quantized)
    return {"keep_fp32": list(built.keep_fp32), "notes": list(built.notes), "quantized": quantized}


def thaw_variant(case: Case, job: Job, run: Json, typing: str, precision: Precision) -> Case:
    """The case as that run built it."""
    variant = run["variants"][typing]
    if not case.engine:
        case = case.replace(builder=dataclasses.replace(case.builder, weakly_typed=typing == "weak"))
    if variant["quantized"]:
        case = as_quantized(widened(case, precision), load_graph(job.file(variant["quantized"])))
        case = ConvertedCase.made_from(case, precision=precision)
    return case.replace(keep_fp32=variant["keep_fp32"], notes=variant["notes"])
