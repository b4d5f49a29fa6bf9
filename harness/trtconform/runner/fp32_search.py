"""``keep_fp32 = "auto"``: finding a small set of nodes that have to stay in fp32.

Those that overflow or meet outliers are read off the oracle's values, and those in a type that TensorRT refuses off
its parser and the findings. Only if the graph is still inaccurate is there a search, in which the pipeline tries sets
of nodes on the cpu backend.
"""

import functools
import glob
import json
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from trtconform import pipeline
from trtconform._util import progress, tensors
from trtconform._util.memo import per_object
from trtconform._util.shrinking import shrink
from trtconform.backends import choice, sessions
from trtconform.backends.cpu.backend import CpuBackend
from trtconform.backends.tensorrt.parsing import refused_operators
from trtconform.case import Case
from trtconform.compare.budget import measure_budget, of_probabilities
from trtconform.compare.limits import CEILINGS
from trtconform.diagnose.known import shapes_of
from trtconform.execute.executing import execute
from trtconform.findings.matching import nodes_that_need_fp32
from trtconform.graph import fp32_regions, walk
from trtconform.graph.fp32_regions import AUTO
from trtconform.graph.modelopt import blackwell_format
from trtconform.graph.quantized import after_quantizers, is_quantized
from trtconform.graph.retype import retype
from trtconform.graph.types import FLOAT, HALF_TYPES, element_types
from trtconform.graph.uses import are_probabilities
from trtconform.model.precision import Precision
from trtconform.model.recording import Ended, Run
from trtconform.model.samples import Sample, shaping
from trtconform.model.settings import BuilderSettings
from trtconform.model.summation import Summation
from trtconform.plugins import catalog
from trtconform.prepare.conversion import converted
from trtconform.prepare.converted import ON_ONE_DEVICE, WITHOUT_SOURCE, trial_of
from trtconform.prepare.datasets import can_stream, with_failed_samples
from trtconform.prepare.preparing import prepare
from trtconform.prepare.sharding import unrolled
from trtconform.prepare.typing import is_calibrated
from trtconform.processes.world import World
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.reference.ranges import RangeWatcher, around_outliers

_SECONDS = 300.0
_PASSES_OVER_A_DATASET = 3
_OF_THE_CEILING = 0.5
"""The share that the cpu backend may use. A correct engine may have twice its error."""
_UNRELATED = 2.0
"""Values change their quantization level in any precision. That does not explain an error beyond this."""


def in_precision(case: Case, precision: Precision) -> Case:
    """The case as it is built in a precision: converted, and with the nodes that ``auto`` stands for.

    The same arguments give the same object, and a case that this has returned is returned as it is.
    """
    case = converted(case, precision)
    return _with_nodes_found(case, precision) if AUTO in case.keep_fp32 else case


@per_object
def _with_nodes_found(case: Case, precision: Precision) -> Case:
    named = case.replace(keep_fp32=[pattern for pattern in case.keep_fp32 if pattern != AUTO])
    if precision.dtype.itemsize > 2 or blackwell_format(case.graph):
        return named
    found = _search(named, precision)
    for _ in range(_PASSES_OVER_A_DATASET if case.dataset and can_stream(case) and not precision.quantized else 0):
        trial = trial_of(found, **WITHOUT_SOURCE, dataset=case.dataset, layers=False, builder=BuilderSettings())
        harder = with_failed_samples(named, pipeline.run(prepare(trial, precision, World()), CpuBackend(), World()))
        if harder is named:
            break
        found = _search(named := harder, precision)
    return found


def keeping(case: Case, labels: Collection[str]) -> Case:
    """The case with these nodes in fp32 too."""
    return case.replace(keep_fp32=(*case.keep_fp32, *map(glob.escape, labels)))


