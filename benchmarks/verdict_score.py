"""Faults caught and false alarms, for trtconform and for its peers' default rules, on the same outputs.

python -m benchmarks.verdict_score PRECISION [held-out]
"""

import os
import statistics
import sys
from collections import Counter, defaultdict

import numpy as np

from benchmarks.peers import polygraphy_passes
from fixtures.proof.faults import SIZED
from fixtures.proof.subjects import CALIBRATION, HELD_OUT
from fixtures.proof.trial import Trial
from trtconform import Precision
from trtconform.backends import choice
from trtconform.execute import building
from trtconform.processes.world import World
from trtconform.reporting.environment import describe, headline
from trtconform.runner.builders import plan_for
from trtconform.target import tf32

TORCH_RTOL = {"fp32": 1.3e-6, "tf32": 1.3e-6, "fp16": 1e-3, "bf16": 1.6e-2}


def rules(trial, output):
    actual = output.astype(np.float64)
    oracle = trial.expectation.outputs["output"].values
    baseline_error = np.abs(trial.correct["node by node"].astype(np.float64) - oracle).max()
    return {
        "trtconform": trial.judge(output).passed,
        "Polygraphy's default": polygraphy_passes(actual, oracle),
        "torch.testing's default": np.allclose(actual, oracle, rtol=TORCH_RTOL[trial.victim.precision], atol=1e-5),
        "rtol = atol = 1e-2": np.allclose(actual, oracle, rtol=1e-2, atol=1e-2),
        "twice the baseline's worst error": np.abs(actual - oracle).max() <= 2 * baseline_error,
    }


def smallest_caught(trial, edit):
    """The last of 1, 1/√2, 1/2, ... at which the fault is still caught."""
    caught = np.inf
    size = 1.0
    while size > 1e-8 and not trial.judge(trial.victim.edited(lambda matrix: edit(matrix, size))):  # noqa: B023
        caught = size
        size /= 2**0.5
    return caught


def trials(subjects, precision, backend):
    for make in subjects.values():
        case = make()
        world = World()
        engine, _ = building.load_engine(backend, plan_for(backend, case, precision, world), world)
        with engine:
            for index, sample in enumerate(case.samples):
                yield Trial.of(case, index, precision, engine.run(sample.inputs)["output"])


def main(precision, groups):
    os.environ[tf32.REQUEST] = str(int(precision == Precision.TF32))
    backend = choice.open_backend("auto")
    smallest = defaultdict(list)
    print(precision, headline(describe(backend.name)))
    for title, subjects in groups.items():
        alarms, caught, missed, hidden = Counter(), Counter(), Counter(), Counter()
        correct = faults = 0
        tightest = (1.0, "")
        for trial in trials(subjects, precision, backend):
            name = trial.victim.case.name
            correct += len(trial.correct)
            faults += len(trial.faults)
            for output in trial.correct.values():
                alarms.update({rule: int(not passed) for rule, passed in rules(trial, output).items()})
            for output in trial.faults.values():
                caught.update({rule: int(not passed) for rule, passed in rules(trial, output).items()})
            missed.update(f"{fault} ({name})" for fault in trial.missed())
            hidden.update(list(trial.below_noise))
            tightest = min(tightest, (trial.judge(trial.correct["the engine"]).headroom, name))
            for fault, (edit, _) in SIZED.items():
                smallest[fault].append(smallest_caught(trial, edit))
        print(f"\n{title}: {len(subjects)} graphs, {correct} correct outputs, {faults} faults above the noise")
        for rule in caught:
            print(f"  {rule:34} caught {caught[rule] / faults:6.1%}   false alarms {alarms[rule] / correct:6.1%}")
        print(f"  the engine's least headroom: {tightest[0]:.0%} ({tightest[1]})")
        print(f"  missed: {dict(missed)}\n  below the noise: {dict(hidden)}")
    print("\nsmallest size caught, median over all graphs and seeds")
    for fault, sizes in smallest.items():
        print(f"  {fault:24} {statistics.median(sizes):.2g}")


if __name__ == "__main__":
    calibration = {} if sys.argv[2:] == ["held-out"] else {"calibration": CALIBRATION}
    main(Precision.parse(sys.argv[1]), calibration | {"held out": HELD_OUT})
