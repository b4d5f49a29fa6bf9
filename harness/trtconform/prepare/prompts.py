"""From prompts to the samples of a decoder: each is a prompt with the tokens that the reference gives after it.

Such a sample has the inputs of one long prefill, so it is calibrated on, sharded and stored as any other is.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from trtconform import seeded
from trtconform._util import progress, resources, tensors
from trtconform.backends.base import Engine
from trtconform.backends.cpu.backend import open_engine
from trtconform.case import Case
from trtconform.errors import BuildError, InputError, RunError
from trtconform.graph.decoder import Arrays, Decoder, Role
from trtconform.graph.footprint import inner_shapes, least_bytes
from trtconform.graph.signature import Profile, Shape
from trtconform.graph.uses import use_of
from trtconform.graph.widen import upcast
from trtconform.model.precision import Precision
from trtconform.model.samples import DECODE, Sample, Step
from trtconform.prepare.profiles import covers, spanning
from trtconform.prepare.sharding import interface, unrolled
from trtconform.reference.source_model import original_of

MOST_STEPS = 4096
_PROMPTS = {"prompt": (12,), "padded-prompts": (9, 6, 2)}
"""The lengths of those that are made up."""


def decoder_of(case: Case) -> Decoder:
    """The decoder whose inputs the samples have."""
    return Decoder(interface(case), case.cache)


def with_decoding(case: Case) -> Case:
    """The case with its prompts continued, and with profiles for all steps. Any other case is returned as it is."""
    if case.decode == 0 or any(step.kind == DECODE for step in case.steps):
        return case
    steps, profiles = decoding_steps(case, case.all_steps, case.profiles)
    return case.replace(samples=(), steps=steps, profiles=profiles)


def decoding_steps(
    case: Case, steps: Sequence[Step], profiles: Sequence[Profile], *, needs_golden: bool = True
) -> tuple[list[Step], Sequence[Profile]]:
    """`steps`, of which those without a past are continued as prompts; and `profiles`, or else some that fit."""
    if type(case.decode) is not int or not 1 <= case.decode <= MOST_STEPS:
        raise InputError(f"decode is {case.decode!r}. Give a number of tokens from 1 to {MOST_STEPS}.")
    decoder = decoder_of(case)
    ordinary = [step for step in steps if _has_past(decoder, step.sample.inputs)]
    prompts = [step.sample for step in steps if step not in ordinary]
    prompts = prompts or list(_made_up(case, decoder, profiles, needs_golden))
    reference = functools.cache(lambda: _reference(case))
    continued = []
    needed = [tensors.shapes(step.sample.inputs) for step in ordinary]
    for prompt in prompts:
        inputs = _checked(decoder, prompt, case.decode)
        batch, length = inputs[decoder.tokens].shape
        shapes = [decoder.shapes(batch, span, inputs) for span in spans(length + case.decode, case.decode)]
        whole = decoder.shapes(batch, range(length + case.decode), inputs)
        subject = f"judging {length + case.decode} tokens of {case.name}"
        resources.require_memory(least_bytes(interface(case), whole), subject, "Decode fewer.")
        _require_covered(profiles, shapes, prompt.name)
        needed += [*shapes, whole]
        make = functools.partial(_continued, case, decoder, reference, inputs)
        continued.append(Step(Sample(prompt.name, make, needs_golden=prompt.needs_golden), kind=DECODE))
    return [*ordinary, *continued], profiles or spanning(case, needed)


def spans(length: int, count: int) -> list[range]:
    """The positions that the prefill and each of `count` steps take, of a sequence of this length."""
    return [range(length - count), *(range(start, start + 1) for start in range(length - count, length))]


def token_name(sample: Sample, number: int) -> str:
    """The name of the run that takes one token after a prompt, or of the prefill for 0."""
    return f"{sample.name}-step{number}" if number else f"{sample.name}-prefill"


def single_steps(decoder: Decoder, sample: Sample, count: int) -> Iterator[Step]:
    """The prefill and the steps that take the tokens of a continued sample."""
    tokens = sample.inputs[decoder.tokens]
    kept = decoder.kept(sample.inputs)
    for number, span in enumerate(spans(tokens.shape[1], count)):
        fresh = Sample(
            token_name(sample, number), decoder.inputs(tokens, kept, span, sample.inputs), needs_golden=False
        )
        yield Step(fresh, tokens=span, carried=decoder.cache if number else None)


def with_past(step: Step, earlier: tensors.Tensors) -> Step:
    """One of the `single_steps` with its cache among its inputs. `earlier` are the outputs of the run before it."""
    past = {name: earlier[present] for name, present in (step.carried or {}).items()}
    return Step(Sample(step.sample.name, {**step.sample.inputs, **past}, needs_golden=False))


def step_alone(case: Case, sample: Sample, number: int) -> Step:
    """The prefill or a single step of a continued sample, with a made-up cache, so that it can be run many times."""
    decoder = decoder_of(case)
    step = list(single_steps(decoder, sample, case.decode))[number]
    assert step.tokens is not None
    shapes = decoder.shapes(len(step.sample.inputs[decoder.tokens]), step.tokens, step.sample.inputs)
    past = {name: seeded.normal(f"input/{name}/{shapes[name]}", shapes[name]) for name in step.carried or ()}
    return Step(Sample(f"{step.sample.name}-alone", {**step.sample.inputs, **past}, needs_golden=False))


def _require_covered(profiles: Sequence[Profile], steps: Sequence[Mapping[str, Shape]], prompt: str) -> None:
    for number, shapes in enumerate(steps):
        if not covers(profiles, shapes):
            name, span = next((name, span) for name, span in profiles[0].items() if not span.covers(shapes[name]))
            raise InputError(
                f"no profile covers {f'token {number}' if number else 'the prefill'} of {prompt!r}: {name!r} has the "
                f"shape {shapes[name]} there, outside {span.min} to {span.max}. Widen it, or decode fewer tokens."
            )


def _has_past(decoder: Decoder, inputs: tensors.Tensors) -> bool:
    return any(
        inputs[name].size if decoder.grows(name) else inputs[name].any() for name in decoder.cache if name in inputs
    )


def _checked(decoder: Decoder, prompt: Sample, count: int) -> Mapping[str, np.ndarray]:
    inputs = prompt.inputs
    tokens = inputs.get(decoder.tokens, np.empty(0))
    unknown = inputs.keys() - decoder.roles.keys()
    if unknown or tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
        given = ", ".join(f"{name} {array.dtype} {list(array.shape)}" for name, array in inputs.items())
        raise InputError(
            f"the prompt {prompt.name!r} has {given:.300}. Give integers shaped [batch, tokens] as {decoder.tokens!r}, "
            "and nothing that the model does not take."
        )
    for name in inputs.keys() & decoder.named(Role.MASK):
        wanted = decoder.shapes(len(tokens), range(tokens.shape[1]), inputs)[name]
        if inputs[name].shape not in (tokens.shape, wanted) or not decoder.kept(inputs).any(1).all():
            raise InputError(
                f"in the prompt {prompt.name!r}, {name!r} is not a mask of its tokens. Give it the shape "
                f"{list(tokens.shape)}, and a token to each sequence."
            )
    if decoder.capacity and tokens.shape[1] + count > decoder.capacity:
        raise InputError(
            f"the cache holds {decoder.capacity} tokens, and the prompt {prompt.name!r} with {count} more has "
            f"{tokens.shape[1] + count}. Decode fewer."
        )
    return inputs


def _made_up(case: Case, decoder: Decoder, profiles: Sequence[Profile], needs_golden: bool) -> Iterator[Sample]:
    model = interface(case)
    tables = use_of(next(value for value in model.graph.inputs if value.name == decoder.tokens), integer=True).tables
    known = inner_shapes(model, {})
    vocabulary = min((known[table][axis] for table, axis in tables if table in known), default=0)
    if not vocabulary:
        raise InputError(f"the range of {decoder.tokens!r} is unknown. Give a prompt with --inputs or with samples.")
    fixed = decoder.axes.of[decoder.tokens][0]
    limits = [profile[decoder.tokens] for profile in profiles if decoder.tokens in profile]
    limit = max(limits, key=lambda span: span.max[1], default=None)
    for name, lengths in _PROMPTS.items():
        shape = np.array([fixed if isinstance(fixed, int) else len(lengths), max(lengths)])
        if decoder.capacity:
            shape[1] = np.clip(decoder.capacity - case.decode, 1, shape[1])
        batch, length = map(int, np.clip(shape, limit.min, limit.max) if limit else shape)
        inputs = {decoder.tokens: seeded.integers(f"prompt/{name}", (batch, length), vocabulary)}
        if len(lengths) == 1:
            yield Sample(name, inputs, needs_golden=needs_golden)
        elif batch > 1 and (masks := decoder.named(Role.MASK)):
            kept = np.arange(length) < np.resize(lengths, batch)[:, None]
            yield Sample(name, inputs | {masks[0]: kept}, needs_golden=needs_golden)


def _reference(case: Case) -> Engine:
    case.register_plugins()
    try:
        return open_engine(upcast((original_of(case) or unrolled(case)).graph), Precision.FP32)
    except BuildError as error:
        raise InputError(f"{case.name} cannot be judged: {error}") from None


def _continued(case: Case, decoder: Decoder, reference: Callable[[], Engine], prompt: tensors.Tensors) -> Arrays:
    """Each next token is the likeliest in fp32.

    Padding is moved to the end of each prompt. Before it, its queries would see no key, and have no right value.
    """
    progress.report(f"{case.name}: decoding {case.decode} tokens in ONNX Runtime")
    padding_last = np.argsort(~decoder.kept(prompt), 1, stable=True)
    tokens = np.take_along_axis(prompt[decoder.tokens], padding_last, 1)
    kept = np.take_along_axis(decoder.kept(prompt), padding_last, 1)
    rows = np.arange(len(tokens))
    # Each rank of a graph that came sharded has a cache of its own, which one unrolled graph cannot take.
    keeps_cache = case.ranks == 1 or interface(case) is not case.graph
    past: Arrays = {}
    for span in spans(tokens.shape[1] + case.decode, case.decode)[:-1]:
        inputs = decoder.inputs(tokens, kept, span if keeps_cache else range(span.stop), prompt) | past
        try:
            outputs = reference().run(inputs)
        except RunError as error:
            raise InputError(
                f"{case.name} cannot run token {span.stop} of a sequence: "
                f"{str(error).rpartition('Status Message: ')[2]:.300}. Correct the prompt, or decode fewer tokens."
            ) from None
        if keeps_cache:
            past = {name: outputs[present] for name, present in decoder.cache.items()}
        logits = outputs[decoder.logits].reshape(len(tokens), -1, outputs[decoder.logits].shape[-1])
        padding = np.minimum(kept[:, ::-1].argmax(1), logits.shape[1] - 1)
        tokens = np.column_stack([tokens, logits[rows, -1 - padding].argmax(-1)])
        kept = np.column_stack([kept, np.ones(len(kept), bool)])
    return decoder.inputs(tokens, kept, range(tokens.shape[1]), prompt)
