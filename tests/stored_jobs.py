"""The jobs under tests/jobs, which real TensorRTs have run. Tests without a GPU judge their recordings.

python tests/stored_jobs.py pack               packs them anew, which voids all recordings
python tests/stored_jobs.py NAME PYTHON        on a GPU: has that Python record them, as tests/jobs/JOB/NAME
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import planted
import zoo

from trtconform import seeded
from trtconform.cli.main import main
from trtconform.target import shipping
from trtconform.tools.jobs.packing import RUN_SCRIPT

FOLDER = Path(__file__).parent / "jobs"
JOBS = {
    "cnn": "cnn.onnx --inputs a.npy --inputs b.npy --precision fp32,fp16,bf16,int8",
    "decoder": "decoder.onnx --decode 3 --precision fp16 --no-weakly-typed",
}


def copied(job, recordings, folder):
    """A job as it comes back from a device."""
    shutil.copytree(FOLDER / job, folder, ignore=lambda path, names: [n for n in names if Path(path, n).is_dir()])
    (folder / "run.py").write_text(RUN_SCRIPT)
    shipping.copy_to(folder)
    if recordings:
        shutil.copytree(FOLDER / job / recordings, folder / "recordings")
    return folder


def pack():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        onnx.save(zoo.cnn(), "cnn.onnx")
        onnx.save(planted.decoder(), "decoder.onnx")
        for name in "ab":
            np.save(name, seeded.normal(name, (2, 3, 12, 12)))
        for job, arguments in JOBS.items():
            assert main(["pack", *arguments.split(), "--out", str(FOLDER / job), "--force"]) == 0
            shutil.rmtree(FOLDER / job / shipping.PACKAGE)
            (FOLDER / job / "run.py").unlink()


def record(name, python):
    for job in JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = copied(job, None, Path(scratch, job))
            if subprocess.run([python, folder / "run.py"]).returncode == 0:
                ignored = shutil.ignore_patterns("*.cache")
                shutil.copytree(folder / "recordings", FOLDER / job / name, ignore=ignored, dirs_exist_ok=True)


if __name__ == "__main__":
    pack() if sys.argv[1] == "pack" else record(*sys.argv[1:])
