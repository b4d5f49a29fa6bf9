"""An engine on a stream of its own, and one run of it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ..errors import PluginError, RunError
from . import cuda, plans, profiling, watching
from .buffers import Buffer
from .context import Context
from .log import LOG, require
from .plan_files import as_parsed, paired
from .stopwatch import Stopwatch
from .tensors import Tensor


class Step(Protocol):
    """A `Context`, or a plugin that runs between two."""

    device_bytes: int

    def bind(self, buffers: Mapping[str, Buffer], profile: int) -> Mapping[str, Any]: ...

    def enqueue(self) -> None: ...

    def sibling(self, stream: cuda.Stream) -> Step: ...

    def close(self) -> None: ...


class Peers(Protocol):
    """The other ranks of an engine with collectives."""

    def meet(self) -> None:
        """Wait until all are about to run."""

    def wait(self, is_done: Callable[[], bool]) -> None:
        """Wait for the engine, unless a rank stops."""

    def abort(self) -> None: ...

    def largest(self, value: float) -> float:
        """The largest of all ranks' values."""


class Engine:
    """A loaded plan or, for a graph that is cut at its plugins, several with the plugins between them."""

    def __init__(self, stream: cuda.Stream, steps: Sequence[Step], weights: Mapping[str, Tensor] | None = None) -> None:
        self.stream = stream
        self.gpu = stream.gpu
        self.steps = list(steps)
        self.peers: Peers | None = None
        self._weights = {name: Buffer.holding(tensor, self.gpu) for name, tensor in (weights or {}).items()}
        self._aliases: dict[str, str] = {}
        self._current: object = None
        """Stands for the last launch. The launch itself would keep its buffers alive."""

    @property
    def contexts(self) -> list[Context]:
        """One, unless its graph is cut at its plugins."""
        return [step for step in self.steps if isinstance(step, Context)]

    def call_as(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Give a plan that was built elsewhere the names of its model."""
        (context,) = self.contexts
        self._aliases = {**paired("input", inputs, context.inputs), **paired("output", outputs, context.outputs)}

    def sibling(self) -> Engine:
        """The same deserialized plan, with another context and stream. Close it first."""
        other = copy.copy(self)
        other.stream = cuda.Stream(self.gpu)
        other.steps = [step.sibling(other.stream) for step in self.steps]
        other._current = None
        return other

    def layers(self) -> str:
        """The inspector's JSON, of the first plan."""
        return next((context.layers for context in self.contexts), "{}")

    def kernels(self) -> list[bytes]:
        """For each context, what TensorRT-RTX has compiled."""
        return [context.kernels() for context in self.contexts]

    def prepare(self, inputs: Mapping[str, Tensor | Buffer], profile: int, outputs: Sequence[str]) -> Launch:
        """Put the inputs in place. The result is valid until the next call.

        They run in `profile` if that covers them, and else in the first that does.
        """
        LOG.clear()
        self.gpu.use()
        self._current = None
        inputs = {self._aliases.get(name, name): value for name, value in inputs.items()}
        inputs = as_parsed(inputs, [name for context in self.contexts for name in context.inputs])
        if len(self.steps) == 1 and self.contexts:
            profile = _covering(self.contexts[0].profiles, inputs, profile)
        given = dict(self._weights)
        for name, value in inputs.items():
            given[name] = value if isinstance(value, Buffer) else self._upload(name, value, profile)
        return self.bind(given, profile, outputs)

    def _upload(self, name: str, tensor: Tensor, profile: int) -> Buffer:
        if len(self.steps) == 1 and self.contexts and name in self.contexts[0].inputs:
            return self.contexts[0].upload(name, tensor, profile)
        return Buffer.holding(tensor, self.gpu)

    def bind(self, given: Mapping[str, Buffer], profile: int, outputs: Sequence[str]) -> Launch:
        """Take the inputs, and any weights between its plans, from buffers that are filled."""
        made: dict[str, Any] = {}
        for step in self.steps:
            made.update(step.bind({**given, **made}, profile))
        for name in outputs:
            require(self._aliases.get(name, name) in {**given, **made}, f"built an engine without {name!r}.")
        self._current = object()
        return Launch(self, given, made, profile, outputs)

    def queue(self) -> None:
        for step in self.steps:
            step.enqueue()

    def timed(self, work: Callable[[], object], before: Callable[[], object]) -> float:
        """The seconds that the stream takes for what `work` queues on it."""
        self.gpu.use()
        start = cuda.Event(self.gpu)
        end = cuda.Event(self.gpu)
        self.gpu.finish_copies()
        if self.peers:
            self.peers.meet()
        try:
            before()
            self.stream.record(start)
            work()
            self.stream.record(end)
            if self.peers:
                self.peers.wait(end.is_done)
            end.synchronize()
        except (RunError, PluginError):
            if self.peers:
                self.peers.abort()
            raise
        require(not LOG.errors, "logged an error while running the engine.")
        return end.seconds_since(start)

    def close(self) -> None:
        self._current = None
        while self.steps:
            self.steps.pop().close()
        self._weights = {}


def _covering(profiles: Sequence[Mapping[str, Any]], inputs: Mapping[str, Tensor | Buffer], preferred: int) -> int:
    def covers(index: int) -> bool:
        for name, (least, _, greatest) in profiles[index].items():
            if not all(low <= size <= high for low, size, high in zip(least, inputs[name].shape, greatest)):
                return False
        return True

    candidates = sorted(range(len(profiles)), key=lambda index: index != preferred)
    return next(filter(covers, candidates), preferred)


class Launch:
    """An engine with its inputs in place."""

    def __init__(
        self, engine: Engine, given: Mapping[str, Buffer], made: Mapping[str, Any], profile: int, outputs: Sequence[str]
    ) -> None:
        self._engine = engine
        self._token = engine._current
        self._given = given
        self._made = made
        self._buffers = {**given, **made}
        self._profile = profile
        self._outputs = outputs
        self.stream = engine.stream
        self.queue = engine.queue

    def run(self) -> float:
        """Run once, wait, and return the seconds that it took."""
        self.blank()
        return self.timed(self.queue)

    def timed(self, work: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
        if self._token is not self._engine._current:
            raise RunError("the engine was closed or given other inputs after this launch was prepared. Prepare again.")
        return self._engine.timed(work, before)

    def blank(self) -> None:
        """Forget the outputs, so that one which the next run does not write shows."""
        self.stream.gpu.use()
        for output in self._made.values():
            output.blank()

    def buffer(self, name: str) -> Buffer:
        """That of an input or an output."""
        return self._buffers[self._engine._aliases.get(name, name)].filled()

    def outputs(self) -> dict[str, Tensor]:
        self.stream.gpu.use()
        return {name: self.buffer(name).read() for name in self._outputs}

    def trace(self, most_bytes: int) -> dict[str, Any]:
        """Run a debug engine: its ``outputs``, its inner ``tensors``, and the inspector's ``layers``.

        The tensors are ``by_name`` if they have the names of the graph, and not TensorRT's own.
        """
        context = self._engine.contexts[0]
        named = {self._engine._aliases.get(name, name) for name in self._outputs}
        marked = {name: output for name, output in self._made.items() if name not in named}
        tensors = watching.watch(context, self.run, marked, most_bytes)
        is_marked = getattr(context.engine, "is_debug_tensor", lambda name: False)
        return {
            "outputs": self.outputs(),
            "tensors": tensors,
            "by_name": bool(marked) or (bool(tensors) and all(map(is_marked, tensors))),
            "layers": plans.layers_of(context.engine, context.native),
        }

    @property
    def sizes_are_known(self) -> bool:
        """False if the shape of an output depends on the data, so that the host has to wait for it."""
        return all(isinstance(buffer, Buffer) for buffer in self._buffers.values())

    def stopwatch(self, *, flush_l2: bool = False) -> Stopwatch:
        engine = self._engine
        buffers = [each for each in self._buffers.values() if isinstance(each, Buffer)]
        return Stopwatch(
            self,
            flush_l2=flush_l2,
            capturable=engine.peers is None and self.sizes_are_known,
            memory=sum(step.device_bytes for step in engine.steps) + sum(each.size for each in buffers),
            agree=engine.peers.largest if engine.peers else float,
        )

    def kernel_times(self) -> list[dict[str, Any]]:
        """In a second context, which leaves this one's outputs alone. None on several ranks, or if it does not fit."""
        if self._engine.peers:
            return []
        sibling = None
        try:
            sibling = self._engine.sibling()
            launch = sibling.bind(self._given, self._profile, ())
            launch.stream.gpu.synchronize()
            return [kernel for step in sibling.steps for kernel in profiling.kernel_times(step, launch.stream)]
        except RunError:
            LOG.clear()
            return []
        finally:
            if sibling:
                sibling.close()