def fewest_nodes(case: Case, suffice: Callable[[Case], bool], deadline: float) -> list[str] | None:
    """The labels of few nodes with which in fp32 a case passes `suffice`. None if it does not even with all.

    Whole operator types are ruled out first: the same few go wrong in every layer of a model.
    """
    operators = _float_nodes(case)

    def holds(labels: Sequence[str]) -> bool:
        progress.report(f"{case.name}: trying {len(labels)} nodes in fp32")
        return suffice(keeping(case, labels))

    def of(kinds: Collection[str]) -> list[str]:
        return [label for label, operator in operators.items() if operator in kinds]

    if not holds(list(operators)):
        return None
    kinds, _ = shrink(list(dict.fromkeys(operators.values())), lambda kinds: holds(of(kinds)), deadline)
    return shrink(of(kinds), holds, deadline)[0]


def _search(case: Case, precision: Precision) -> Case:
    progress.report(f"{case.name} in {precision}: looking for the nodes that need fp32")
    case.register_plugins()
    whole = trial_of(unrolled(case), **WITHOUT_SOURCE, **ON_ONE_DEVICE, decode=0, cache={}, layers=False)
    whole = whole.replace(builder=BuilderSettings(), samples=(), steps=whole.all_steps)
    tried = precision.compute if is_calibrated(case, precision) else precision
    oracles = {sample: _oracle(whole, sample, precision) for sample in whole.samples}
    exact = {sample.name: values for sample, (values, _) in oracles.items()}
    for_tensorrt = {"for a type that TensorRT refuses": _refused(case, precision)}
    if not case.is_mixed:
        known = nodes_that_need_fp32(str(sessions.release()), precision.compute, shapes_of(case))
        for_tensorrt["for a known fault of TensorRT"] = set(map(walk.label, known))

    def on(samples: Collection[Sample], reasons: Mapping[str, set[str]]) -> Case:
        steps = [step for step in whole.all_steps if step.sample in samples]
        return keeping(whole.replace(samples=(), steps=steps), set().union(*reasons.values()))

    # Goldens record the nodes, so an extra sample has a say only if it would fail.
    suffice = functools.partial(_is_accurate, precision=tried, exact=exact, share=_OF_THE_CEILING)
    searched: set[str] = set()
    for samples in (shaping(whole.samples), whole.samples):
        overflowing, outliers = _by_range(whole, [oracles[sample][1] for sample in samples])
        reasons = {"for overflow": overflowing, **for_tensorrt, "for outliers": outliers, "for accuracy": searched}
        if samples and not suffice(first := on(samples, reasons)):
            searched.update(fewest_nodes(first, suffice, time.monotonic() + _SECONDS) or ())
        rest = set(whole.samples).difference(samples)
        if not rest or _is_accurate(on(rest, reasons), tried, exact, share=1.0):
            break
    patterns = _patterns(case, {label.partition("@rank")[0] for labels in reasons.values() for label in labels})
    found = case.replace(keep_fp32=(*case.keep_fp32, *patterns))
    if precision.quantized and not patterns:
        return found
    return found.replace(notes=[*case.notes, _note(case, patterns, precision, reasons)])


def _oracle(case: Case, sample: Sample, precision: Precision) -> tuple[tensors.Tensors, RangeWatcher]:
    """The outputs in float64 and, for fp16, the nodes that meet large values."""
    watcher = RangeWatcher()
    hook = watcher if precision.compute == Precision.FP16 else None
    return evaluate(case.graph, sample.inputs, hook=hook).values, watcher


def _by_range(case: Case, watchers: Sequence[RangeWatcher]) -> tuple[set[str], set[str]]:
    """The nodes that overflow, and the others that meet outliers."""
    overflowing = {label for watcher in watchers for label in watcher.overflowing}
    if is_quantized(case.graph):  # beside the loss by quantizing, outliers in fp32 would gain nothing
        return overflowing, set()
    coarse = {label for watcher in watchers for label in watcher.coarse}
    return overflowing, around_outliers(case.graph.graph, coarse) - overflowing


