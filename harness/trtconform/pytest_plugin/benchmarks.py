"""Everything that touches pytest-benchmark's insides: feeding it our own times, and carrying them from the ranks."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pytest
from pytest_benchmark.stats import Metadata

from trtconform.errors import InputError
from trtconform.model.record import Record
from trtconform.model.result import Json
from trtconform.processes.world import World

if TYPE_CHECKING:
    from trtconform._util.tensors import Tensor, Tensors
    from trtconform.backends.base import Engine
    from trtconform.parallel.collectives import Collective


@dataclass(repr=False)
class Latency:
    """The type of the ``latency`` fixture: times an engine for pytest-benchmark, and returns its outputs.

    Example:
        >>> def test_speed(case, build_engine, golden, latency: Latency):
        ...     sample = case.samples[0]
        ...     golden.check(case, sample, latency(build_engine(case), sample.inputs))
    """

    benchmark: Any
    world: World
    record: Record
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
        from trtconform.target.rounds import Effort
        from trtconform.tools.timing.bandwidth import bandwidth
        from trtconform.tools.timing.latency import time_launch

        benchmark = self.benchmark
        if benchmark._mode:
            raise InputError("a test can time only one thing. Parametrize it to time several.")
        benchmark._mode = "latency(...)"
        launch = engine.prepare(inputs)
        if benchmark.disabled:
            launch.run()
            return launch.outputs(on_device)
        effort = Effort(min_rounds=benchmark._min_rounds, seconds=benchmark._max_time, flush_l2=self.flush_l2)
        result = self.record.result
        timing = {"clock": engine.clock, **time_launch(launch, self.world, effort)}
        # On the cpu backend the ranks wait for each other by polling, which takes a time of its own in each run.
        timing["shared"] = result.shared_gpu or (result.backend == "cpu" and self.world.size > 1)
        timing["items_per_second"] = items and items * timing["per_second"]
        timing["bandwidth"] = None
        if collective:
            specs = engine.signature.inputs
            sent = sum(math.prod(inputs[name].shape) * spec.dtype.itemsize for name, spec in specs.items())
            timing["bandwidth"] = bandwidth(collective, sent, timing["median"])
        self.record.update(timing=timing)
        facts = {name: value for name, value in timing.items() if name not in ("seconds", "control", "median")}
        benchmark.extra_info.update(facts, backend=result.backend, shared_gpu=result.shared_gpu)
        group = f"{result.workload}, {result.backend} backend, {engine.clock}"
        if result.shared_gpu:
            group += ", ranks share a GPU: times mean nothing"
        benchmark.group = benchmark.group or group
        stats = benchmark._make_stats(1)
        stats.options["timer"] = engine.clock
        for seconds in timing["seconds"]:
            stats.update(seconds)
        return launch.outputs(on_device)


def regressed(config: pytest.Config) -> bool:
    """Whether --benchmark-compare-fail is going to fail the run."""
    return bool(getattr(getattr(config, "_benchmarksession", None), "performance_regressions", None))


def keep_tables_if_wanted(config: pytest.Config, timed: Collection[str]) -> bool:
    """Drop pytest-benchmark's tables, unless the run asks for them or has benchmarks besides the `timed` tests.

    Returns whether they are printed.
    """
    session = getattr(config, "_benchmarksession", None)
    if session is None:
        return False
    asked = session.only or session.verbose or session.compare or session.compare_fail or session.histogram
    others = any(benchmark.fullname not in timed for benchmark in session.benchmarks)
    if not (asked or others or config.get_verbosity() > 0):
        session.groups = None
    return bool(session.groups)


def silence(config: pytest.Config) -> None:
    """Keep a rank from saving or comparing; the controller does both."""
    for name in ("save", "autosave", "json", "compare", "compare_fail", "histogram"):
        setattr(config.option, f"benchmark_{name}", None)


def take(config: pytest.Config) -> list[Json]:
    """The measurements that this process has made since the last call."""
    session = getattr(config, "_benchmarksession", None)
    if session is None:
        return []
    measurements = []
    for made in session.benchmarks:
        if made and not made.has_error:
            kept = {key: made.as_dict(stats=False)[key] for key in ("group", "extra_info", "options")}
            measurements.append(kept | {"iterations": made.iterations, "data": made.stats.data})
    session.benchmarks.clear()
    return measurements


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
    for seconds in measurement["data"]:
        stats.stats.update(seconds)
    item.config._benchmarksession.benchmarks.append(stats)  # type: ignore[attr-defined]
