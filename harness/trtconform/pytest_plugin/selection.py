"""Telling the tests that a run was asked to leave out from those that are gone."""

import fnmatch
import functools
import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from trtconform.pytest_plugin.options import settings_of
from trtconform.reporting.results import Json

_FROM_WORKER = "trtconform_selection"


class Selection:
    """A pytest plugin that watches what is collected and deselected. Its sets hold node ids."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self._opened: set[str] = set()
        """The collectors whose children are known."""
        self._children: set[str] = set()
        self._offered: set[str] = set()
        """The tests that the paths on the command line name."""
        self._deselected: set[str] = set()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not isinstance(collector, pytest.Session | pytest.Directory):
            self._opened.add(collector.nodeid)
            self._children.update(child.nodeid for child in report.result)
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._offered.add(item.nodeid)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected.update(item.nodeid for item in items)

    def pytest_collection_finish(self) -> None:
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput[_FROM_WORKER] = (self._opened, self._children, self._offered, self._deselected)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Under pytest-xdist only the workers collect, and all of them the same."""
        if found := getattr(node, "workeroutput", {}).get(_FROM_WORKER):
            self._opened, self._children, self._offered, self._deselected = found

    def leaves_out(self, test: Json) -> bool:
        """Whether the command line has left out this test of an earlier run. False for one that is known to be gone."""
        file, *names = test["id"].split("::")
        path = self.config.rootpath / file
        if not path.is_file():
            return False
        if test["id"] in self._deselected or self._has_other_parameters(test):
            return True
        if self._only_failures:
            return test["id"] not in self._offered
        if file not in self._opened:
            return not self._reaches(path)
        itself_and_classes = {"::".join([file, *names[: depth + 1]]) for depth in range(len(names))}
        return not self._unused.isdisjoint(itself_and_classes)

    def takes_all_in(self, folder: Path) -> bool:
        """Whether the command line has left out no test below `folder`."""
        option = self.config.option
        is_narrowed = self._only_failures or option.ignore or option.ignore_glob or self._deselected or self._unused
        return self._reaches(folder) and not is_narrowed

    @functools.cached_property
    def _unused(self) -> set[str]:
        """The tests and classes beside one that was named, as in ``FILE::TEST``."""
        return self._children - self._opened - self._offered

    @property
    def _only_failures(self) -> bool:
        return bool(self.config.getoption("lf", False))

    def _has_other_parameters(self, test: Json) -> bool:
        precisions = getattr(self.config.option, "trtconform_precision", None)
        ranks = settings_of(self.config).ranks
        if precisions and test["precision"] and test["precision"] not in precisions:
            return True
        return bool(ranks and test["ranks"] not in ranks)

    def _reaches(self, path: Path) -> bool:
        """The project's own ``testpaths`` are no selection: a test that they have lost is gone."""
        config = self.config
        here = config.invocation_params.dir
        path = path.resolve()
        if any(path.is_relative_to((here / each).resolve()) for each in config.option.ignore or ()):
            return False
        for pattern in config.option.ignore_glob or ():
            if fnmatch.filter(map(str, (path, *path.parents)), os.path.normpath(here.resolve() / pattern)):
                return False
        if config.args_source == pytest.Config.ArgsSource.TESTPATHS:
            return True
        return any(path.is_relative_to((here / each.partition("::")[0]).resolve()) for each in config.args)
