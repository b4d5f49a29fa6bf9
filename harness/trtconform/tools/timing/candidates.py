"""The sides of an A/B timing: a model or a plan, in this process or in another Python environment."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trtconform.backends import choice
from trtconform.backends.base import Engine, Plan
from trtconform.backends.plugin_loading import load_plugin
from trtconform.case import Case
from trtconform.errors import RunError
from trtconform.model.precision import Precision
from trtconform.processes.executor import Executor, WorkerLost
from trtconform.processes.world import World
from trtconform.reporting.environment import describe
from trtconform.runner.builders import plan_for
from trtconform.target import tf32
from trtconform.target.rounds import warm

_WARM_UP_SECONDS = 0.2


@dataclass(frozen=True)
class Entry:
    """What one side runs."""

    source: Case | Path
    """A path is a plan's."""
    inputs: dict[str, np.ndarray]
    precision: Precision
    backend: str
    plugins: tuple[str, ...] = ()
    flush_l2: bool = False


class Local:
    """A side that runs in this process."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._backend = choice.open_backend(entry.backend)
        self._engine: Engine | None = None
        self._backend.enter(World())
        for source in entry.plugins:
            load_plugin(source)
        self._plan: Plan
        if isinstance(entry.source, Case):
            built = plan_for(self._backend, entry.source, entry.precision)
            self._plan = built.plan
            self._signature = built.signature
        else:
            from trtconform.backends.tensorrt.prebuilt import open_plan

            given = open_plan(entry.source)
            self._plan = given.plan
            self._signature = given.signature
        self._plan = replace(self._plan, kernels={})

    def reload(self) -> None:
        """Two loads of one plan can differ by a percent for as long as they last, so every trial loads it anew.

        The new engine is made before the old one goes, so that it cannot get the same memory.
        """
        old = self._engine
        self._engine = self._backend.load(self._plan, self._signature, self._entry.precision, World())
        self._launch = self._engine.prepare(self._entry.inputs)
        self._watch = self._launch.stopwatch(flush_l2=self._entry.flush_l2)
        if old is None:
            warm(self._watch, World(), _WARM_UP_SECONDS)
            self._plan = replace(self._plan, kernels=self._engine.kernels())
        else:
            old.close()
            self._watch.iterate()

    def turn(self) -> float:
        return self._watch.iterate().seconds

    def outputs(self) -> dict[str, np.ndarray]:
        self._launch.blank()
        self._watch.iterate()
        return self._launch.outputs(False)

    def kernels(self) -> list[dict[str, Any]]:
        return self._watch.facts().get("kernels", [])

    def environment(self) -> dict[str, Any]:
        return describe(self._backend.name)

    def close(self) -> None:
        self._backend.close()


_served: list[Local] = []


def _serve(method: str, *arguments: Any) -> Any:
    return _served.append(Local(*arguments)) if method == "open" else getattr(_served[-1], method)()


class Remote:
    """A side in a process of its own. Another `python` needs the same release of trtconform."""

    def __init__(self, entry: Entry, python: str | None, timeout: float) -> None:
        self._python = python or sys.executable
        self._timeout = timeout
        environment = tf32.environment(entry.precision == Precision.TF32)
        self._executor = Executor(environment=environment, python=python)
        try:
            self._call("open", entry)
        except BaseException:
            self.close()
            raise

    def _call(self, *arguments: Any) -> Any:
        try:
            return self._executor.call(_serve, *arguments, timeout=self._timeout)[0]
        except WorkerLost as lost:
            raise RunError(f"{self._python} did not answer: {lost}") from None

    def reload(self) -> None:
        self._call("reload")

    def turn(self) -> float:
        return self._call("turn")

    def outputs(self) -> dict[str, np.ndarray]:
        return self._call("outputs")

    def kernels(self) -> list[dict[str, Any]]:
        return self._call("kernels")

    def environment(self) -> dict[str, Any]:
        return self._call("environment")

    def close(self) -> None:
        self._executor.close()
