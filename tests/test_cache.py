import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtconform._util.cache import Cache
from trtconform._util.files import file_name, replacing
from trtconform._util.parsing import parse_bytes
from trtconform.errors import InputError


def fetch(cache, key, data=b"plan" * 250):
    entry = cache.fetch({"key": key}, lambda: memoryview(data))
    assert bytes(entry.data) == data
    return entry.origin


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    cache = Cache(tmp_path)
    assert [fetch(cache, 1), fetch(cache, 1)] == ["built", "cache"]
    (path,) = tmp_path.glob("*.entry")
    path.write_bytes(damage(path.read_bytes()))
    assert [fetch(cache, 1), fetch(cache, 1)] == ["rebuilt", "cache"]


def test_an_entry_that_only_saves_time_needs_no_writable_folder(tmp_path):
    (tmp_path / "file").touch()
    for folder, found in ((tmp_path / "file" / "cache", None), (tmp_path / "cache", b"values")):
        Cache(folder).put({"key": 1}, memoryview(b"values"))
        assert Cache(folder).get({"key": 1}) == found


def test_the_least_recently_used_entry_goes_first(tmp_path):
    cache = Cache(tmp_path, limit=2500)
    fetch(cache, "used again"), fetch(cache, "left")
    for path in tmp_path.glob("*.entry"):
        os.utime(path, (1, 1))
    fetch(cache, "used again"), fetch(cache, "new")
    assert [fetch(cache, key) for key in ("used again", "new", "left")] == ["cache", "cache", "built"]
    assert fetch(cache, "too large", b"x" * 3000) == "built"
    assert sum(path.stat().st_size for path in tmp_path.glob("*.entry")) <= 2500


def test_of_many_processes_one_builds(tmp_path):
    code = """
import pathlib, sys, time
from trtconform._util.cache import Cache
entry = Cache(pathlib.Path(sys.argv[1])).fetch({}, lambda: time.sleep(0.5) or memoryview(b"plan" * 10**6))
print(entry.origin, entry.data.nbytes)
"""
    runs = [
        subprocess.Popen([sys.executable, "-c", code, tmp_path], stdout=subprocess.PIPE, text=True) for _ in range(5)
    ]
    assert sorted(run.communicate(timeout=60)[0] for run in runs) == ["built 4000000\n", *["cache 4000000\n"] * 4]


def test_a_cache_that_cannot_be_written_says_what_to_set(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Set TRTCONFORM_CACHE"):
        fetch(Cache(tmp_path / "file"), 1)


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "a") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


@given(st.text(), st.text())
def test_any_text_becomes_one_file_name_of_its_own(first, second):
    name = file_name(first)
    assert name and "/" not in name and not name.startswith(".") and len(name) < 128
    assert (name == file_name(second)) == (first == second)


def test_sizes_are_read_as_people_type_them():
    assert [parse_bytes(text) for text in ("0", "512M", " 1.5 GiB", "2kb")] == [0, 2**29, 3 * 2**29, 2048]
    with pytest.raises(InputError, match="like 512M"):
        parse_bytes("-1G")
