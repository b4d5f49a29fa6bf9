import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from trtconform import Tolerance
from trtconform.backends import machine
from trtconform.cli.main import main
from trtconform.compare.tolerance import compare


@pytest.fixture
def command(tmp_path, capsys):
    def run(actual, expected, *options):
        for name, content in (("a.npy", actual), ("e.npy", expected)):
            if isinstance(content, bytes):
                (tmp_path / name).write_bytes(content)
            elif content is not None:
                np.save(tmp_path / name, content)
        code = main(["compare", str(tmp_path / "a.npy"), str(tmp_path / "e.npy"), *options])
        return code, "".join(capsys.readouterr())

    return run


VALUES = np.arange(12.0).reshape(3, 4)


@pytest.mark.parametrize(
    "saved",
    [VALUES.astype(">f4"), np.asfortranarray(VALUES), VALUES.astype(ml_dtypes.bfloat16), VALUES.astype(np.uint8)],
)
def test_files_as_people_save_them_compare_alike(command, saved):
    assert command(saved, VALUES)[0] == 0
    wrong = VALUES.copy()
    wrong[2, 1] = 10
    code, text = command(saved, wrong, "--rtol", "0.01")
    assert code == 1 and "1 of 12 values" in text and "at [2, 1], got 9, expected 10, 10× the tolerance" in text


def test_shapes_are_not_broadcast(command):
    code, text = command(np.zeros((1, 4)), np.zeros((3, 4)))
    assert code == 1 and "has shape (1, 4), expected (3, 4)" in text


def test_large_integers_are_not_rounded(command):
    assert command(np.array([2**62 + 1]), np.array([2**62]))[0] == 1


def test_the_worst_element_is_found_across_chunks(command):
    expected = np.zeros((3000, 1000), np.float16)
    actual = expected.copy()
    actual[5, 5], actual[2900, 7] = 1, 2
    assert "2 of 3,000,000" in (text := command(actual, expected, "--atol", "0.5")[1]) and "at [2900, 7]" in text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"1,2,3\n", "not a .npy file"),
        (b"\x93NUMPY\x01\x00v\x00{'descr': ", "truncated or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (np.array([{}], object), "pickled"),
        (np.array(["text"]), "Save real numbers"),
    ],
)
def test_bad_files_get_one_line_and_exit_2(command, content, cause):
    code, text = command(content, VALUES)
    assert code == 2 and cause in text and text.count("\n") == 1


@pytest.mark.parametrize("value", ["-1", "nan", "inf"])
def test_a_tolerance_that_accepts_anything_or_nothing_is_refused(command, value):
    assert command(VALUES, VALUES, f"--atol={value}")[0] == 2


@given(st.data(), st.sampled_from([0, 0.01, 1]), st.sampled_from([0, 0.5]))
def test_the_comparison_is_numpys_isclose(data, rtol, atol):
    elements = st.sampled_from([0.0, 1.0, 1.005, -1.0, 1.5, 6e4, np.inf, -np.inf, np.nan])
    actual, expected = (data.draw(arrays(np.float32, 2, elements=elements.map(np.float32))) for _ in range(2))
    close = np.isclose(actual.astype(float), expected.astype(float), rtol=rtol, atol=atol, equal_nan=True)
    assert compare("y", actual, expected, Tolerance(rtol=rtol, atol=atol)).passed == close.all()


def test_doctor_says_what_is_there(capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert "ok  mpi" in text
    assert ("says nothing of TensorRT's numbers" in text) == (not machine.gpus())


def test_doctor_says_what_to_install(project):
    run = project.run([sys.executable, "-m", "trtconform", "doctor"], {"MPI4PY_LIBMPI": "no-such-library.so"})
    assert run.code == 1 and "[mpi] extra" in run.output