def _is_accurate(case: Case, precision: Precision, exact: Mapping[str, tensors.Tensors], share: float) -> bool:
    """Whether the error is within a `share` of the ceiling. That takes one run, where an error budget takes many."""
    prepared = prepare(case, precision, World())
    if case.tolerances:
        return not pipeline.run(prepared, CpuBackend(), World(), pipeline.Options(searching=True)).failed
    noisy = after_quantizers(case.graph)
    masks = {value.name for value in case.graph.graph.outputs if are_probabilities(value)}
    for entry in execute(prepared, CpuBackend(), World()):
        if isinstance(entry, Ended) and entry.error:
            return False
        if not isinstance(entry, Run):
            continue
        for name, expected in exact[prepared.steps[entry.position].sample.name].items():
            actual = entry.outputs[name]
            if not tensors.is_float(tensors.dtype_of(expected)) or actual.shape != expected.shape:
                continue  # a near tie may fall either way in any precision
            limit = _UNRELATED if name in noisy else share * CEILINGS[precision.compute]
            if expected.size and _error(actual, tensors.to_host(expected), is_mask=name in masks) > limit:
                return False
    return True


def _error(actual: np.ndarray, expected: np.ndarray, *, is_mask: bool) -> float:
    """By the measure with which a run finds that a model loses too much accuracy."""
    with np.errstate(all="ignore"):
        budget = measure_budget(expected, actual, actual.dtype, Summation(), levels=0)
    if budget.overflows:
        return math.inf
    return (of_probabilities(budget, expected) if is_mask else budget).error_for_the_ceiling


def _float_nodes(case: Case) -> dict[str, str]:
    """By label, the operators of the nodes that retyping changes. Its inputs and outputs come last, as two kinds."""
    floats = {value for value, dtype in element_types(case.graph).items() if dtype in (FLOAT, *HALF_TYPES)}
    return {
        walk.label(node): node.op_type
        for node in walk.all_nodes(case.graph.graph)
        if node.op_type != "Constant" and not floats.isdisjoint((*node.inputs, *node.outputs))
    } | {port: port.partition(":")[0] for port in fp32_regions.float_ports(case.graph.graph)}


def _refused(case: Case, precision: Precision) -> set[str]:
    """The nodes of the operators that TensorRT's parser takes in fp32 and not in the precision."""
    if case.is_mixed or choice.why_no_builder() or catalog.candidates(case.graph):
        return set()
    operators = _float_nodes(case)
    tried: set[str] = set()
    while True:
        labels = {label for label, operator in operators.items() if operator in tried}
        refused = refused_operators(retype(case.graph, precision, keep_fp32=keeping(case, labels).keep_fp32).graph)
        if refused <= tried:
            return {label for label in labels if operators[label] not in refused}
        tried |= refused


def _patterns(case: Case, labels: set[str]) -> list[str]:
    """For `keep_fp32`, in the graph's order: an operator type where all its nodes are meant, and else their labels."""
    operators = _float_nodes(case)
    nodes = list(walk.all_nodes(case.graph.graph))
    partly = {node.op_type for node in nodes if walk.label(node) not in labels} | set(map(walk.label, nodes))
    partly |= {"input", "output"}
    chosen = (label for label in operators if label in labels)
    return list(
        dict.fromkeys(glob.escape(label) if operators[label] in partly else operators[label] for label in chosen)
    )


def _note(case: Case, patterns: Sequence[str], precision: Precision, reasons: Mapping[str, set[str]]) -> str:
    subject = f"{case.name} in {precision}"
    if not patterns:
        return f"{subject}: auto found no node that needs fp32"
    marked = fp32_regions.marked_nodes(case.graph.graph, patterns)
    counts = Counter(node.op_type for node in walk.all_nodes(case.graph.graph) if walk.label(node) in marked)
    ports = sorted(fp32_regions.marked_ports(case.graph.graph, patterns))
    kinds = ", ".join([*(f"{count} {operator}" for operator, count in counts.most_common()), *map(repr, ports)])
    why = " and ".join(reason for reason, labels in reasons.items() if labels)
    text = f"{subject}: auto keeps {counts.total()} of {len(case.graph.graph)} nodes in fp32, {why} ({kinds})"
    if precision.quantized:  # a product in such a list would not be quantized
        return text
    return f"{text}: keep_fp32 = {json.dumps([*case.keep_fp32, *patterns], ensure_ascii=False)}"
