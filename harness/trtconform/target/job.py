"""A job on the device: ``python3 JOB/run.py`` builds and runs its engines, and records what they do.

``job.json`` has a run for each precision, and the calls that every engine takes. Each run gets a process of its own,
so that a crash or a hang is recorded too. docs/reference/jobs.md gives the format.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import BuildError, InputError, RunError, SetupError, TrtconformError
from . import archive, inspector, plan_files, rounds, tf32
from .recipe import Recipe
from .release import Release
from .remote import Remote

FORMAT = 1
"""Of a job and of its recordings."""
MANIFEST = "job.json"
INPUTS = "inputs.zip"
RECORDINGS = "recordings"
_TIMINGS = "timing.cache"
_MOST_TRACED_BYTES = 1 << 30
_USUAL_TIMEOUT = 3600.0


def digest_of(path: Path) -> str:
    """The SHA-256 of a file."""
    sha = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 24), b""):
            sha.update(block)
    return sha.hexdigest()


class Job:
    """A job's folder. Opening it checks that its files are those that were packed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / MANIFEST
        if not path.exists():
            raise InputError(
                f"{folder} is a folder, and has no {MANIFEST}. Name a model, or a job of `trtconform pack`."
            )
        try:
            self.manifest: dict[str, Any] = json.loads(path.read_bytes())
            if self.manifest["format"] > FORMAT:
                raise InputError(f"{path} has format {self.manifest['format']}, from a later trtconform. Upgrade.")
            files = dict(self.manifest["files"])
            changed = [name for name in files if not self._is_intact(name, files[name])]
        except archive.DAMAGE as error:
            raise InputError(f"{path} is damaged ({error!s:.120}). Copy the whole job again.") from None
        if changed:
            raise InputError(f"{folder / changed[0]} is missing, or is not as it was packed. Copy the whole job again.")
        self.digest = hashlib.sha256(json.dumps(self.manifest, sort_keys=True).encode()).hexdigest()
        """What ties a recording to this job."""

    def _is_intact(self, name: str, digest: str) -> bool:
        path = self.folder / name
        return Path(name).name == name and path.is_file() and digest_of(path) == digest

    def file(self, name: str) -> Path:
        """One of the files that were packed."""
        if name not in self.manifest["files"]:
            raise InputError(f"{self.folder / MANIFEST} names {name!r}, which was not packed. Pack the job again.")
        return self.folder / name

    def recording_path(self, run: Mapping[str, Any]) -> Path:
        return self.folder / RECORDINGS / f"{Path(run['id']).name}.zip"


