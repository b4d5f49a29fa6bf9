"""A case file as a module of tests."""

from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from trtconform.errors import TrtconformError
from trtconform.pytest_plugin import case_tests
from trtconform.pytest_plugin.options import settings_of
from trtconform.pytest_plugin.reporter import backend_name
from trtconform.sources import spec as case_file
from trtconform.sources.loaded_model import LoadedModel
from trtconform.sources.opening import open_model
from trtconform.sources.rivals import refuse_rivals

_COLLECTED = pytest.StashKey[list[Path]]()


class CaseFile(pytest.Module):
    """Collects the tests of one case file."""

    spec: case_file.CaseSpec

    def _sharing_the_folder(self) -> list[Path]:
        """Under --golden-dir, the case files that were collected before this one."""
        earlier = self.config.stash.setdefault(_COLLECTED, [])
        earlier.append(self.path)
        return earlier[:-1] if settings_of(self.config).golden_dir else []

    def _getobj(self) -> ModuleType:
        try:
            self.spec = spec = case_file.read(self.path)
            ranks = spec.ranks or LoadedModel(spec).ranks  # a model that came sharded says how many it needs
            if settings_of(self.config).update_golden:
                refuse_rivals(self.path, spec, self._sharing_the_folder())
        except TrtconformError as error:
            raise self.CollectError(str(error)) from None

        @pytest.fixture(scope="module", name="model")
        def model_fixture(_trtconform_plugins: None) -> LoadedModel:
            return open_model(spec, backend_name(self.config), precision_given=True)

        @pytest.fixture
        def trtconform_golden_dir() -> Path:
            return spec.folder / "golden"

        tests: list[Any] = [case_tests.test_outputs]
        tests.append(case_tests.test_decode_latency if spec.decode else case_tests.test_latency)
        tests += [] if spec.engine else [case_tests.test_builds]
        module = ModuleType(self.path.name)
        vars(module).update(
            {each.__name__: each for each in ([case_tests.test_given_outputs] if spec.outputs else tests)},
            __file__=str(self.path),
            pytestmark=[pytest.mark.ranks(*ranks), pytest.mark.precisions(*spec.precisions, by_default=True)],
            model=model_fixture,
            trtconform_golden_dir=trtconform_golden_dir,
        )
        return module
