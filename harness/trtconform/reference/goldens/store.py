"""One golden on disk: ``<folder>/<case>/<sample>/<precision>.json``, with its .npy files beside it."""

import contextlib
import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtconform._util import npy
from trtconform._util.files import file_name, open_error, write_atomically
from trtconform.backends import machine
from trtconform.case import Case
from trtconform.compare.expected import Expectation
from trtconform.errors import GoldenDamaged, GoldenError, GoldenMissing, GoldenStale
from trtconform.graph.revision import Revision, revision_of
from trtconform.model.precision import Precision
from trtconform.model.samples import Sample
from trtconform.reference.goldens import manifest
from trtconform.reference.goldens.manifest import Json
from trtconform.reference.source_model import original_of

_RESTORE = "Restore it from version control, or write it again with --update-golden."


@dataclass(frozen=True)
class GoldenFile:
    """The golden of one sample in one precision."""

    folder: Path
    case: Case
    sample: Sample
    precision: Precision

    @property
    def path(self) -> Path:
        return self.folder / file_name(self.case.name) / file_name(self.sample.name) / f"{self.precision}.json"

    @property
    def revision(self) -> Revision:
        """That of the model which gives the expected values."""
        return revision_of((original_of(self.case) or self.case).graph)

    def _made_from(self) -> Json:
        case = self.case
        made_from = {"graph": case.digest, "keep_fp32": sorted(case.keep_fp32), "inputs": self.sample.digest}
        original = original_of(case)
        return made_from | {"against": original.digest} if original else made_from

    def load(self, *, even_if_stale: bool = False) -> Expectation:
        """What the golden expects. Raises a `GoldenError` if it is missing, damaged or stale."""
        if not self.path.exists():
            raise GoldenMissing(f"golden missing: there is no {self.path}. Write it with --update-golden.")
        content = read_manifest(self.path)
        if content["precision"] != self.precision:
            raise GoldenDamaged(f"golden damaged: {self.path} was written for {content['precision']}. {_RESTORE}")
        words = {"graph": "the graph", "keep_fp32": "the nodes kept in fp32", "inputs": "the inputs"}
        words["against"] = "the source model"
        now = self._made_from()
        changed = [word for key, word in words.items() if content["made_from"].get(key) != now.get(key)]
        if changed and not even_if_stale:
            what = f"{' and '.join(changed)} changed"
            raise GoldenStale(
                f"golden stale: {what} since {self.path} was written. "
                "If that change is intended, run with --update-golden.",
                what_changed=what,
                only_inputs=changed == [words["inputs"]],
            )
        return manifest.decode(content, lambda entry: read_array(self.path.parent, entry))

    def save(self, expectation: Expectation) -> None:
        """The arrays go first, under names of their own, so that a reader finds the old golden or the new one whole."""
        earlier = referenced_files(self.path.parent)

        def keep(output: str, role: str, values: np.ndarray) -> Json:
            data = npy.encode(values)
            digest = hashlib.sha256(data).hexdigest()
            path = self.path.with_name(f"{file_name(output)}.{role}.{digest[:10]}.npy")
            if not path.exists() or path.read_bytes() != data:
                write_atomically(path, data)
            return {"file": path.name, "sha256": digest}

        content = {
            "format": manifest.FORMAT,
            "case": self.case.name,
            "sample": self.sample.name,
            "made_from": self._made_from(),
            "revision": self.revision,
            **manifest.encode(expectation.compact(), keep),
            "versions": {name: machine.version(name) for name in ("trtconform", "numpy", "onnx", "onnxruntime")},
        }
        write_atomically(
            self.path, (json.dumps(content | {"sha256": manifest.seal(content)}, indent=2) + "\n").encode()
        )
        for path in earlier - referenced_files(self.path.parent):
            path.unlink(missing_ok=True)


class _NewerGolden(GoldenError):
    """Not damaged, so never overwritten."""


def read_manifest(path: Path) -> Json:
    """Its content, if that is as it was written."""
    if problem := open_error(path):
        raise GoldenDamaged(f"golden damaged: {problem}")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise GoldenDamaged(f"golden damaged: {path} is not JSON ({error}). {_RESTORE}") from None
    if isinstance(content, dict) and isinstance(content.get("format"), int) and content["format"] > manifest.FORMAT:
        raise _NewerGolden(f"{path} has format {content['format']}, from a later trtconform. Upgrade trtconform.")
    if not isinstance(content, dict) or content.get("sha256") != manifest.seal(content):
        raise GoldenDamaged(f"golden damaged: {path} was edited after it was written. {_RESTORE}")
    return content


def read_array(folder: Path, entry: Json) -> np.ndarray:
    """The array that a manifest's entry names, if it has the hash given there."""
    path = folder / Path(entry["file"]).name
    if not path.exists():
        raise GoldenDamaged(f"golden damaged: its manifest names {path}, which is gone. {_RESTORE}")
    if problem := open_error(path):
        raise GoldenDamaged(f"golden damaged: {problem}")
    data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() != entry["sha256"]:
        raise GoldenDamaged(f"golden damaged: {path} does not have the hash in its manifest. {_RESTORE}")
    return np.load(io.BytesIO(data), allow_pickle=False)


def referenced_files(sample_folder: Path) -> set[Path]:
    """The arrays that the intact manifests in a folder name."""
    found: set[Path] = set()
    for path in sample_folder.glob("*.json"):
        with contextlib.suppress(GoldenError):
            for output in read_manifest(path)["outputs"].values():
                found |= {sample_folder / Path(entry["file"]).name for entry in output["files"].values()}
    return found
