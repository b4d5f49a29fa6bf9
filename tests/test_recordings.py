"""A recording that was stored is judged as it was when it was made, and no other file passes for one."""

import contextlib
import dataclasses
import json
import zipfile

import ml_dtypes
import numpy as np
import pytest
import recorded
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import Options, decoder, options, prepared_for

from trtconform import Cause, Status, Subject, pipeline
from trtconform.backends.cpu.backend import CpuBackend
from trtconform.errors import InputError
from trtconform.execute import storage
from trtconform.execute.executing import execute
from trtconform.model.recording import Ended, Run, Token
from trtconform.model.result import Error
from trtconform.processes.world import World

PLAIN = Options("fp16", layers=False, decode=0, held_to="itself", lifecycle=False, keep_fp32=())


def judged(prepared, recording, backend="cpu"):
    return pipeline.judge_recording(prepared, recording, backend, World())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    prepared, path = prepared_for(PLAIN.case(decoder()), "fp16"), tmp_path_factory.mktemp("stored") / "recording.zip"
    storage.save(execute(prepared, CpuBackend(), World()), prepared, path)
    return prepared, path


@settings(max_examples=4)
@given(options(keep_fp32=[()]), st.sampled_from([1.0, 1.5]))
def test_a_stored_recording_gets_the_same_checks(tmp_path_factory, chosen, gain):
    prepared = prepared_for(chosen.case(decoder(gain_on_a_past=gain)), chosen.precision)
    entries = list(execute(prepared, CpuBackend(), World()))
    storage.save(entries, prepared, path := tmp_path_factory.mktemp("stored") / "recording.zip")
    direct, later = judged(prepared, entries), judged(prepared, storage.load(prepared, path))
    assert (later.status, later.message) == (direct.status, direct.message)
    assert later.checks == direct.checks


@pytest.mark.parametrize("dtype", [bool, ">f4", np.int64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 2)])
def test_arrays_keep_their_values_and_errors_their_status(stored, tmp_path, dtype, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype).T
    ended = Ended(Error("RunError", Status.RUN_ERROR, "the GPU reported an error"), 1)
    storage.save([Run(0, {"array": array}), ended], stored[0], tmp_path / "file")
    run, end = storage.load(stored[0], tmp_path / "file")
    assert (run.outputs["array"].dtype.name, run.outputs["array"].shape) == (array.dtype.name, array.shape)
    assert run.outputs["array"].tolist() == array.tolist()
    assert end == ended


def test_a_run_that_breaks_off_leaves_the_earlier_file(stored, tmp_path):
    def broken():
        yield Ended()
        raise KeyboardInterrupt

    (path := tmp_path / "recording.zip").write_bytes(stored[1].read_bytes())
    with pytest.raises(KeyboardInterrupt):
        storage.save(broken(), stored[0], path)
    assert [own.read_bytes() for own in tmp_path.iterdir()] == [stored[1].read_bytes()]


@settings(max_examples=60)
@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_damaged_file_is_refused_unless_its_contents_are_whole(stored, tmp_path_factory, place, is_cut):
    prepared, path = stored
    content = bytearray(path.read_bytes())
    at = int(place * len(content))
    content[at:] = b"" if is_cut else bytes([content[at] ^ 0xFF]) + content[at + 1 :]
    (damaged := tmp_path_factory.mktemp("damaged") / "recording.zip").write_bytes(content)
    with contextlib.suppress(InputError):
        entries = list(storage.load(prepared, damaged))
        assert not is_cut
        np.testing.assert_equal([vars(own) for own in entries], [vars(own) for own in storage.load(prepared, path)])


@pytest.mark.parametrize(
    ("model", "precision", "changes", "difference"),
    [
        ({"gain": 2.0}, "fp16", {}, "graph"),
        ({}, "bf16", {}, "precision"),
        ({}, "fp16", {"keep_fp32": ("Softmax",)}, "nodes kept in fp32"),
        ({}, "fp16", {"samples": PLAIN.case(decoder()).samples[::-1]}, "inputs"),
    ],
)
def test_the_recording_of_another_case_is_refused(stored, model, precision, changes, difference):
    other = prepared_for(PLAIN.case(decoder(**model)).replace(**changes), precision)
    with pytest.raises(InputError, match=f"is of another case: it differs in its {difference}"):
        list(storage.load(other, stored[1]))


def test_a_later_format_is_refused(stored, tmp_path):
    with zipfile.ZipFile(tmp_path / "later.zip", "w") as archive:
        archive.writestr("recording.json", json.dumps({"format": storage.FORMAT + 1}))
    with pytest.raises(InputError, match="Upgrade trtconform"):
        list(storage.load(stored[0], tmp_path / "later.zip"))


def test_a_recording_without_what_the_checklist_asks_for_is_no_pass(stored):
    asking = prepared_for(dataclasses.replace(PLAIN, layers=True, lifecycle=True).case(decoder()), "fp16")
    result = judged(asking, storage.load(asking, stored[1]))
    assert result.status == Status.NOT_JUDGED
    assert {item.subject for item in result.open_items} == {Subject.KERNELS, Subject.LIFECYCLE}


def test_tensorrts_recording_of_a_decoder_passes_in_every_subject():
    prepared = recorded.whole_case()
    result = judged(prepared, storage.load(prepared, recorded.WHOLE), "tensorrt")
    assert result.passed, str(result)
    subjects = {Subject.OUTPUT, Subject.SOURCE, Subject.DECODING, Subject.KERNELS, Subject.LIFECYCLE}
    assert subjects <= {check.subject for check in result.checks if check.judged}


def test_tensorrts_recording_fails_with_one_wrong_token_though_all_kernels_are_right():
    def spoilt(entry):
        if not (isinstance(entry, Token) and entry.number == 2):
            return entry
        return dataclasses.replace(entry, outputs={**entry.outputs, "logits": entry.outputs["logits"] * 1.05})

    prepared = recorded.whole_case()
    result = judged(prepared, map(spoilt, storage.load(prepared, recorded.WHOLE)), "tensorrt")
    assert (result.status, result.cause) == (Status.WRONG_VALUES, Cause.TENSORRT), str(result)
