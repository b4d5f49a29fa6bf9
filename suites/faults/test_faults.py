"""The verdict on trial: it must pass the engine and every honest variant, and fail every injected fault."""

import pytest


@pytest.mark.ranks(1)
def test_faults_are_caught(trial):
    assert trial.false_alarms() == {}
    assert trial.faults and trial.missed() == []
