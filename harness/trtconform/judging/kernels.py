"""Judging an engine kernel by kernel, each from the engine's own inputs to it."""

import dataclasses
import functools
from typing import Any

from trtconform._util import progress, tensors
from trtconform._util.plurals import first_few
from trtconform.errors import BuildError, InputError
from trtconform.judging.context import Context
from trtconform.model.checklist import AS_ONE_KERNEL, OWN_INPUTS, Check, Subject
from trtconform.model.kernel_verdict import LayersVerdict, of_ranks
from trtconform.model.recording import DebugRun, Trace
from trtconform.model.samples import Sample
from trtconform.parallel.placement import part_of
from trtconform.reference import instability
from trtconform.reference.kernels.blocks import TooManyScores
from trtconform.reference.kernels.exchanges import between_exchanges
from trtconform.reference.kernels.graph import KernelGraph
from trtconform.reference.kernels.judging import judge_trace
from trtconform.reference.quantized_outputs import judge_as_one_kernel
from trtconform.reference.sharding.exchanges import with_collectives

_KERNELS_IN_A_NOTE = 3
_SHOWS_NOTHING = (
    "a plan shows its inner tensors only if it was built with debug tensors and the detailed verbosity. "
    "TensorRT-RTX 1.6 hands over only those of mark_unfused_tensors_as_debug_tensors"
)


