"""Collects the tests for a launched pytest, and tells it whether any of them uses trtconform."""

import pytest

from trtconform.pytest_plugin import matrix
from trtconform.pytest_plugin.subordinate import Subordinate


class Probe(Subordinate):
    def configure(self, config: pytest.Config) -> None:
        super().configure(config)
        config.option.collectonly = True

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.client.channel.send("collected", uses_trtconform=any(map(matrix.uses_trtconform, session.items)))


if __name__ == "__main__":
    Probe.main()
