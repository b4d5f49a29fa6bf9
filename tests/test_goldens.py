import dataclasses
import json
import re

import numpy as np
import pytest

from trtconform import Case, GraphBuilder, Mismatch, Precision, Sample, seeded
from trtconform.compare.assess import assess
from trtconform.errors import GoldenDamaged, GoldenError, GoldenMissing, GoldenStale
from trtconform.model.record import Record
from trtconform.processes.world import World
from trtconform.reference.goldens.store import GoldenFile
from trtconform.reference.goldens.update import orphans, update
from trtconform.runner.golden import Judge


def make_case(weight=3.0, seed="x", rows=4):
    op = GraphBuilder("scaled")
    op("ArgMax", op("Mul", op.input("x", [rows, 32]), weight, name="y/0"), axis=1, name="best")
    sample = Sample("only", {"x": seeded.normal(seed, (rows, 32))})
    return Case("my model", op.model({"y/0": [rows, 32], "best": [rows, 1]}, {"best": np.int64}), [sample])


def golden_of(folder, precision=Precision.BF16, **changes):
    case = make_case(**changes)
    return GoldenFile(folder, case, case.samples[0], precision)


def check(golden, factor=3.0, **options):
    x = golden.sample.inputs["x"]
    outputs = {"y/0": (x * factor).astype(golden.precision.dtype), "best": x.argmax(1, keepdims=True)}
    return Judge(golden.folder, golden.precision, World(), Record(), **options).check(
        golden.case, golden.sample, outputs
    )


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(params=[4, 4000], ids=["whole", "sketch"])
def golden(tmp_path, request):
    golden = golden_of(tmp_path, rows=request.param)
    assert update(golden) == "new"
    return golden


def test_a_golden_is_plain_npy_and_json(golden):
    assert check(golden).passed
    assert json.loads(golden.path.read_text())["format"] == 1
    assert {np.load(path).dtype.kind for path in golden.folder.rglob("*.npy")} == {"f", "i"}


def test_missing_stale_and_wrong_are_told_apart_and_nothing_is_written(golden):
    before, rows = snapshot(golden.folder), len(golden.sample.inputs["x"])
    with pytest.raises(GoldenMissing, match="--update-golden"):
        check(dataclasses.replace(golden, precision=Precision.FP16))
    with pytest.raises(GoldenStale, match="stale: the graph changed"):
        check(golden_of(golden.folder, weight=3.0001, rows=rows))
    with pytest.raises(GoldenStale, match="stale: the inputs changed") as stale:
        check(golden_of(golden.folder, seed="other", rows=rows))
    assert stale.value.what_changed == "the inputs changed"
    with pytest.raises(Mismatch, match="where rounding explains"):
        check(golden, factor=3.2)
    assert snapshot(golden.folder) == before


@pytest.mark.parametrize(
    "damage", [None, lambda old: b"", lambda old: old[: len(old) // 2], lambda old: old[:-9] + b"7" + old[-8:]]
)
def test_damage_to_any_file_shows_and_is_repaired_on_request(golden, damage):
    for path, (_, content) in snapshot(golden.folder).items():
        path.write_bytes(damage(content)) if damage else path.unlink()
        with pytest.raises(GoldenMissing if path == golden.path and not damage else GoldenDamaged):
            check(golden)
        assert update(golden) and path.read_bytes() == content


def test_a_widened_budget_is_damage_but_other_line_endings_are_not(golden):
    content = json.loads(golden.path.read_text())
    golden.path.write_bytes(b"\xef\xbb\xbf" + json.dumps(content, indent=8).replace("\n", "\r\n").encode())
    assert check(golden).passed
    content["outputs"]["y/0"]["budget"]["rms"] *= 10
    golden.path.write_text(json.dumps(content))
    with pytest.raises(GoldenDamaged, match="was edited"):
        check(golden)


def test_a_golden_from_a_later_release_is_neither_read_nor_overwritten(golden):
    golden.path.write_text('{"format": 99}')
    with pytest.raises(GoldenError, match="Upgrade trtconform"):
        update(golden)
    assert golden.path.read_text() == '{"format": 99}'


def test_updating_writes_only_what_changed_and_never_from_the_engine(golden):
    before = snapshot(golden.folder)
    with pytest.raises(Mismatch):
        check(golden, factor=4.0, updating=True)
    assert snapshot(golden.folder) == before
    changed = golden_of(golden.folder, weight=4.0, rows=len(golden.sample.inputs["x"]))
    assert re.fullmatch(
        r"the graph changed: 'y/0' moved by \d+.*× its budget \(33% of its RMS\); 'best' is the same", update(changed)
    )
    assert check(changed, factor=4.0).passed and len(snapshot(golden.folder)) == len(before)


def test_precisions_share_files_and_do_not_disturb_each_other(tmp_path):
    first, second = (golden_of(tmp_path, precision) for precision in (Precision.FP16, Precision.BF16))
    update(first), update(second)
    assert len(list(tmp_path.rglob("y*.oracle.*"))) == 1
    update(golden_of(tmp_path, Precision.FP16, weight=5.0))
    assert check(second).passed


def test_orphans_are_listed_and_left(tmp_path):
    golden = golden_of(tmp_path)
    update(golden)
    update(dataclasses.replace(golden, sample=Sample("gone", golden.sample.inputs)))
    update(dataclasses.replace(golden, case=dataclasses.replace(golden.case, name="other")))
    golden.path.with_name("stray.npy").touch()
    reasons = [line.rpartition("/")[2] for line in orphans(tmp_path, {"my model": ["only"]})]
    assert reasons == [
        "gone: its case has no such sample",
        "stray.npy: no manifest names it",
        "other: no test of this run used it",
    ]


def test_an_update_tells_a_harmless_change_from_another_shape(golden):
    rows = len(golden.sample.inputs["x"])
    assert "'y/0' did not move" in update(golden_of(golden.folder, weight=3.00001, rows=rows))
    assert f"'y/0' was bfloat16 [{rows}, 32], and is bfloat16 [5, 32]" in update(golden_of(golden.folder, rows=5))


@pytest.mark.parametrize("rows", [8, 4000])
def test_a_golden_keeps_the_budget_of_small_values(tmp_path, rows):
    op = GraphBuilder("masked")
    keep = np.arange(32) < 20
    op("Where", keep, op("Tanh", op.input("x", [rows, 32])), -1e4, name="y")
    x = seeded.normal("x", (rows, 32))
    case = Case("masked", op.model({"y": [rows, 32]}), [Sample("only", {"x": x})])
    golden = GoldenFile(tmp_path, case, case.samples[0], Precision.FP16)
    update(golden)
    y = np.where(keep, np.tanh(x), -1e4).astype(np.float16)
    assert assess({"y": y}, golden.load())
    y[5, :20] *= 1.1
    assert not assess({"y": y}, golden.load())
