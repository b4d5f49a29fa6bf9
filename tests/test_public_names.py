"""What the package offers."""

import inspect

import pytest

import trtconform


@pytest.mark.parametrize("name", trtconform.__all__)
def test_a_public_name_has_a_docstring_with_an_example(name):
    assert "Example:" in inspect.getdoc(getattr(trtconform, name))
