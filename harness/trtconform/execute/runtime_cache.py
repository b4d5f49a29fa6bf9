"""TensorRT-RTX's runtime cache, kept between runs, so that an unchanged engine's kernels are compiled once."""

from typing import Any

from trtconform._util.cache import Cache
from trtconform.backends.base import Engine
from trtconform.execute.building import Built
from trtconform.model.checklist import Subject
from trtconform.prepare.prepared import PreparedCase


class RuntimeCache:
    """The compiled kernels of one run's engine and debug engine.

    A kernel may be wrong only because of the shapes that came before it. So the kernels serve only the same plan with
    the same shapes in the same order, and only those of a run that passed are kept: a failure is always found cold.
    """

    def __init__(self, prepared: PreparedCase) -> None:
        self._prepared = prepared
        self._key: dict[str, Any] | None = None
        self._stored = b""
        self._compiled = b""

    def attached_to(self, built: Built) -> Built:
        """`built`, to be loaded with the kernels of the last run that passed."""
        if built.signature.ranks > 1 or built.prepared.placements:
            return built
        if not built.plan.key:  # nothing is kept, but a debug engine still shares them
            return built.loading(kernels={0: b""}) if self._prepared.item(Subject.KERNELS) else built
        runs = [
            [step.profile, {name: list(array.shape) for name, array in step.sample.inputs.items()}]
            for step in self._prepared.steps
        ]
        self._key = {"runtime cache of": built.plan.key, "runs": runs, "decode": self._prepared.case.decode}
        self._stored = bytes(Cache().get(self._key) or b"")
        return built.loading(kernels={0: self._stored})

    def take_from(self, engine: Engine) -> None:
        """Note what has been compiled, once the engine has run all its steps."""
        if self._key:
            self._compiled = engine.kernels().get(0, b"")

    def keep(self) -> None:
        """Store the kernels for the next run. Call it only if this one has passed."""
        if self._key and len(self._compiled) > len(self._stored):
            Cache().put(self._key, memoryview(self._compiled))
