"""Case files and arrays, as people really save them."""

import dataclasses
import io
import re
import sys

import numpy as np
import onnx
import onnx.reference
import pytest
import zoo
from polygraphy.json import save_json

from trtconform._util import toml
from trtconform.data import arrays
from trtconform.errors import InputError
from trtconform.sources import spec as case_file
from trtconform.sources.spec import CaseSpec
from trtconform.tools import known_issues


def read_case(folder, text):
    (folder / "case.toml").write_text(f"model = 'a.onnx'\n{text}", encoding="utf-8")
    return case_file.read(folder / "case.toml")


def read_arrays(folder, *sources, names=("x", "y")):
    return arrays.read(map(CaseSpec(folder=folder, model="").named, sources), names, "input")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("folder = 'a'", "case.toml: unknown key 'folder'."),
        ("Model = 'b.onnx'", "case.toml: model is there twice. Remove one."),
        ("goldens = 0", "case.toml: goldens is 0. Give true or false."),
        ("ranks = [1, true]", "case.toml: ranks is True. Give a whole number."),
        ("ranks = 2000", "case.toml: ranks is 2000. Give a number from 1 to 1024."),
        ("builder = 3", "case.toml: builder is 3. Give a table."),
        ("profiles = [[1, 2, 3]]", "case.toml: profiles is [1, 2, 3]. Give a table."),
        ("[builder]\noptimization-level = 6", "[builder]: optimization_level is 6. Give a number from 0 to 5."),
        ("[builder]\nworkspace = 'much'", "[builder]: workspace: 'much' is not a size. Write it like 512M or 8G."),
        ("[tolerances]\ny = 0.1", "[tolerances]: y is 0.1. Give a table."),
        ("[tolerances.y]\nrtol = true", "[tolerances.y]: rtol is True. Give a number."),
        ("[tolerances.y]\natol = inf", "[tolerances.y]: atol is inf. Give a finite number"),
        ("[inputs.x]\nbetween = [0, 'a']", "[inputs.x]: between is 'a'. Give a number."),
        ("[inputs.x]\nvalue = 1\nmask = true", "[inputs.x]: give only one of between, value, mask and length_of."),
        ("[[profiles]]\nx = {mini = 1}", "[profiles]: x: unknown key 'mini'. Did you mean 'min'?"),
        ("[tokens]\nmax_batch = 0\nmax_sequence = 1", "[tokens]: max_batch is 0. Give a number from 1 up."),
        ("format = 'one'", "case.toml: format is 'one'. Give a whole number."),
    ],
)
def test_a_mistake_gets_one_line_with_its_place_and_remedy(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        read_case(tmp_path, text)
    assert "\n" not in str(caught.value)


def test_keys_are_forgiving_and_the_users_own_names_are_kept(tmp_path):
    spec = read_case(tmp_path, "precisions = []\n[tokens]\n[Profiles]\nIn-Put = {MIN = 1, opt = 2, max = 3}\nranks = 4")
    assert spec == CaseSpec(folder=tmp_path, model="a.onnx", profiles=({"In-Put": [1, 2, 3], "ranks": [4]},))


def test_a_new_field_is_a_new_key(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Extended(CaseSpec):
        max_loss: float | None = None

    spec = toml.Reader(tmp_path).build(Extended, {"model": "a", "Max-Loss": 0.5}, folder=tmp_path)
    assert spec.max_loss == 0.5


@pytest.mark.parametrize("read", [case_file.read, known_issues.read, arrays.parse_json])
def test_latin_1_is_refused(tmp_path, read):
    (tmp_path / "file").write_bytes("\nmodel = 'modèle.onnx'".encode("latin-1"))
    with pytest.raises(InputError, match=r"line 2 has the byte 0xE8\. Save the file as UTF-8"):
        read(tmp_path / "file")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_read_whole(tmp_path, encoding):
    (tmp_path / "case.toml").write_bytes("model = 'modèle.onnx'".encode(encoding))
    assert case_file.read(tmp_path / "case.toml").model == "modèle.onnx"


@pytest.mark.parametrize("dtype", ["f2", "f4", "i8"])
def test_big_endian_arrays_are_read_as_native_ones(tmp_path, dtype):
    values = np.arange(6).astype(f">{dtype}")
    np.save(tmp_path / "a.npy", values)
    np.savez(tmp_path / "b.npz", x=values)
    save_json([{"x": values}], str(tmp_path / "c.json"))
    found = [sample.values["x"] for sample in read_arrays(tmp_path, "a.npy", "b.npz", "c.json", names=["x"])]
    assert [array.dtype for array in found] == [np.dtype(dtype)] * 3
    assert [array.tolist() for array in found] == [[0, 1, 2, 3, 4, 5]] * 3


def test_a_pickle_inside_an_archive_is_refused(tmp_path):
    np.savez(buffer := io.BytesIO(), x=np.array([{}], object))
    (tmp_path / "a.npz").write_bytes(buffer.getvalue())
    with pytest.raises(InputError, match="pickled objects, which are never loaded"):
        read_arrays(tmp_path, "a.npz")


@pytest.mark.parametrize(
    "sources", ["x=1.npy y=2.npy x=3.npy y=4.npy", "x=1.npy x=3.npy y=2.npy y=4.npy", "a/x.npy y=2.npy b/x.npy y=4.npy"]
)
def test_a_name_that_is_given_again_begins_another_sample(tmp_path, sources):
    for name, value in {"1": 1, "2": 2, "3": 3, "4": 4, "a/x": 1, "b/x": 3}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, value)
    found = {sample.name: sample.values for sample in read_arrays(tmp_path, *sources.split())}
    assert found == {"given": {"x": 1, "y": 2}, "given-1": {"x": 3, "y": 4}}
    with pytest.raises(InputError, match="2 for 'x', 1 for 'y'"):
        read_arrays(tmp_path, *sources.split()[:-1])


def test_no_two_samples_share_a_name(tmp_path):
    for name in ("a", "a-2"):
        np.save(tmp_path / name, 0)
    assert len({sample.name for sample in read_arrays(tmp_path, "a-2.npy", "a.npy", "a.npy", names=["x"])}) == 3


IN_AN_ASCII_LOCALE = """
    import sys
    import numpy as np, trtconform
    from trtconform.cli.main import main
    from trtconform.graph import saving

    assert sys.getfilesystemencoding() == "ascii"
    saving.IN_MEMORY_UP_TO = 0  # so that the oracle reads the model from the cache, as it does a large one
    model, case, *options = sys.argv[1:]
    with np.load("arrays.npz") as arrays:
        assert trtconform.judge(model, {"x": arrays["x"]}, {"y": arrays["y"]}, "fp16").passed
    sys.exit(main(["check", case, "--precision=fp16"]) or main(["check", model, *options]))
"""


def test_any_name_works_in_an_ascii_locale_and_big_endian_halves_are_fp16(project):
    x = np.random.default_rng(0).standard_normal((4, 32), np.float32)
    y = onnx.reference.ReferenceEvaluator(zoo.mlp()).run(None, {"x": x})[0].astype(">f2")
    folder = project.folder
    onnx.save(zoo.mlp(), folder / "modèle.onnx", save_as_external_data=True, location="réel.bin", size_threshold=0)
    np.savez(folder / "arrays", x=x.astype(">f4"), y=y)
    np.save(folder / "entrée", x)
    np.save(folder / "sortie", y)
    (folder / "café.toml").write_text(
        "model = 'modèle.onnx'\nsamples = 'entrée.npy'\noutputs = 'sortie.npy'\ngoldens = false", "utf-8"
    )
    project.write("script.py", IN_AN_ASCII_LOCALE)
    arguments = ["modèle.onnx", "café.toml", "--inputs=entrée.npy", "--outputs=sortie.npy"]
    environment = {"LC_ALL": "C", "PYTHONUTF8": "0", "TRTCONFORM_CACHE": str(folder / "caché[1]")}
    run = project.run([sys.executable, "script.py", *arguments], environment)
    assert run.code == 0
    assert run.output.count("modèle: 3 nodes; samples given-entrée") == 2
    assert run.results["tests"][0]["precision"] == "fp16"
