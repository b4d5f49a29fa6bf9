"""The entry point. In a project that does not use trtconform, these hooks find nothing to do."""

import os
from collections.abc import Generator
from pathlib import Path

import pytest
from _pytest.assertion.rewrite import AssertionRewritingHook

from trtconform._util.files import CASE_FILE_SUFFIX
from trtconform.errors import PeerStopped, TrtconformError
from trtconform.processes.launched import detect
from trtconform.pytest_plugin import matrix, options, path_options
from trtconform.pytest_plugin.reporter import Reporter, set_reports_aside
from trtconform.pytest_plugin.selection import Selection
from trtconform.pytest_plugin.state import (
    IS_RANK,
    LAUNCHED_POOL,
    RECORD,
    RECORD_ATTRIBUTE,
    SUBORDINATE_PLUGIN,
    UNMATCHED,
)

pytest_plugins = ["trtconform.pytest_plugin.fixtures"]
_PACKAGE = Path(__file__).parents[1]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    _spare_the_harness_rewriting(early_config)
    if path_options.plan_restart(early_config, args):
        return (yield)
    paths = early_config.known_args_namespace.file_or_dir
    for value in options.values_among(args):
        if value in paths and Path(value).suffix != ".py":
            paths.remove(value)
    launch = detect()
    if not (early_config.pluginmanager.has_plugin(SUBORDINATE_PLUGIN) or (launch and launch.rank)):
        set_reports_aside(early_config, args)
    _take_over_a_launch(early_config, args)
    try:
        return (yield)
    finally:
        path_options.split_again(args, options.add_options(parser, args))


def _spare_the_harness_rewriting(config: pytest.Config) -> None:
    """pytest would rewrite the asserts of this whole package: in each process, if the install is read-only."""
    hook = config.pluginmanager.rewrite_hook
    if isinstance(hook, AssertionRewritingHook):
        hook._must_rewrite.discard("trtconform")


def _take_over_a_launch(config: pytest.Config, args: list[str]) -> None:
    launch = detect()
    started_by_pytest = config.pluginmanager.has_plugin(SUBORDINATE_PLUGIN) or "PYTEST_XDIST_WORKER" in os.environ
    if launch is None or launch.size == 1 or started_by_pytest:
        return
    from trtconform.pytest_plugin import takeover

    try:
        if takeover.is_needed(config, args):
            takeover.take_over(config, launch)
    except TrtconformError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    return path_options.restart(config)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    if LAUNCHED_POOL in session.config.stash and session.config.pluginmanager.has_plugin("dsession"):
        raise pytest.UsageError("pytest-xdist cannot use a launcher's ranks. Drop -n, or run plain pytest with it.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ranks(*counts, on_request=()): run the test on each of these numbers of ranks")
    config.addinivalue_line("markers", "precisions(*names): run the test only in these precisions")
    if (python := options.settings_of(config).tensorrt_python) is not None:
        _use_python(config, python)
    if config.stash.get(IS_RANK, False):
        return
    config.pluginmanager.register(selection := Selection(config), "trtconform-selection")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter(config, selection), "trtconform-reporter")


def _use_python(config: pytest.Config, python: str) -> None:
    from trtconform.backends import sessions

    try:
        sessions.use_python(python, config.invocation_params.dir)
    except TrtconformError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not file_path.name.lower().endswith(CASE_FILE_SUFFIX):
        return None
    from trtconform.pytest_plugin.case_files import CaseFile

    return CaseFile.from_parent(parent, path=file_path)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    matrix.parametrize(metafunc)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
    collected = list(items)
    items[:] = filter(matrix.exists, collected)
    yield
    if not config.stash.get(IS_RANK, False):
        _take_charge(config, items, collected)


def _take_charge(config: pytest.Config, items: list[pytest.Item], collected: list[pytest.Item]) -> None:
    if not any(map(matrix.uses_trtconform, items)):
        if items and options.settings_of(config).gate:
            raise pytest.UsageError("--gate: no selected test uses trtconform, so there is nothing to gate.")
        if LAUNCHED_POOL not in config.stash:
            return
    from trtconform.pytest_plugin.controller import Controller, check_request
    from trtconform.pytest_plugin.expecting import Expectations

    matrix.select(config, items)
    check_request(config, items)
    config.pluginmanager.register(expectations := Expectations(config, collected), "trtconform-known-issues")
    config.stash[UNMATCHED] = list(expectations.unmatched())
    config.pluginmanager.register(Controller(config), "trtconform-controller")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    if call.excinfo and isinstance(call.excinfo.value, TrtconformError) and not item.config.option.fulltrace:
        _hide_harness_frames(call.excinfo)
    report = yield
    error = call.excinfo and call.excinfo.value
    if isinstance(error, TrtconformError) and not isinstance(error, PeerStopped) and RECORD in item.stash:
        item.stash[RECORD].fail(error)
    if RECORD in item.stash:
        setattr(report, RECORD_ATTRIBUTE, item.stash[RECORD].result.as_json())
    return report


def _hide_harness_frames(error: pytest.ExceptionInfo[BaseException]) -> None:
    """End the traceback at the caller's line, or for an error in one of our fixtures, at that fixture."""
    frames = error.traceback
    for index, frame in enumerate(frames):
        if frame.name.startswith("pytest_"):  # one of our hooks, around the test
            continue
        if Path(frame.path).is_relative_to(_PACKAGE) and not Path(frame.path).is_relative_to(_PACKAGE / "bundle"):
            kept = index + 1 if index == 0 or "_pytest" in Path(frames[index - 1].path).parts else index
            frames[kept - 1]._rawentry.tb_next = None
            error.traceback = frames[:kept]
            return
