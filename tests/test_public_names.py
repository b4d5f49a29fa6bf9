"""What the package offers: the names of today, and those of release 0.1."""

import inspect
from pathlib import Path

import pytest
import zoo

import trtconform

RELEASED = (Path(__file__).with_name("released") / "imports-1.txt").read_text().splitlines()
"""What the release exported or documented, and what its fixtures and suites import: users have copies of those."""


@pytest.mark.parametrize("statement", RELEASED)
def test_a_released_import_works(statement):
    names = {}
    exec(statement, names)
    assert names[statement.split()[-1]] is not None


def test_released_functions_still_take_messages():
    from trtconform.graphs.walk import copy_of
    from trtconform.graphs.widen import emulate

    half = trtconform.retype(zoo.mlp(), "fp16").model
    assert copy_of(half) == half
    assert "Cast" in {node.op_type for node in emulate(half).graph.node}


@pytest.mark.parametrize("name", trtconform.__all__)
def test_a_public_name_has_a_docstring_with_an_example(name):
    assert "Example:" in inspect.getdoc(getattr(trtconform, name))
