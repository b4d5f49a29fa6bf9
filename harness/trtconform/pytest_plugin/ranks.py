"""One pool of ranks, as pytest uses it: started, given tests one by one, and stopped."""

import itertools
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from trtconform.errors import RankError
from trtconform.processes.channel import Message
from trtconform.processes.naming import name_ranks
from trtconform.processes.pool import RankPool
from trtconform.processes.rounds import Round, Timeouts, await_round, await_start
from trtconform.pytest_plugin import merging
from trtconform.pytest_plugin.reporter import backend_name
from trtconform.pytest_plugin.state import WORKER_MODULE
from trtconform.pytest_plugin.worker import address
from trtconform.target import tf32

PLAIN_TEST_REMEDY = "Run it under a separate mpirun, with no test selected that uses trtconform."
_LEAST_START_SECONDS = 60.0
_MOST_EXIT_SECONDS = 30.0


class PytestRanks:
    """`pool` has the launcher's ranks. Without one, `size` ranks are started."""

    def __init__(self, config: pytest.Config, size: int, timeouts: Timeouts, pool: RankPool | None) -> None:
        self.config = config
        self.size = size
        self.timeouts = timeouts
        self.pool = pool or RankPool(WORKER_MODULE, size)
        self.collected: list[set[str]] = []
        self._last_was_clean = False

    def start(self, items: Sequence[pytest.Item], *, with_tf32: bool) -> str | None:
        """Have the ranks collect `items`. Returns how they disagree, if they do."""
        timeouts = replace(self.timeouts, timeout=max(self.timeouts.timeout, _LEAST_START_SECONDS))
        result = await_start(self.pool, "hello", timeouts)
        if not result.fault:
            self.pool.send("start", **self._briefing(items), environment=tf32.environment(with_tf32))
            result = await_start(self.pool, "collected", timeouts)
        if result.fault:
            raise RankError(merging.with_output(result, self.size))
        answers = [result.of_kind(rank, "collected")[0] for rank in range(self.size)]
        self.collected = [set(answer["tests"]) for answer in answers]
        return _collection_errors(answers) or _disagreement(answers) or self._unseen_plain_test(answers, items)

    def _briefing(self, items: Sequence[pytest.Item]) -> Message:
        config = self.config
        # Left to itself, a rank may find another rootdir: by now an argument may name a file that the run has made.
        arguments = [f"--rootdir={self._portable(config.rootpath)}"]
        if config.inipath:
            arguments.append(f"--config-file={self._portable(config.inipath)}")
        coverage = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
        return {
            "launched": self.pool.launch is not None,
            "arguments": [*arguments, *map(str, config.invocation_params.args)],
            "options": {name: value for name, value in vars(config.option).items() if name == "randomly_seed"},
            "folder": "." if self.pool.launch else str(config.invocation_params.dir),
            "files": list(dict.fromkeys(self._portable(item.path) for item in items)),
            "path": [self._portable(Path(entry).absolute()) for entry in sys.path],
            "backend": backend_name(config),
            "coverage_file": coverage and str(Path(coverage.topdir, coverage.cov.config.data_file)),
        }

    def _portable(self, path: Path) -> str:
        """Another machine may keep the project in another folder."""
        here = self.config.invocation_params.dir
        root = self.config.rootpath
        if path.is_relative_to(here) or (path.is_relative_to(root) and here.is_relative_to(root)):
            return os.path.relpath(path, here)
        return str(path)

    def _unseen_plain_test(self, answers: Sequence[Message], items: Sequence[pytest.Item]) -> str | None:
        """The controller is no rank, so it misses a test that exists only in a world of several."""
        option = self.config.option
        if not self.pool.launch or getattr(option, "lf", False) or getattr(option, "stepwise", False):
            return None
        unseen = {test for answer in answers for test in answer["plain"]} - set(map(address, items))
        if not unseen:
            return None
        return f"{min(unseen)} is collected only on the launcher's ranks, and was not run. {PLAIN_TEST_REMEDY}"

    def lacking(self, item: pytest.Item) -> list[int]:
        """The ranks that did not collect `item`."""
        test = address(item)
        return [rank for rank, tests in enumerate(self.collected) if test not in tests]

    def run(self, item: pytest.Item, following: pytest.Item | None) -> Round:
        self.pool.send(
            "run", test=address(item), next=following and address(following), last_was_clean=self._last_was_clean
        )
        result = await_round(self.pool, "done", self.timeouts)
        self._last_was_clean = not result.troubled
        return result

    def stop(self) -> str | None:
        """Let the ranks exit. Returns what went wrong, if they did not do so cleanly."""
        if self.pool.ended:
            return None
        self.pool.send("stop")
        timeouts = replace(self.timeouts, timeout=min(self.timeouts.timeout, _MOST_EXIT_SECONDS))
        result = await_round(self.pool, "exit", timeouts, "while exiting")
        return merging.with_output(result, self.size) if result.fault else None

    def close(self) -> None:
        """A launcher's ranks are released only once the reports are written, as it may then kill this process."""
        self.pool.kill()
        if not self.pool.launch:
            self.pool.close()


def _collection_errors(answers: Sequence[Message]) -> str | None:
    for answer in answers:
        if answer["errors"]:
            same = [rank for rank, other in enumerate(answers) if other["errors"] == answer["errors"]]
            return f"{name_ranks(same)} could not collect " + "\n\n".join(answer["errors"])
    return None


def _disagreement(answers: Sequence[Message]) -> str | None:
    collected = []
    for answer in answers:
        plain = set(answer["plain"])
        collected.append([test for test in answer["tests"] if test not in plain])
    for rank, tests in enumerate(collected):
        for ours, theirs in itertools.zip_longest(collected[0], tests, fillvalue="nothing"):
            if ours != theirs:
                how = "the same tests in another order" if set(tests) == set(collected[0]) else "other tests"
                return (
                    f"rank {rank} collected {how} than rank 0: {theirs} where rank 0 has {ours}. "
                    "Collection must not depend on the rank, on chance or on the order of a set."
                )
    return None
