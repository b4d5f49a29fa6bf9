"""The plugin's options.

Names such as --backend are common, and pytest refuses two options of one name. So each is also there as
--trtconform-NAME, and the short name is claimed only in a run that uses it and whose project has not defined it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pytest

from trtconform._util.parsing import (
    for_argparse,
    list_of,
    parse_bytes,
    parse_count,
    parse_ranks,
    parse_share,
    parse_time,
)
from trtconform.errors import InputError
from trtconform.model.precision import DEFAULT_PRECISIONS, Precision


@dataclass(frozen=True)
class Settings:
    """The values of the options, as the ``trtconform_settings`` fixture gives them."""

    backend: str = "auto"
    tensorrt_python: str | None = None
    precision: tuple[Precision, ...] = DEFAULT_PRECISIONS
    ranks: tuple[int, ...] | None = None
    size: str = "small"
    sequence: int | None = None
    batch: int | None = None
    workspace: int | None = None
    rank_timeout: float = 300.0
    rank_stacks: float = math.inf
    update_golden: bool = False
    golden_dir: Path | None = None
    report_dir: Path | None = None
    save_outputs: Path | None = None
    flush_l2: bool = False
    no_gpu_sharing: bool = False
    gate: bool = False
    baseline: Path | None = None
    gate_threshold: float | None = None
    triage: bool = False
    save_plans: Path | None = None
    plugin: Sequence[str] = ()
    node_features: str | None = None
    edges: str | None = None
    operators: tuple[str, ...] = ()
    known_issues: Sequence[Path] = ()
    workers: int | None = None
    case_timeout: float = 60.0


def _seconds(text: str) -> float:
    try:
        return parse_time(text) or math.inf
    except InputError as error:
        raise InputError(f"{error} 0 means never.") from None


def _folder(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _option(metavar: str, parse: Callable[[str], object], help: str) -> dict[str, Any]:
    return {"metavar": metavar, "type": for_argparse(parse), "help": help}


OPTIONS: dict[str, dict[str, Any]] = {
    "backend": {
        "choices": ("auto", "tensorrt", "cpu"),
        "type": str.lower,
        "help": "what runs the engines (default auto: tensorrt where there is a GPU)",
    },
    "tensorrt-python": _option(
        "PATH", str, "the Python whose TensorRT builds and runs the engines (default: this one)"
    ),
    "precision": _option("LIST", list_of(Precision.parse), "fp32,fp16,bf16 (the default), tf32, fp8, int8 or int4"),
    "ranks": _option("LIST", parse_ranks, "the rank counts to run, such as 1,2,4"),
    "size": {"choices": ("small", "full"), "type": str.lower, "help": "of the shipped workloads (default small)"},
    "sequence": _option("N", parse_count, "the longest sequence of the shipped workloads"),
    "batch": _option("N", parse_count, "the batch of the shipped workloads"),
    "workspace": _option("SIZE", parse_bytes, "TensorRT's workspace limit, such as 512M"),
    "rank-timeout": _option("SECONDS", _seconds, "end a test that runs longer on its ranks (default 300; 0: never)"),
    "rank-stacks": _option("SECONDS", _seconds, "print the stacks of the ranks this often while a test runs"),
    "update-golden": {"action": "store_true", "help": "write missing, stale and damaged goldens, from the oracle"},
    "golden-dir": _option("DIR", _folder, "where the goldens are (default golden/ in pytest's rootdir)"),
    "report-dir": _option("DIR", _folder, "where results.json goes (default reports/ in pytest's rootdir)"),
    "save-outputs": _option("DIR", _folder, "save every output that is held against a golden, as .npy"),
    "flush-l2": {"action": "store_true", "help": "flush the GPU's L2 cache before each timed round"},
    "no-gpu-sharing": {"action": "store_true", "help": "refuse to put several ranks on one GPU"},
    "gate": {"action": "store_true", "help": "hold the run against the baseline pinned for this kind of machine"},
    "baseline": _option("PATH", _folder, "for --gate: results, or a folder of baselines (default reports/baselines/)"),
    "gate-threshold": _option("SHARE", parse_share, "how much slower or larger fails the gate (default 10%%)"),
    "triage": {"action": "store_true", "help": "on a failure, find whose fault it is and write a bug report"},
    "save-plans": _option("DIR", _folder, "save every plan that TensorRT builds, as CASE-PRECISION.plan"),
    "plugin": _option(
        "SOURCE", str, "load TensorRT plugins: MODULE[:NAME], FILE.py[:NAME] or LIB.so[:INIT[:NAMESPACE]]"
    )
    | {"action": "append"},
    "node-features": _option("DATA", str, "your own features for the scatter-add workload: a file, or a JSON list"),
    "edges": _option("DATA", str, "your own [source, target] pairs for it, counted from 0"),
    "operators": _option(
        "LIST", list_of(str.strip), "of ONNX's node tests: all, sample, or operators such as Conv,Resize"
    ),
    "known-issues": _option("FILE", _folder, "a further file of expected failures") | {"action": "append"},
    "workers": _option(
        "N",
        parse_count,
        "the most processes for node tests and patterns (default: one a core up to 16; 1 on full TensorRT)",
    ),
    "case-timeout": _option("SECONDS", _seconds, "for one node test or pattern (default 60; 0: never)"),
}

PATH_FLAGS = {
    f"--{prefix}{name}"
    for name, spec in OPTIONS.items()
    if spec.get("metavar") in ("DIR", "FILE", "PATH", "SOURCE", "DATA")
    for prefix in ("", "trtconform-")
}


def mentioned(args: Sequence[str], flag: str) -> bool:
    """Whether a flag is among the arguments, in either spelling."""
    return any(str(arg).partition("=")[0] == flag for arg in args)


def values_among(args: Sequence[str]) -> list[str]:
    """The arguments that are values of our options, which pytest takes for paths until the options are added."""
    flags = {f"--{prefix}{name}" for name, spec in OPTIONS.items() if "type" in spec for prefix in ("", "trtconform-")}
    return [value for flag, value in itertools.pairwise(args) if flag in flags]


def add_options(parser: pytest.Parser, args: Sequence[str]) -> list[str]:
    """Returns the short names that the project has taken for itself."""
    taken = [f"--{name}" for name in OPTIONS if _taken(parser, f"--{name}")]
    helping = mentioned(args, "-h") or mentioned(args, "--help")
    group = parser.getgroup("trtconform", "trtconform: TensorRT conformance")
    for name, spec in OPTIONS.items():
        flags = [f"--trtconform-{name}"]
        if (helping or mentioned(args, f"--{name}")) and f"--{name}" not in taken:
            flags.insert(0, f"--{name}")
        group.addoption(*flags, dest=f"trtconform_{name.replace('-', '_')}", default=None, **spec)
    return taken


def _taken(parser: pytest.Parser, flag: str) -> bool:
    return any(flag in option.names() for group in (*parser._groups, parser._anonymous) for option in group.options)


def settings_of(config: pytest.Config) -> Settings:
    """The values of the options, with the defaults of those that were not given."""
    values = {field.name: getattr(config.option, f"trtconform_{field.name}", None) for field in fields(Settings)}
    if values["baseline"]:
        values["gate"] = True
    return Settings(**{name: value for name, value in values.items() if value is not None})