class KernelJudge:
    """Each rank judges its own kernels, and what each collective delivered from what the ranks sent."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: dict[tuple[str, str], LayersVerdict] = {}

    @functools.cached_property
    def _graph(self) -> KernelGraph:
        prepared = self._context.prepared
        arithmetic = self._context.arithmetic
        graph = prepared.build.for_debugging.typed.graph if prepared.build else prepared.case.graph
        if prepared.case.is_mixed:
            return KernelGraph.mixed(between_exchanges(graph), prepared.precision, arithmetic, prepared.case.keep_fp32)
        return KernelGraph(between_exchanges(graph), prepared.precision, arithmetic)

    def verdict(self, sample: Sample, debug: DebugRun) -> LayersVerdict:
        """The verdict on one run of the debug engine, for the worst rank. All ranks call this."""
        if debug.trace is None:
            return LayersVerdict(note=debug.obstacle, sample=sample.name)
        world = self._context.world
        build = self._context.prepared.build
        if build is None and not self._has_inner_tensors(debug.trace):
            return LayersVerdict(note=_SHOWS_NOTHING, sample=sample.name)
        inputs = dict(sample.inputs)
        for name, placement in build.placements.items() if build else ():
            if name in inputs:
                inputs[name] = part_of(name, inputs[name], placement, world.rank, world.size)
        seen = {**debug.trace.outputs, **inputs}
        key = (sample.name, tensors.digest(debug.trace.outputs))
        if key not in self._known:  # the largest sample comes twice
            self._known[key] = self._judge(sample, seen, debug.trace)
        verdict = dataclasses.replace(self._known[key], sample=sample.name)
        verdict = with_collectives(verdict, build.graph, seen, world) if build else verdict
        return of_ranks(world.allgather(_for_the_engine(verdict, debug) if build else verdict))

    def _has_inner_tensors(self, trace: Trace) -> bool:
        if trace.named is None:
            return any(kernel.tensors for kernel in trace.kernels)
        return any(name in self._graph.values for name in trace.named.keys() - trace.outputs.keys())

    def _judge(self, sample: Sample, seen: tensors.Tensors, trace: Trace) -> LayersVerdict:
        prepared = self._context.prepared
        progress.report(f"{prepared.case.name} in {prepared.precision}: judging the kernels on {sample.name}")
        try:
            graph = self._graph
            outputs = {name: trace.outputs[name] for name in graph.signature.outputs}
            named = trace.named and {name: array for name, array in trace.named.items() if name in graph.values}
            inputs = {name: seen[name] for name in graph.signature.inputs}
            return judge_trace(graph, inputs, dataclasses.replace(trace, outputs=outputs, named=named))
        except (BuildError, TooManyScores) as error:
            return LayersVerdict(note=str(error))
        except MemoryError:
            return LayersVerdict(note=f"the sample {sample.name} takes too much memory. Use smaller shapes")


def _for_the_engine(verdict: LayersVerdict, debug: DebugRun) -> LayersVerdict:
    """What the verdict on a debug engine says of the engine itself, which may have other kernels and bits."""
    if not verdict.steps:
        return verdict
    others = first_few(map(repr, debug.other_kernels), _KERNELS_IN_A_NOTE)
    if debug.same_outputs:
        has_more_outputs = debug.trace is not None and debug.trace.named is not None and debug.trace.kernels
        layers = f"other kernels for {others}" if others else "the engine's kernels"
        note = f"the debug engine has {layers}, and gives the engine's bits" if has_more_outputs else verdict.note
        return dataclasses.replace(verdict, note=verdict.note or note)
    wrong = verdict.first_wrong
    if wrong and wrong.kernels and wrong.kernels[-1] in debug.own_kernels:
        note = f"the debug engine is wrong in {wrong.kernels[-1]}, a kernel that the engine does not have: {wrong}"
        return LayersVerdict(note=note, sample=verdict.sample)
    if wrong:
        note = "the debug engine's outputs differ from the engine's, but the engine has this kernel too"
    elif others:
        note = f"the debug engine gives other bits, and has other kernels for {others}. Only the outputs show those"
    else:
        note = "the debug engine has the engine's kernels and gives other bits, so its right kernels excuse nothing"
    nodes = sum(len(step.nodes) for step in verdict.steps) or 1
    shared = sum(len(step.nodes) for step in verdict.steps if set(step.kernels).isdisjoint(debug.own_kernels))
    return dataclasses.replace(verdict, same_outputs=False, share=verdict.share * shared / nodes, note=note)


def as_one_kernel(context: Context, sample: Sample, outputs: tensors.Tensors) -> LayersVerdict:
    """For a shallow quantized graph whose engine cannot be looked into."""
    prepared = context.prepared
    case = prepared.case
    try:
        found = judge_as_one_kernel(
            case.graph, case.keep_fp32, prepared.precision, sample.inputs, outputs, context.arithmetic
        )
    except (BuildError, InputError) as error:
        found = LayersVerdict(note=str(error))
    if found.failed and not found.first_wrong:  # the outputs' own verdict says so
        found = LayersVerdict(note="the model overflows")
    return dataclasses.replace(found, sample=sample.name)


def kernel_check(
    context: Context,
    verdict: LayersVerdict,
    position: int = 0,
    subject: Subject = Subject.KERNELS,
    name: str = "",
    against: str = OWN_INPUTS,
) -> Check:
    """The check that has a verdict kernel by kernel."""
    prepared = context.prepared
    case = prepared.case
    facts: dict[str, Any]
    place: dict[str, Any] = {"sample": verdict.sample, "position": position}
    if not verdict.steps:
        return Check.not_judged(subject, name, against, why=f"{case.name}: {verdict}", **place)
    notes = (f"{case.name}: {verdict.note}",) if verdict.note and not verdict.failed else ()
    if not verdict.failed:
        details = verdict if subject == Subject.KERNELS and name != AS_ONE_KERNEL else None
        facts = {"headroom": verdict.headroom, "details": details, "notes": notes}
        return Check.on(subject, name, against, problem=None, **place, **facts)
    overflows = verdict.first_wrong is None
    advice = instability.remedy(prepared.precision) if overflows else ""
    facts = {"headroom": min(0.0, verdict.headroom), "details": verdict, "by_rounding": overflows, "advice": advice}
    return Check.on(subject, name, against, problem=str(verdict), **place, **facts)
