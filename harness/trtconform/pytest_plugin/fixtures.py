"""The public fixtures. They import the harness only when a test asks for them."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from trtconform._util.files import file_name
from trtconform.errors import Unavailable
from trtconform.model.precision import Precision
from trtconform.model.record import Record
from trtconform.pytest_plugin.options import Settings, settings_of
from trtconform.pytest_plugin.reporter import backend_name, report_folder
from trtconform.pytest_plugin.state import LOOKAHEAD, RECORD, WORLD

if TYPE_CHECKING:
    from trtconform.backends.base import Backend
    from trtconform.processes.world import World
    from trtconform.pytest_plugin.benchmarks import Latency
    from trtconform.pytest_plugin.conformance import Conforms, Lookahead
    from trtconform.pytest_plugin.contracts import CheckPlugin
    from trtconform.runner.builders import EngineBuilder, PlanBuilder
    from trtconform.runner.golden import Judge
    from trtconform.runner.run_case import RunCase


_JUDGE: pytest.StashKey[Judge] = pytest.StashKey()


def _triage(request: pytest.FixtureRequest, precision: Precision, world: World) -> Callable[..., str] | None:
    if not settings_of(request.config).triage:
        return None
    from trtconform.pytest_plugin.triaging import TriageHook

    return TriageHook(backend_name(request.config), precision, world, report_folder(request.config) / "triage")


def _build_options(request: pytest.FixtureRequest, precision: Precision, world: World) -> dict[str, Any]:
    settings = settings_of(request.config)
    triage = _triage(request, precision, world)
    return {"workspace": settings.workspace, "save_plans": settings.save_plans, "triage": triage}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Some things are known only once a test has made all its checks."""
    try:
        yield
    except Unavailable as error:
        pytest.skip(str(error))
    if _JUDGE in item.stash:
        item.stash[_JUDGE].finish()


@pytest.fixture(scope="session")
def trtconform_settings(pytestconfig: pytest.Config) -> Settings:
    """The values of trtconform's options."""
    return settings_of(pytestconfig)


@pytest.fixture(scope="session")
def trtconform_backend(pytestconfig: pytest.Config) -> Iterator[Backend]:
    """The backend that this process runs engines on."""
    from trtconform.backends.choice import open_backend

    backend = open_backend(backend_name(pytestconfig))
    yield backend
    backend.close()


@pytest.fixture(scope="session")
def trtconform_golden_dir(pytestconfig: pytest.Config) -> Path:
    """Where the goldens are unless --golden-dir is given. A conftest.py may override it."""
    return pytestconfig.rootpath / "golden"


@pytest.fixture
def trtconform_record(request: pytest.FixtureRequest) -> Record:
    """What this test adds to results.json."""
    given = request.config.stash.get(WORLD, None)
    return request.node.stash.setdefault(RECORD, Record(given.rank, given.size) if given else Record())


@pytest.fixture
def _trtconform_precision(trtconform_record: Record) -> Record:
    return trtconform_record


@pytest.fixture
def precision(request: pytest.FixtureRequest, _trtconform_precision: Record) -> Precision:
    """Each precision of --precision in turn. It equals its name, and has a NumPy ``dtype``."""
    chosen = Precision.parse(request.param)
    _trtconform_precision.update(precision=chosen)
    return chosen


@pytest.fixture
def world(request: pytest.FixtureRequest, trtconform_record: Record) -> Iterator[World]:
    """This test's ranks: ``rank``, ``size``, and ``comm``, an mpi4py communicator of its own."""
    from trtconform.processes.world import World

    given = request.config.stash.get(WORLD, None)
    alone = World()
    yield given or alone
    alone.close()


@pytest.fixture
def shared_tmp_path(world: World, tmp_path: Path) -> Path:
    """An empty folder with the same path on every rank. Ranks that share a file system share its contents."""
    path = world.once(lambda: tmp_path)
    path.mkdir(parents=True, exist_ok=True)
    return path


@pytest.fixture(scope="session")
def _trtconform_plugins(trtconform_settings: Settings) -> None:
    for source in trtconform_settings.plugin:
        from trtconform.backends.plugin_loading import load_plugin

        load_plugin(source)


@pytest.fixture
def load_plugin(trtconform_record: Record) -> Callable[[Any], None]:
    """Registers a Plugin, a creator or a Library, once in a process. The test gets a process of its own."""
    from trtconform.backends import plugin_loading

    return plugin_loading.load_plugin


@pytest.fixture
def check_plugin(
    request: pytest.FixtureRequest, precision: str, trtconform_record: Record, _trtconform_plugins: None
) -> CheckPlugin:
    """Fails unless a plugin keeps TensorRT's contract: ``check_plugin(plugin, samples, fields)``."""
    from trtconform.pytest_plugin.contracts import CheckPlugin

    return CheckPlugin(Precision.parse(precision), backend_name(request.config), trtconform_record)


