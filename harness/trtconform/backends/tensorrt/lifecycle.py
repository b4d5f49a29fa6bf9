"""What users do with a loaded plan, besides running it in one context."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import onnx_ir as ir
import torch

from trtconform._util import tensors
from trtconform.backends.tensorrt import compat, streams
from trtconform.backends.tensorrt.compat import trt
from trtconform.backends.tensorrt.context import require
from trtconform.backends.tensorrt.engine import GpuBindings, TensorRTEngine
from trtconform.backends.tensorrt.log import LOG
from trtconform.errors import TrtconformError, Unavailable
from trtconform.graph import saving

Runs = Sequence[tuple[tensors.Tensors, int]]
Outputs = Iterator[tuple[int, tensors.Tensors]]
_THREADS = 3
_ROUNDS = 3
_QUEUEING_SECONDS = 0.02


class EngineLifecycle:
    """The `Lifecycle` of one of TensorRT's engines."""

    def __init__(self, engine: TensorRTEngine) -> None:
        self._engine = engine

    def in_turns(self, runs: Runs) -> Outputs:
        signature = self._engine.signature
        profiles = [signature.profile_for(signature.conform(inputs), preferred) for inputs, preferred in runs]
        if len(set(profiles)) < 2:
            raise Unavailable("its samples are all in one optimization profile")
        with contextlib.ExitStack() as stack:
            contexts = {profile: stack.enter_context(self._engine.sibling()) for profile in set(profiles)}
            for index, (inputs, _) in enumerate(runs):
                own = profiles[index]
                bindings = contexts[own].prepare(inputs, profile=own)
                # Between setting the shapes and running, a context of another profile does both.
                other = next(at for at, profile in enumerate(profiles) if profile != own)
                yield other, contexts[profiles[other]].run(runs[other][0], profile=profiles[other])
                bindings.run()
                yield index, bindings.outputs(False)

    def at_once(self, runs: Runs) -> Outputs:
        """The last thread has the first's shapes and other data, so that what leaks between the two shows."""
        with contextlib.ExitStack() as stack:
            contexts = [stack.enter_context(self._engine.sibling()) for _ in range(_THREADS)]
            for first in range(len(runs)):
                chosen = [(first + thread) % len(runs) for thread in range(_THREADS - 1)]
                bound = [_bind(context, *runs[at]) for context, at in zip(contexts, [*chosen, first], strict=True)]
                _write_other_data(bound[-1], runs[first][0])
                for bindings in bound:
                    bindings.run()  # the first run at a shape may compile kernels, and would overlap with nothing
                for _ in range(_ROUNDS):
                    for bindings in bound:
                        bindings.blank()
                    streams.at_once([(bindings.stream, bindings.queue) for bindings in bound], _QUEUEING_SECONDS)
                    require(not LOG.has_errors, "logged an error while several contexts ran.")
                    yield from zip(chosen, (bindings.outputs(False) for bindings in bound), strict=False)

    def replayed(self, runs: Runs) -> Outputs:
        with self._engine.sibling() as context:
            for index, (inputs, profile) in enumerate(runs):
                bindings = _bind(context, inputs, profile)
                _write_other_data(bindings, inputs)
                bindings.run()  # TensorRT asks for one run at these shapes before a capture
                replay = _capture(bindings)
                for name, array in context.signature.conform(inputs).items():
                    bindings.given[name].write(array)
                for _ in range(2):
                    bindings.blank()
                    bindings.timed(replay)
                    yield index, bindings.outputs(False)

    def stream_weights(self, share: float) -> None:
        streaming = [context for context in self._engine.contexts if context.engine.streamable_weights_size]
        if not streaming:
            raise Unavailable("its plan has no streamable weights")
        for context in streaming:
            if not hasattr(context.engine, "weight_streaming_budget_v2"):
                raise Unavailable(f"{compat.NAME} {compat.VERSION} has only the earlier interface for it")
            context.drop_native()  # the budget cannot change while there is a context
            budget = int(share * context.engine.streamable_weights_size)
            context.engine.weight_streaming_budget_v2 = budget
            require(context.engine.weight_streaming_budget_v2 == budget, f"refused a budget of {budget:,} bytes.")
            context.create_native()

    def refit(self, model: ir.Model) -> None:
        if len(self._engine.steps) > 1:
            raise Unavailable("its graph is cut at its plugins")
        LOG.clear()
        refitter = trt.Refitter(self._engine.native, LOG)
        parser = trt.OnnxParserRefitter(refitter, LOG)
        with saving.serialized(model) as source:
            read = parser.refit_from_bytes(source) if isinstance(source, bytes) else parser.refit_from_file(source)
            require(read, "could not take the model's weights for refitting.")
            require(refitter.refit_cuda_engine(), "could not refit the engine.")
        torch.cuda.synchronize(self._engine.device)


def _bind(engine: TensorRTEngine, inputs: tensors.Tensors, profile: int) -> GpuBindings:
    return cast(GpuBindings, engine.prepare(inputs, profile=profile))


def _write_other_data(bindings: GpuBindings, inputs: tensors.Tensors) -> None:
    """Integers may be indices, and become 0. Inputs that are shapes were copied to the host, and stay as they are."""
    for name, value in inputs.items():
        array = tensors.to_host(value)
        if tensors.is_float(array.dtype):
            bindings.given[name].write(np.flip(array).astype(np.float32) / 2)
        else:
            bindings.given[name].write(np.zeros_like(array))


def _capture(bindings: GpuBindings) -> streams.Work:
    if not bindings.sizes_are_known:
        raise Unavailable("the shape of an output depends on the data, so the engine cannot be captured")
    bindings.blank()
    torch.cuda.synchronize(bindings.stream.device)
    try:
        return streams.captured(bindings.stream, bindings.queue)
    except (RuntimeError, TrtconformError) as error:
        LOG.clear()
        raise Unavailable(f"the engine cannot be captured: {str(error).splitlines()[0]}") from None
