"""``trtconform init``: a case file beside a model, with its goldens."""

import argparse
import dataclasses
import os
from pathlib import Path

from trtconform._util import progress
from trtconform._util.files import CASE_FILE_SUFFIX, file_name, write_atomically
from trtconform.cli.check import describe
from trtconform.cli.model_options import spec_from
from trtconform.errors import InputError
from trtconform.model.precision import Precision
from trtconform.model.samples import DatasetSample
from trtconform.prepare.sharding import unrolled
from trtconform.reference.goldens.store import GoldenFile
from trtconform.reference.goldens.update import update
from trtconform.runner.fp32_search import in_precision
from trtconform.sources.rivals import refuse_rivals
from trtconform.sources.validation import validate_model
from trtconform.sources.writing import as_toml


def init(options: argparse.Namespace) -> int:
    """Write the case file and its goldens."""
    spec = spec_from(options)
    path = spec.path(spec.model).absolute().with_name(f"{file_name(spec.title)}{CASE_FILE_SUFFIX}")
    if path.exists() and not options.force:
        raise InputError(f"{_short(path)} exists. Run `pytest --update-golden` to renew its goldens, or pass --force.")
    refuse_rivals(path, dataclasses.replace(spec, goldens=True))
    unstable: dict[Precision, str] = {}
    with progress.shown():
        model = validate_model(spec)
        for precision in spec.precisions:
            case = unrolled(in_precision(model.case(), precision))
            for sample in (own for own in case.samples if not isinstance(own, DatasetSample)):
                progress.report(f"{case.name} in {precision}: writing the golden of the sample {sample.name}")
                update(golden := GoldenFile(path.parent / "golden", case, sample, precision))
                if problem := golden.load().unstable:
                    unstable.setdefault(precision, problem)
    spec = dataclasses.replace(model.spec, ranks=model.ranks if model.sharded else spec.ranks)
    spec = dataclasses.replace(spec, goldens=True, skip=(*spec.skip, *model.too_large))
    write_atomically(path, as_toml(spec.relocated(path.parent)).encode(errors="surrogateescape"))
    goldens = path.parent / "golden" / file_name(spec.title)
    print(f"{describe(model)}\nwrote {_short(path)}" + f" and {_short(goldens)}/" * goldens.exists())
    for precision, problem in unstable.items():
        print(f"warning: its {precision} tests will fail: {problem}")
    print(f"Commit {'both' if goldens.exists() else 'it'}, and run pytest.")
    return 0


def _short(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