@pytest.fixture
def build_engine(
    request: pytest.FixtureRequest,
    trtconform_backend: Backend,
    precision: str,
    world: World,
    trtconform_record: Record,
    _trtconform_plugins: None,
) -> Iterator[EngineBuilder]:
    """Builds an engine from a Case, an ONNX model or its path, in this test's precision and on its ranks."""
    from trtconform.runner.builders import EngineBuilder
    from trtconform.runner.sharing import refuse_shared_gpu

    chosen = Precision.parse(precision)
    build = EngineBuilder(
        trtconform_backend, chosen, world, trtconform_record, **_build_options(request, chosen, world)
    )
    if settings_of(request.config).no_gpu_sharing:
        refuse_shared_gpu(trtconform_record.result)
    yield build
    build.close()


@pytest.fixture
def build_plan(
    request: pytest.FixtureRequest,
    precision: str,
    world: World,
    trtconform_record: Record,
    _trtconform_plugins: None,
) -> PlanBuilder:
    """Like build_engine, but has TensorRT build the plan without running it. TensorRT-RTX does that with no GPU."""
    from trtconform.backends.choice import open_builder, why_no_builder
    from trtconform.runner.builders import PlanBuilder

    if reason := why_no_builder():
        pytest.skip(reason)
    chosen = Precision.parse(precision)
    return PlanBuilder(open_builder(), chosen, world, trtconform_record, **_build_options(request, chosen, world))


@pytest.fixture(scope="module")
def _trtconform_lookahead(request: pytest.FixtureRequest, trtconform_settings: Settings) -> Iterator[Lookahead]:
    """Its workers are kept for the next module that needs them, and no longer: they hold memory of the GPU."""
    from trtconform.backends.choice import why_no_builder
    from trtconform.pytest_plugin.conformance import Lookahead

    if reason := why_no_builder():
        pytest.skip(reason)
    config = request.config
    items = request.session.items
    if LOOKAHEAD not in config.stash:
        config.stash[LOOKAHEAD] = Lookahead(backend_name(config), trtconform_settings)
        config.add_cleanup(config.stash[LOOKAHEAD].close)
    if not hasattr(config, "workerinput"):  # pytest-xdist hands out its tests one by one
        config.stash[LOOKAHEAD].foresee(item for item in items if item.path == request.path)
    yield config.stash[LOOKAHEAD]
    following = items[max(at for at, item in enumerate(items) if item.path == request.path) + 1 :][:1]
    if not any("conforms" in getattr(item, "fixturenames", ()) for item in following):
        config.stash[LOOKAHEAD].close()
        del config.stash[LOOKAHEAD]


@pytest.fixture
def conforms(
    request: pytest.FixtureRequest, precision: str, trtconform_record: Record, _trtconform_lookahead: Lookahead
) -> Conforms:
    """Has TensorRT build and run a case in a worker process, where a crash or a hang costs only this test."""
    from trtconform.pytest_plugin.conformance import Conforms

    reports = report_folder(request.config) / "triage" if settings_of(request.config).triage else None
    return Conforms(_trtconform_lookahead, Precision.parse(precision), trtconform_record, reports)


@pytest.fixture
def golden(
    request: pytest.FixtureRequest,
    precision: str,
    world: World,
    trtconform_record: Record,
    trtconform_settings: Settings,
    trtconform_golden_dir: Path,
    _trtconform_plugins: None,
) -> Judge:
    """Holds outputs against their goldens: ``golden.check(case, sample, outputs)``."""
    from trtconform.runner.golden import Judge

    settings = trtconform_settings
    folder = settings.golden_dir or trtconform_golden_dir
    trtconform_record.update(golden_folder=str(folder))
    module, _, test = request.node.nodeid.partition("::")
    own = Path(*map(file_name, Path(module).with_suffix("").parts), file_name(test.replace("[", "-").replace("]", "")))
    save_to = settings.save_outputs and settings.save_outputs / own
    chosen = Precision.parse(precision)
    request.addfinalizer(lambda: request.node.stash.__delitem__(_JUDGE))  # it holds the expected values
    request.node.stash[_JUDGE] = judge = Judge(
        folder,
        chosen,
        world,
        trtconform_record,
        updating=settings.update_golden,
        save_to=save_to,
        triage=_triage(request, chosen, world),
    )
    return judge


@pytest.fixture
def run_case(build_engine: EngineBuilder, golden: Judge) -> RunCase:
    """Builds, runs and judges all that a case asks for, against its goldens: ``run_case(case)``."""
    from trtconform.runner.run_case import RunCase

    return RunCase(build_engine, golden)


@pytest.fixture
def latency(benchmark: Any, world: World, trtconform_record: Record, trtconform_settings: Settings) -> Latency:
    """Times an engine for pytest-benchmark and returns its outputs: ``latency(engine, inputs)``."""
    from trtconform.pytest_plugin.benchmarks import Latency

    return Latency(benchmark, world, trtconform_record, trtconform_settings.flush_l2)
