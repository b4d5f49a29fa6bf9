"""The verdict on trial: it must pass the engine and every correct variant, and fail every injected fault."""

import pytest


@pytest.mark.ranks(1)
def test_faults_are_caught(trial):
    assert trial.false_alarms() == {}
    assert trial.faults and trial.missed() == []
