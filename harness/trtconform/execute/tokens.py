"""Decoding: a prefill, and then single tokens on a cache that stays on the device."""

from collections.abc import Iterator

from trtconform._util import progress, tensors
from trtconform.backends.base import Engine
from trtconform.execute.debug_engine import DebugEngine
from trtconform.execute.placed import PlacedEngine
from trtconform.graph.decoder import Decoder
from trtconform.model.recording import Token
from trtconform.prepare.prepared import PreparedCase
from trtconform.prepare.prompts import decoder_of, single_steps, with_past
from trtconform.processes import job


def decode(prepared: PreparedCase, position: int, engine: Engine, debug: DebugEngine | None) -> Iterator[Token]:
    """Decode the sample of the step at `position`. Each rank's cache goes in where its last run left it.

    The debug engine takes the last token, or every one where the long prefill has no values to judge them by.
    """
    case = prepared.case
    decoder = decoder_of(prepared.whole)
    placed = PlacedEngine.of(engine)
    on_device: tensors.Tensors = {}
    outputs: tensors.Tensors = {}
    debugs_all = False
    for number, step in enumerate(single_steps(decoder, prepared.steps[position].sample, case.decode)):
        job.stage("running")
        progress.report(f"{case.name} in {prepared.precision}: running {step.sample.name}")
        alone = with_past(step, outputs)
        carried = {past: on_device[present] for past, present in (step.carried or {}).items()}
        inputs = placed.split(step.sample.inputs) | carried
        bindings = placed.local.prepare(inputs)
        seconds = bindings.run()
        on_device = bindings.outputs(on_device=True)
        if number < 2:  # the first run in a profile compiles kernels
            seconds = placed.local.prepare(inputs).run()
        outputs = placed.join({name: tensors.to_host(value) for name, value in on_device.items()})
        if number == 0:
            debugs_all = not has_rows_for_all_tokens(decoder, step.sample.inputs, outputs)
        is_debugged = debug is not None and not case.came_sharded and (debugs_all or number == case.decode)
        yield Token(position, number, outputs, seconds, debug.run(alone, outputs) if debug and is_debugged else None)


def has_rows_for_all_tokens(decoder: Decoder, inputs: tensors.Tensors, outputs: tensors.Tensors) -> bool:
    """Whether a prefill's outputs have values for each of its tokens, and not just for the last."""
    others = outputs.keys() - decoder.cache.values()
    return all(outputs[name].shape[:2] == inputs[decoder.tokens].shape for name in others)