class _Recorder:
    """One run of a job."""

    def __init__(self, job: Job, run: Mapping[str, Any], timeout: float, stack: contextlib.ExitStack) -> None:
        self._job = job
        self._run = run
        self._timeout = timeout
        self._stack = stack
        self._inputs = archive.Archive(job.file(INPUTS))
        self._outputs = job.manifest["outputs"]
        plan = job.manifest["case"]["engine"]
        self._given = plan_files.split(job.file(plan).read_bytes())[1] if plan else None
        self._session = self._start(with_tf32=bool(plan) or run["tf32"])
        if self._given is not None and not self._session.fits_this_process(self._given):
            stack.close()
            self._session = self._start(with_tf32=False)
        self.facts = self._session.facts()
        if self.facts["gpu"] is None:
            raise SetupError("there is no NVIDIA GPU here. Check the driver and CUDA_VISIBLE_DEVICES.")
        self._release = Release(self.facts["module"], self.facts["version"])
        variants = run["variants"]
        is_strong = "strong" in variants and (self._release.types_strongly or len(variants) == 1)
        self.typing = "strong" if is_strong else next(name for name in variants if name != "strong")
        self._variant = variants[self.typing]
        self._position = 0
        self.problem = ""

    def _start(self, *, with_tf32: bool) -> Any:
        remote = Remote(sys.executable, {**os.environ, **tf32.environment(with_tf32)}, self._timeout)
        self._stack.callback(remote.close)
        for method, file, *arguments in self._job.manifest["plugins"]:
            load = remote.session.load_file if method == "load_file" else remote.session.load_library
            load(str(self._job.file(file).absolute()), *arguments)
        return remote.session

    def entries(self) -> Iterator[dict[str, Any]]:
        """The recording. Whatever the engine does ends up in it. Only bad input is raised."""
        error = None
        try:
            yield from self._engine_entries()
        except TrtconformError as problem:
            if problem.failure is None:
                raise
            error = [type(problem).__name__, str(problem.failure), str(problem)]
            self.problem = str(problem)
        yield {"entry": "ended", "error": error, "position": self._position}

    def _engine_entries(self) -> Iterator[dict[str, Any]]:
        started: dict[str, Any] = {"entry": "started"}
        if self._given is None:
            begun = time.perf_counter()
            built = self._build(Recipe(**self._variant["recipe"]))
            plan = built["plan"]
            started.update(build_seconds=time.perf_counter() - begun, calibration_cache=built["calibration_cache"])
        else:
            plan = self._given
            started["plan"] = self._session.describe(plan, self._job.manifest["case"]["engine"])
        begun = time.perf_counter()
        engine = self._session.load(plan)
        started.update(load_seconds=time.perf_counter() - begun, plan_bytes=len(plan), layers=engine.layers())
        if self._given is not None:
            engine.call_as(self._job.manifest["inputs"], self._outputs)
        debug, obstacle = self._debug_engine(engine, started["layers"])
        yield started
        launch: Any = None
        for index, call in enumerate(self._job.manifest["calls"]):
            self._position = call["position"]
            carried = {name: launch.buffer(output) for name, output in call["carried"].items()}
            inputs = {**self._inputs[call["inputs"]], **carried}
            launch = engine.prepare(inputs, call["profile"], self._outputs)
            entry = {"entry": "call", "index": index, "seconds": launch.run()}
            if call["token"] in (0, 1):  # the first run in a profile compiles kernels
                entry["seconds"] = launch.run()
            if call["timed"]:
                entry["timing"] = rounds.measure(launch, rounds.OneRank(), rounds.Effort())
            entry["outputs"] = launch.outputs()
            if call["traced"] and self._variant["kernels"]:
                values = {**inputs, **{name: buffer.read() for name, buffer in carried.items()}}
                entry.update(self._trace(debug, values, call["profile"]) if debug else {"obstacle": obstacle})
            yield entry

    def _build(self, recipe: Recipe) -> dict[str, Any]:
        path = self._job.folder / RECORDINGS / _TIMINGS
        timings = None
        if self._release.times_tactics:
            timings = path.read_bytes() if path.is_file() else b""
        calibration = self._job.manifest.get("calibration") or range(self._job.manifest["samples"])
        samples = [self._inputs[index] for index in calibration] if recipe.calibrates else []
        built = self._session.build(str(self._job.file(self._variant["graph"])), recipe, samples, timings)
        if built["timings"]:
            path.write_bytes(built["timings"])  # TensorRT ignores one that is cut off
        return built

    def _debug_engine(self, engine: Any, layers: str) -> tuple[Any, str]:
        """The engine that shows its inner tensors, or why there is none."""
        if self._given is not None or not self._variant["kernels"]:
            return engine, ""
        outputs = {}
        if not self._release.shows_unfused_tensors:
            outputs = inspector.tensors_between(inspector.read_layers(layers), self._variant["tensors"])
            if not outputs:
                return None, inspector.NOTHING_BETWEEN
        try:
            recipe = Recipe(**{**self._variant["recipe"], "debug": True, "debug_outputs": outputs})
            return self._session.load(self._build(recipe)["plan"]), ""
        except (BuildError, RunError) as error:
            return None, f"its debug engine could not be made: {error}"

    def _trace(self, debug: Any, inputs: Mapping[str, Any], profile: int) -> dict[str, Any]:
        try:
            return {"trace": debug.prepare(inputs, profile, self._outputs).trace(_MOST_TRACED_BYTES)}
        except RunError as error:
            return {"obstacle": str(error)}


def record(job: Job, run: Mapping[str, Any], timeout: float) -> str:
    """Write one run's recording. Returns a line on how it went."""
    path = job.recording_path(run)
    with contextlib.ExitStack() as stack:
        recorder = _Recorder(job, run, timeout, stack)
        header = {"format": FORMAT, "job": job.digest, "run": run["id"], "typing": recorder.typing}
        archive.write(path, {**header, "facts": recorder.facts}, recorder.entries())
    release = Release(recorder.facts["module"], recorder.facts["version"])
    outcome = recorder.problem.partition("\n")[0] or "ran"
    return f"{run['id']}, by {release} on {recorder.facts['gpu']['name']}: {outcome}"


def main(folder: Path) -> int:
    """0 once every run is recorded, whatever its engine did. 2 for bad input."""
    parser = argparse.ArgumentParser(description="Build and run this job's engines, and record what they do.")
    parser.add_argument("--only", metavar="PRECISION", type=str.lower, help="record just this run")
    hung = f"the seconds without progress after which TensorRT counts as hung (default {_USUAL_TIMEOUT:g})"
    parser.add_argument("--timeout", metavar="SECONDS", type=float, default=_USUAL_TIMEOUT, help=hung)
    options = parser.parse_args()
    try:
        job = Job(folder)
        runs = [run for run in job.manifest["runs"] if options.only in (None, run["id"])]
        if not runs:
            known = ", ".join(run["id"] for run in job.manifest["runs"])
            raise InputError(f"the job has no run {options.only!r}. Use one of {known}.")
        if not options.timeout > 0:
            raise InputError(f"--timeout is {options.timeout:g}. Give a number of seconds above 0.")
        _set_aside([job.recording_path(run) for run in runs])
        for run in runs:
            print(f"{run['id']}: building and running", flush=True)
            print(record(job, run, options.timeout), flush=True)
    except TrtconformError as error:
        print(f"run.py: {error}", file=sys.stderr)
        return 2
    print(f"Nothing is judged yet. Copy {folder / RECORDINGS} back into the job, and run `trtconform check JOB`.")
    return 0


def _set_aside(paths: list[Path]) -> None:
    """If this run breaks off, an earlier one's recordings must not pass for its own."""
    try:
        for path in filter(Path.exists, paths):
            path.replace(path.with_suffix(".previous"))
    except OSError as error:
        raise InputError(f"cannot write in {paths[0].parent}: {error.strerror}. Make the job writable.") from None
