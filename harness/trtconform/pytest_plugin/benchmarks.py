"""Everything that touches pytest-benchmark's insides: feeding it our own times, and carrying them from the ranks."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pytest
from pytest_benchmark.stats import Metadata

from trtconform.errors import InputError
from trtconform.execution.world import World
from trtconform.result import CaseResult, Json

if TYPE_CHECKING:
    from trtconform.backends.base import Engine
    from trtconform.parallel.collectives import Collective
    from trtconform.tensors import Tensor, Tensors


@dataclass(repr=False)
class Latency:
    benchmark: Any
    world: World
    record: CaseResult
    flush_l2: bool = False

    def __call__(
        self,
        engine: "Engine",
        inputs: "Tensors",
        *,
        on_device: bool = False,
        items: int | None = None,
        collective: "Collective | None" = None,
    ) -> "dict[str, Tensor]":
        """Throughput counts `items`, such as tokens. For an engine that is one `collective`, bandwidth is recorded.

        pytest-benchmark's own loop reads the host's clock, and would give each rank its own number of rounds.
        """
        from trtconform.tools.timing.bandwidth import bandwidth
        from trtconform.tools.timing.latency import Effort, time_launch

        benchmark = self.benchmark
        if benchmark._mode:
            raise InputError("a test can time only one thing. Parametrize it to time several.")
        benchmark._mode = "latency(...)"
        launch = engine.prepare(inputs)
        if benchmark.disabled:
            launch.run()
            return launch.outputs(on_device)
        effort = Effort(min_rounds=benchmark._min_rounds, seconds=benchmark._max_time, flush_l2=self.flush_l2)
        self.record.timing = timing = {"clock": engine.clock, **time_launch(launch, self.world, effort)}
        # On the cpu backend the ranks wait for each other by polling, which takes a time of its own in each run.
        timing["shared"] = self.record.shared_gpu or (self.record.backend == "cpu" and self.world.size > 1)
        timing["items_per_second"] = items and items * timing["per_second"]
        sent = (
            sum(math.prod(inputs[name].shape) * port.dtype.itemsize for name, port in engine.signature.inputs.items())
            if collective
            else 0
        )
        timing["bandwidth"] = collective and bandwidth(collective, sent, timing["median"])
        facts = {name: value for name, value in timing.items() if name not in ("seconds", "control", "median")}
        benchmark.extra_info.update(facts, backend=self.record.backend, shared_gpu=self.record.shared_gpu)
        benchmark.group = benchmark.group or ", ".join(
            [str(self.record.workload), f"{self.record.backend} backend", engine.clock]
            + ["ranks share a GPU: times mean nothing"] * self.record.shared_gpu
        )
        stats = benchmark._make_stats(1)
        stats.options["timer"] = engine.clock
        for each in timing["seconds"]:
            stats.update(each)
        return launch.outputs(on_device)


def regressed(config: pytest.Config) -> bool:
    """Whether --benchmark-compare-fail is going to fail the run."""
    return bool(getattr(getattr(config, "_benchmarksession", None), "performance_regressions", None))


def silence(config: pytest.Config) -> None:
    """Keep a rank from saving or comparing; the controller does both."""
    for name in ("save", "autosave", "json", "compare", "compare_fail", "histogram"):
        setattr(config.option, f"benchmark_{name}", None)


def take(config: pytest.Config) -> list[Json]:
    """The measurements that this process has made since the last call."""
    session = getattr(config, "_benchmarksession", None)
    made = [each for each in session.benchmarks if each and not each.has_error] if session else []
    if session:
        session.benchmarks.clear()
    kept = ("group", "extra_info", "options")
    return [
        {key: each.as_dict(stats=False)[key] for key in kept} | {"iterations": each.iterations, "data": each.stats.data}
        for each in made
    ]


def adopt(item: pytest.Item, measurement: Json) -> None:
    """Make a rank's measurement part of this process's table, JSON and comparisons."""
    spec = getattr(item, "callspec", None)
    fixture = SimpleNamespace(
        name=item.name,
        fullname=item.nodeid,
        group=measurement["group"],
        param=spec and spec.id,
        params=spec and {name.removeprefix("trtconform_"): value for name, value in spec.params.items()},
        extra_info=measurement["extra_info"],
        cprofile_stats=None,
        has_error=False,
    )
    stats = Metadata(fixture, measurement["iterations"], measurement["options"])
    for each in measurement["data"]:
        stats.stats.update(each)
    item.config._benchmarksession.benchmarks.append(stats)  # type: ignore[attr-defined]
