"""``trtconform pack``: a job for another machine."""

import argparse
import sys
from pathlib import Path

from trtconform._util import progress
from trtconform.cli.check import describe
from trtconform.cli.model_options import names_precision, spec_from
from trtconform.errors import InputError, Nonconforming
from trtconform.sources.opening import DEVICE, open_model
from trtconform.target.job import MANIFEST
from trtconform.tools.jobs import packing


def pack(options: argparse.Namespace) -> int:
    """0 once the job is written, and 1 if the model is wrong already."""
    folder = Path(options.out)
    if not options.out or (folder.exists() and not _is_empty(folder)):
        if not (folder / MANIFEST).is_file():
            raise InputError(f"--out {options.out!r} is neither a new folder nor a job. Name a new one.")
        if others := packing.foreign_files(folder):
            raise InputError(f"{others[0]} is no part of the job, and would be lost. Move it, or name a new folder.")
        if not options.force:
            raise InputError(f"{folder} is a job already. Pass --force to replace it and its recordings.")
    with progress.shown():
        spec = spec_from(options)
        is_named = names_precision(options)
        model = open_model(spec, DEVICE, precision_given=is_named)
        case = model.case(max(model.ranks))
        order = packing.Order(case, model.spec.precisions, is_named, model.typical(max(model.ranks)), describe(model))
        try:
            packing.pack(order, folder)
        except Nonconforming as error:
            print(f"trtconform: {error}", file=sys.stderr)
            return 1
    print(
        f"{order.description}\nwrote {folder}/. Copy it to the device, and run there:\n  python3 {folder.name}/run.py"
    )
    print(f"Then copy its recordings/ back, and run here:\n  trtconform check {folder}")
    return 0


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and not any(folder.iterdir())
