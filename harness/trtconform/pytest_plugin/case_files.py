"""A case file as a module of tests."""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from trtconform.errors import TrtconformError
from trtconform.pytest_plugin import case_tests
from trtconform.sources import spec as case_file
from trtconform.sources.loaded_model import LoadedModel


class CaseFile(pytest.Module):
    """Collects the tests of one case file."""

    spec: case_file.CaseSpec

    def _getobj(self) -> ModuleType:
        try:
            self.spec = spec = case_file.read(self.path)
            # Only a model that came sharded says how many ranks it needs. Others are opened when a test runs.
            model = functools.cache(lambda: LoadedModel(spec))
            ranks = spec.ranks or model().ranks
        except TrtconformError as error:
            raise self.CollectError(str(error)) from None

        @pytest.fixture(scope="module", name="model")
        def model_fixture(_trtconform_plugins: None) -> LoadedModel:
            return model()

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
