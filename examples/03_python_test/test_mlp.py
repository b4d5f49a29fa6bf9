"""Two ways to test an engine: hand the whole case to `run_case`, or run the engine yourself."""

import pytest

from trtconform import Case, GraphBuilder, Sample, Subject, seeded


def mlp():
    op = GraphBuilder("mlp")
    hidden = op("Relu", op("MatMul", op.input("x", ["batch", 32]), seeded.normal("up", (32, 64), 0.2)))
    op("MatMul", hidden, seeded.normal("down", (64, 32), 0.1), name="y")
    return op.model({"y": ["batch", 32]})


# The optimization profile spans the samples, so the batch runs from 1 to 8.
SAMPLES = [Sample(f"batch{rows}", {"x": seeded.normal("x", (rows, 32))}) for rows in (1, 8)]
CASE = Case("mlp", mlp(), SAMPLES)


@pytest.mark.ranks(1)  # runs outside pytest's process, so a crash or a hang costs only this test
def test_outputs_and_kernels(run_case):
    # run_case builds the engine, runs it, and fails the test unless every item of the checklist passes.
    result = run_case(CASE.replace(layers=True))
    assert Subject.KERNELS in {item.subject for item in result.checklist}


@pytest.mark.ranks(1)
def test_two_runs_give_the_same_bits(build_engine, golden):
    # Here the test runs the engine, and `golden` judges what it returns.
    engine = build_engine(CASE)
    for sample in CASE.samples:
        outputs = engine.run(sample.inputs)
        golden.check(CASE, sample, outputs)
        golden.check_same_bits(outputs, engine.run(sample.inputs))
