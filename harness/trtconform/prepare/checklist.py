"""Writing a case's checklist. Each option, sample and output of the case becomes an item here."""

import dataclasses
from collections.abc import Iterator, Sequence

from trtconform._util import tensors
from trtconform.case import Case
from trtconform.data.metrics import choosing
from trtconform.graph.signature import Profile, Signature
from trtconform.model import checklist
from trtconform.model.checklist import AS_ONE_KERNEL, ERROR_BUDGET, INTERFACE, SHAPES, TENSORS, TOKENS, Item, Subject
from trtconform.model.loss import DEFAULT_MAX_LOSS
from trtconform.model.samples import DECODE, Step
from trtconform.model.settings import Stage
from trtconform.prepare.converted import ConvertedCase
from trtconform.prepare.prepared import PreparedCase
from trtconform.prepare.profiles import covers
from trtconform.prepare.prompts import token_name
from trtconform.reference.quantized_outputs import is_shallow
from trtconform.reference.source_model import float_model_of, original_of


def write_checklist(prepared: PreparedCase, *, kernels: bool, streams: bool) -> tuple[Item, ...]:
    """What a pass must show. It is judged kernel by kernel with `kernels`, and on its dataset if that `streams`."""
    items = [
        *([] if prepared.case.outputs else [engine_item(prepared.profiles)]),
        *model_items(prepared),
        *(_calibrated_items if prepared.calibrated else _output_items)(prepared),
        *_decoding_items(prepared),
        *_kernel_items(prepared, kernels),
        *(_dataset_items(prepared.case) if streams else ()),
        *_lifecycle_items(prepared.case),
    ]
    return tuple(dataclasses.replace(item, ranks=prepared.ranks) for item in items)


def engine_item(profiles: Sequence[Profile]) -> Item:
    """That an engine is built for these profiles and, unless it is only built, runs to the end."""
    ranges = [{name: (span.min, span.max) for name, span in profile.items()} for profile in profiles]
    return Item(Subject.ENGINE, profiles=tuple(ranges))


def model_items(prepared: PreparedCase) -> Iterator[Item]:
    """The items in which no engine has a part."""
    case = prepared.case
    samples = _distinct(prepared.steps)
    if isinstance(case, ConvertedCase) and case.export_verdicts:
        exported = tuple(name for name in samples if name in case.export_verdicts) or tuple(case.export_verdicts)
        yield Item(Subject.EXPORT, "", checklist.MODULE, samples=exported, limit=f"fp32 {ERROR_BUDGET}")
    is_quantized_here = isinstance(case, ConvertedCase) and case.float_case is not None
    if case.against is not None and not (is_quantized_here or prepared.calibrated):
        yield Item(Subject.SOURCE, INTERFACE, checklist.SOURCE_MODEL, limit=_dropped(case))
        if not case.came_sharded:
            yield Item(Subject.SOURCE, SHAPES, checklist.SOURCE_MODEL, samples=samples)
    if prepared.float_model:
        yield from map(of_float_model, prepared.float_model.checklist)
    if prepared.sharding_faults:
        yield Item(Subject.SHARDING, "", checklist.SINGLE_DEVICE, samples=samples)
    if float_model_of(prepared.whole):
        limit = DEFAULT_MAX_LOSS if case.max_loss is None else case.max_loss
        yield Item(Subject.LOSS, "", checklist.FLOAT_MODEL, limit=f"{limit:g}")


def of_float_model(item: Item) -> Item:
    """An item of the float model's own checklist, as it stands on that of the quantized case."""
    return dataclasses.replace(item, subject=Subject.FLOAT_MODEL, name=float_model_name(item.subject, item.name))


def float_model_name(subject: Subject, name: str) -> str:
    """The name of such an item."""
    return f"{subject} {name}".strip()


def held_against(case: Case) -> str:
    """What gives the expected values of a case's outputs."""
    if case.reference:
        return checklist.REFERENCE
    return checklist.SOURCE_MODEL if original_of(case) else checklist.ORACLE


def limit_of(case: Case, output: str) -> str:
    """An output's tolerance, or else its error budget."""
    tolerance = case.tolerances.get(output)
    return f"rtol={tolerance.rtol:g}, atol={tolerance.atol:g}" if tolerance else ERROR_BUDGET


def runs_whole(prepared: PreparedCase, step: Step) -> bool:
    """False for a decoder's long sample that fits the engine only a token at a time."""
    shapes = tensors.shapes(step.sample.inputs)
    return step.kind != DECODE or covers(prepared.profiles, shapes)


def is_decoded(case: Case, step: Step) -> bool:
    """Whether a prefill and single tokens follow this step."""
    return step.kind == DECODE and bool(case.decode)


