"""A graph written against TensorRT's network API, with a scope in fp32."""

import pytest

pytestmark = pytest.mark.ranks(1)


def test_normalization(normalization, build_engine, golden):
    engine = build_engine(normalization)
    for sample in normalization.samples:
        golden.check(normalization, sample, engine.run(sample.inputs))


def test_normalization_builds(normalization, build_plan):
    assert build_plan(normalization).nbytes > 0
