"""Judging what a device has recorded of a job. Nothing in the job's folder is executed."""

import time
from collections.abc import Iterator
from typing import Any

from trtconform import pipeline
from trtconform.backends.tensorrt.prebuilt import precision_shown, renaming_notes
from trtconform.backends.tensorrt.traces import debug_run_of, trace_of
from trtconform.backends.tensorrt.types import all_from_target
from trtconform.case import Case
from trtconform.errors import InputError, NotJudged
from trtconform.execute.engines import typing_notes
from trtconform.graph.fingerprint import fingerprint
from trtconform.graph.loading import load_graph
from trtconform.graph.retype import own_precision
from trtconform.model.arithmetic import TENSOR_CORES
from trtconform.model.precision import Precision
from trtconform.model.recording import DebugRun, Ended, Entry, ExampleRun, Run, Started, StreamEnded, Token
from trtconform.model.result import Build, CaseResult, Error
from trtconform.prepare.prepared import PreparedCase
from trtconform.prepare.preparing import prepare
from trtconform.processes.world import World
from trtconform.reporting import environment
from trtconform.status import PASSED_OR_BUILT, Status
from trtconform.target import archive, plan_files
from trtconform.target.job import FORMAT, INPUTS, Job
from trtconform.tools.jobs.frozen_case import Json, thaw_variant
from trtconform.tools.jobs.frozen_dataset import example_of, labels_of
from trtconform.tools.timing.latency import summarize

_NONSENSE = (LookupError, TypeError, ValueError, AttributeError)


class Replay:
    """The recording of one run of a job.

    Raises:
        NotJudged: There is none.
        InputError: It is damaged, or belongs to another job or run.
    """

    def __init__(self, job: Job, run: Json, case: Case) -> None:
        path = job.recording_path(run)
        if not path.is_file():
            raise NotJudged(
                f"{path} is missing. Run `python3 {job.folder.name}/run.py` on the device, and copy it here."
            )
        self._job = job
        self._run = run
        self._case = case
        self._file = archive.Archive(path)
        self._inputs = archive.Archive(job.file(INPUTS))
        self._labels = labels_of(job)
        self._timing: Json | None = None
        header = self._file.header
        try:
            if header["format"] > FORMAT:
                raise InputError(f"{path} has format {header['format']}, from a later trtconform. Upgrade trtconform.")
            if (header["job"], header["run"]) != (job.digest, run["id"]):
                raise InputError(f"{path} is the recording of another job or run. Run this job's run.py on the device.")
            self.environment = environment.of_a_device(header["facts"])
            self._typing = next(name for name in run["variants"] if name == header["typing"])
            self.precision = Precision.parse(run["precision"] or self._precision_of_the_plan())
        except (*_NONSENSE, StopIteration) as error:
            raise self._file.damaged(repr(error)) from None

    def _precision_of_the_plan(self) -> Precision:
        plan = self._file[0].get("plan")
        kinds = [kind for side in ("inputs", "outputs") for kind, _ in plan[side].values()] if plan else []
        return precision_shown(plan["layers"] if plan else "{}", kinds) or own_precision(self._case.graph)

    def judge(self) -> CaseResult:
        """The result that `trtconform check` would have had on the device."""
        start = time.monotonic()
        case = thaw_variant(self._case, self._job, self._run, self._typing, self.precision)
        prepared = prepare(case, self.precision, World(), kernels_by_default=True)
        self._require_the_packed_graph(prepared)
        options = pipeline.Options(tensorrt=self.environment["tensorrt"])
        result = pipeline.judge_recording(prepared, self._entries(prepared), "tensorrt", World(), options)
        return result.replace(timing=self._timing, seconds=time.monotonic() - start)

    def _require_the_packed_graph(self, prepared: PreparedCase) -> None:
        """The budget is measured on this release's conversion, and would not be that of another's."""
        if prepared.build is None or self._typing == "weak":
            return
        packed = load_graph(self._job.file(self._run["variants"][self._typing]["graph"]))
        if fingerprint(packed) != fingerprint(prepared.build.typed.graph):
            raise InputError(
                f"the job was packed by trtconform {self._job.manifest['trtconform']}, which converts the model to "
                f"{self.precision} otherwise than this one. Judge it with that release, or pack and run it again."
            )

    def _entries(self, prepared: PreparedCase) -> Iterator[Entry]:
        layers = "{}"
        for index in range(len(self._file)):
            plain = self._file[index]
            try:
                layers = plain.get("layers", layers)
                entry = self._entry(plain, index, prepared, layers)
            except _NONSENSE as error:
                raise self._file.damaged(repr(error)) from None
            yield entry
            if isinstance(entry, ExampleRun) and index == len(self._job.manifest["calls"]) and self._timing:
                yield StreamEnded(self._timing, layers)

    def _entry(self, plain: Json, index: int, prepared: PreparedCase, layers: str) -> Entry:
        if plain["entry"] == "started":
            return self._started(plain, prepared)
        if plain["entry"] == "ended":
            if plain["error"] is None:
                return Ended()
            kind, failure, text = plain["error"]
            if Status(failure) in PASSED_OR_BUILT or not prepared.steps[plain["position"]]:
                raise ValueError(failure)
            return Ended(Error(str(kind), Status(failure), str(text)), plain["position"])
        if plain["index"] != index - 1:
            raise ValueError("a call is missing")
        call = self._job.manifest["calls"][plain["index"]]
        outputs = all_from_target({name: plain["outputs"][name] for name in self._job.manifest["outputs"]})
        debug = None
        if "trace" in plain:
            trace = trace_of(plain["trace"])
            debug = debug_run_of(trace, outputs, layers, {name: trace.outputs[name] for name in outputs})
        elif "obstacle" in plain:
            debug = DebugRun(obstacle=str(plain["obstacle"]))
        if "timing" in plain:
            self._timing = _timing_of(plain["timing"])
        if "example" in call:
            example = example_of(self._inputs, self._labels, call)
            return ExampleRun(*example, outputs)
        if call["token"] is None:
            return Run(call["position"], outputs, debug)
        return Token(call["position"], call["token"], outputs, float(plain["seconds"]), debug)

    def _started(self, plain: Json, prepared: PreparedCase) -> Started:
        layers = plain["layers"]
        if prepared.build is None:
            plan = plain["plan"]
            pairs: dict[str, str] = {}
            for side in ("inputs", "outputs"):
                pairs |= plan_files.paired(side[:-1], self._job.manifest[side], list(plan[side]))
            notes = renaming_notes(prepared.case.name, pairs)
            return Started("tensorrt", TENSOR_CORES, None, notes, layers, may_be_stripped=plan["may_be_stripped"])
        typed = prepared.build.typed
        build = Build(
            rank=0,
            case=prepared.case.name,
            origin="built",
            built_by_rank=0,
            build_seconds=float(plain["build_seconds"]),
            load_seconds=float(plain["load_seconds"]),
            plan_bytes=int(plain["plan_bytes"]),
            plan=prepared.build.options.name,
            plugins={},
            clamped=typed.clamped,
            flushed=typed.flushed,
            kept_fp32=typed.kept,
        )
        notes = typing_notes(prepared.build, layers)
        return Started("tensorrt", TENSOR_CORES, build, notes, layers, str(plain["calibration_cache"]))


def _timing_of(measured: dict[str, Any]) -> Json:
    """As the ``latency`` fixture records it."""
    known = {"clock": "CUDA events", "shared": False, "items_per_second": None, "bandwidth": None}
    return summarize([float(seconds) for seconds in measured["seconds"]]) | measured | known
