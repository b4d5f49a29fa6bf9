"""What users do with a loaded plan, besides running it in one context."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..errors import TrtconformError, Unavailable
from . import cuda
from .compat import RELEASE, trt
from .engine import Engine, Launch
from .log import LOG, require
from .tensors import Tensor

if TYPE_CHECKING:
    Runs = Sequence[tuple[Mapping[str, Tensor], int]]
    """The inputs of each run, with its profile."""
    Outputs = Iterator[tuple[int, dict[str, Tensor]]]
    """Each with the position of its run."""

_THREADS = 3
_ROUNDS = 3
_QUEUEING_SECONDS = 0.02


class Lifecycle:
    """The stages of one engine's life. Each may raise `Unavailable`."""

    def __init__(self, engine: Engine, outputs: Sequence[str]) -> None:
        self._engine = engine
        self._outputs = outputs

    def _sibling(self, stack: contextlib.ExitStack) -> Engine:
        return stack.enter_context(contextlib.closing(self._engine.sibling()))

    def _require_shared_profiles(self) -> None:
        if not all(context.shares_profiles for context in self._engine.contexts):
            raise Unavailable(f"in {RELEASE}, two contexts cannot use the same optimization profile")

    def in_turns(self, runs: Runs) -> Outputs:
        """Run inputs in their profiles, with a context for each profile."""
        profiles = [profile for _, profile in runs]
        if len(set(profiles)) < 2:
            raise Unavailable("its samples are all in one optimization profile")
        self._require_shared_profiles()
        with contextlib.ExitStack() as stack:
            contexts = {profile: self._sibling(stack) for profile in set(profiles)}
            for index, (inputs, own) in enumerate(runs):
                launch = contexts[own].prepare(inputs, own, self._outputs)
                # Between setting the shapes and running, a context of another profile does both.
                other = next(at for at, profile in enumerate(profiles) if profile != own)
                between = contexts[profiles[other]].prepare(*runs[other], self._outputs)
                between.run()
                yield other, between.outputs()
                launch.run()
                yield index, launch.outputs()

    def at_once(self, runs: Runs) -> Outputs:
        """Run several contexts at the same time, each with a thread and a stream of its own.

        The last thread has the first's shapes and other data, so that what leaks between the two shows.
        """
        self._require_shared_profiles()
        with contextlib.ExitStack() as stack:
            contexts = [self._sibling(stack) for _ in range(_THREADS)]
            for first in range(len(runs)):
                chosen = [(first + thread) % len(runs) for thread in range(_THREADS - 1)]
                bound = [self._bind(context, *runs[at]) for context, at in zip(contexts, [*chosen, first])]
                write_other_data(bound[-1], runs[first][0])
                for launch in bound:
                    launch.run()  # the first run at a shape may compile kernels, and would overlap with nothing
                for _ in range(_ROUNDS):
                    for launch in bound:
                        launch.blank()
                    cuda.at_once([(launch.stream, launch.queue) for launch in bound], _QUEUEING_SECONDS)
                    require(not LOG.errors, "logged an error while several contexts ran.")
                    yield from zip(chosen, (launch.outputs() for launch in bound))

    def replayed(self, runs: Runs) -> Outputs:
        """Replay CUDA graphs that were captured while the buffers held other data."""
        with contextlib.ExitStack() as stack:
            context = self._sibling(stack)
            for index, (inputs, profile) in enumerate(runs):
                launch = self._bind(context, inputs, profile)
                write_other_data(launch, inputs)
                launch.run()  # TensorRT asks for one run at these shapes before a capture
                replay = _capture(launch)
                for name, tensor in inputs.items():
                    launch.buffer(name).write(tensor, name)
                for _ in range(2):
                    launch.blank()
                    launch.timed(replay)
                    yield index, launch.outputs()

    def _bind(self, engine: Engine, inputs: Mapping[str, Tensor], profile: int) -> Launch:
        return engine.prepare(inputs, profile, self._outputs)

    def stream_weights(self, share: float) -> None:
        """Keep only this share of the streamable weights on the GPU."""
        streaming = [each for each in self._engine.contexts if getattr(each.engine, "streamable_weights_size", 0)]
        if not streaming:
            raise Unavailable("its plan has no streamable weights")
        for context in streaming:
            if not hasattr(context.engine, "weight_streaming_budget_v2"):
                raise Unavailable(f"{RELEASE} has only the earlier interface for it")
            context.drop_native()  # the budget cannot change while there is a context
            budget = int(share * context.engine.streamable_weights_size)
            context.engine.weight_streaming_budget_v2 = budget
            require(context.engine.weight_streaming_budget_v2 == budget, f"refused a budget of {budget:,} bytes.")
            context.create_native()

    def refit(self, source: bytes | str) -> None:
        """Give the engine the weights of an ONNX model, or of its file."""
        if len(self._engine.steps) > 1:
            raise Unavailable("its graph is cut at its plugins")
        LOG.clear()
        refitter = trt.Refitter(self._engine.contexts[0].engine, LOG)
        parser = trt.OnnxParserRefitter(refitter, LOG)
        read = parser.refit_from_file(source) if isinstance(source, str) else parser.refit_from_bytes(source)
        require(read, "could not take the model's weights for refitting.")
        require(refitter.refit_cuda_engine(), "could not refit the engine.")
        self._engine.gpu.synchronize()


def write_other_data(launch: Launch, inputs: Mapping[str, Tensor]) -> None:
    """Integers may be indices, and become 0. Inputs that are shapes lie on the host, and stay as they are."""
    for name, tensor in inputs.items():
        buffer = launch.buffer(name)
        if tensor.can_become("float32"):
            buffer.write(Tensor.of(np.asarray(np.flip(tensor.numpy()).astype(np.float32) / 2, np.float32)))
        elif buffer.gpu:
            buffer.write(tensor._replace(data=np.zeros_like(tensor.data)))


def _capture(launch: Launch) -> Callable[[], object]:
    if not launch.sizes_are_known:
        raise Unavailable("the shape of an output depends on the data, so the engine cannot be captured")
    launch.blank()
    launch.stream.gpu.synchronize()
    try:
        return launch.stream.captured(launch.queue)
    except (RuntimeError, TrtconformError) as error:
        LOG.clear()
        raise Unavailable(f"the engine cannot be captured: {str(error).splitlines()[0]}") from None
