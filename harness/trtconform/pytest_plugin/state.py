"""What the parts of the plugin leave for each other."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from trtconform.model.record import Record

if TYPE_CHECKING:
    from trtconform.processes.pool import RankPool
    from trtconform.processes.world import World
    from trtconform.pytest_plugin.conformance import Lookahead

WORKER_MODULE = "trtconform.pytest_plugin.worker"
PROBE_MODULE = "trtconform.pytest_plugin.probe"
SUBORDINATE_PLUGIN = "trtconform-subordinate"

BACKEND = pytest.StashKey[str]()
"""On the config: the backend's name, once ``auto`` is resolved."""
LAUNCHED_POOL: pytest.StashKey[RankPool] = pytest.StashKey()
"""On the config: the ranks that mpirun started."""
IS_RANK = pytest.StashKey[bool]()
"""On the config: this process is a rank or the probe, and reports to another pytest."""
WORLD: pytest.StashKey[World] = pytest.StashKey()
"""On the config of a rank: the world of the test that is running."""
LOOKAHEAD: pytest.StashKey[Lookahead] = pytest.StashKey()
"""On the config, while there are workers for ``conforms``."""
UNCOLLECTED = pytest.StashKey[set[str]]()
"""On the config: the ids of tests that exist, and that this run did not make because it was not going to run them."""
NOT_CHECKED = pytest.StashKey[list[str]]()
UNMATCHED = pytest.StashKey[list[str]]()
"""On the config: the known issues that name no test."""
RECORD = pytest.StashKey[Record]()
"""On an item."""

RECORD_ATTRIBUTE = "trtconform"
"""On a report: the record as JSON, which also survives pytest-xdist's transport."""
FAILURE_ATTRIBUTE = "trtconform_failure"
"""On a report: whether its ranks crashed or timed out."""
NOT_RUN_ATTRIBUTE = "trtconform_not_run"