def _distinct(steps: Sequence[Step]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(step.sample.name for step in steps))


def _dropped(case: Case) -> str:
    return f"all but {', '.join(map(repr, sorted(case.dropped_outputs)))}" if case.dropped_outputs else "all"


def _whole_runs(prepared: PreparedCase) -> tuple[str, ...]:
    return tuple(step.sample.name for step in prepared.steps if runs_whole(prepared, step))


def _output_items(prepared: PreparedCase) -> Iterator[Item]:
    whole = prepared.whole
    runs = _whole_runs(prepared)
    with_equal_rows = tuple(step.sample.name for step in prepared.steps if step.equal_rows)
    for name in Signature.of(whole.graph).outputs if runs else ():
        yield Item(Subject.OUTPUT, name, held_against(whole), samples=runs, limit=limit_of(whole, name))
        if with_equal_rows and name not in whole.tolerances:
            rows = checklist.FIRST_ROW
            yield Item(Subject.EQUAL_ROWS, name, rows, samples=with_equal_rows, limit=ERROR_BUDGET, optional=True)


def _calibrated_items(prepared: PreparedCase) -> Iterator[Item]:
    case = prepared.case
    runs = _whole_runs(prepared)
    for name in Signature.of(case.graph).outputs:
        limit = limit_of(case, name) if name in case.tolerances else "its shape, and no NaN"
        yield Item(Subject.OUTPUT, name, checklist.FLOAT_MODEL, samples=runs, limit=limit)
    if prepared.build or prepared.calibration_cache:
        yield Item(Subject.KERNELS, checklist.OF_THE_SCALES, samples=runs, optional=not prepared.calibration_cache)
    max_loss = DEFAULT_MAX_LOSS if case.max_loss is None else case.max_loss
    yield Item(Subject.LOSS, checklist.OF_THE_ENGINE, checklist.FLOAT_MODEL, limit=f"{max_loss:g}")


def _decoding_items(prepared: PreparedCase) -> Iterator[Item]:
    case = prepared.case
    prompts = tuple(step.sample.name for step in prepared.steps if is_decoded(case, step))
    if not prompts:
        return
    yield Item(Subject.DECODING, TOKENS, samples=prompts, tokens=case.decode)
    against = f"{held_against(prepared.whole)}'s {checklist.LONG_PREFILL}"
    for name in Signature.of(prepared.whole.graph).outputs:
        yield Item(Subject.DECODING, name, against, samples=prompts, limit=limit_of(prepared.whole, name))


def _kernel_items(prepared: PreparedCase, kernels: bool) -> Iterator[Item]:
    case = prepared.case
    runs = _whole_runs(prepared)
    if prepared.build is None:
        is_rounded = any(given.relative_error for given in case.outputs)
        if runs and is_shallow(case.graph) and not (case.came_sharded or case.tolerances or is_rounded):
            yield Item(Subject.KERNELS, AS_ONE_KERNEL, checklist.OWN_INPUTS, samples=runs, optional=True)
    if case.outputs or not kernels:
        return
    optional = case.layers is None
    decoded = [step.sample for step in prepared.steps if is_decoded(case, step) and not case.came_sharded]
    last_tokens = [token_name(sample, case.decode) for sample in decoded]
    yield Item(Subject.KERNELS, "", checklist.OWN_INPUTS, samples=(*runs, *last_tokens), optional=optional)
    if original_of(case) and not case.came_sharded:
        samples = _distinct(prepared.steps)
        yield Item(Subject.SOURCE, TENSORS, checklist.SOURCE_MODEL, samples=samples, optional=optional)


def _dataset_items(case: Case) -> Iterator[Item]:
    yield Item(Subject.DATASET, checklist.EVERY_SAMPLE, checklist.FLOAT_MODEL, limit="no NaN")
    yield Item(Subject.DATASET, checklist.WORST_SAMPLES, limit="as the other samples")
    for metric in case.metrics:
        name = choosing.name_of(metric)
        limit = case.max_drop.get(name) if isinstance(case.max_drop, dict) else case.max_drop
        limit = choosing.choose(metric).usual_max_drop if limit is None else limit
        yield Item(Subject.METRIC, name, checklist.FLOAT_MODEL, limit=f"{limit!r}")


def _lifecycle_items(case: Case) -> Iterator[Item]:
    """True asks for the stages that can be run. Any engine on one rank can be loaded in a fresh process."""
    for stage in Stage.chosen(case.lifecycle):
        optional = case.lifecycle is True and stage != Stage.FRESH_PROCESS
        yield Item(Subject.LIFECYCLE, str(stage), checklist.FIRST_ANSWERS, optional=optional)
