"""The jobs of a check. The first takes the plugin through its life; the others need a process that it has not used.

This module loads torch and TensorRT only in a worker.
"""

import contextlib
import pickle
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trtconform.errors import InputError, SetupError, Unavailable
from trtconform.processes.job import emit
from trtconform.tools.contract.job import Begun, Job, Raised, Serialized, Stop, Suspected
from trtconform.tools.contract.rules import Rule

if TYPE_CHECKING:
    from trtconform.tools.contract.probes import Probes


def prepare() -> None:
    """Do the slow imports before the plugin's clock starts."""
    import trtconform.tools.contract.probes  # noqa: F401
    from trtconform.target import plugins

    plugins.prepare()


@contextlib.contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except Stop:
        return
    except Unavailable:
        raise
    except (InputError, SetupError) as error:
        raise InputError(str(error)) from None
    except Exception as error:
        traceback.print_exception(error)
        emit(Raised(f"{type(error).__name__}: {error}"))


def _load(job: Job, rule: Rule) -> "Probes":
    from trtconform.tools.contract.probes import Probes
    from trtconform.tools.contract.under_test import PluginUnderTest

    emit(Begun(rule, "loading it"))
    return Probes(PluginUnderTest(job))


def check_whole_life(job: Job) -> None:
    with _reporting_errors():
        probes = _load(job, Rule.LIFE_CYCLE)
        plugin, setup = probes.declarations()
        attached = probes.runs(plugin, setup)
        with probes.step(Rule.SERIALIZATION, "serializing it"):
            fields = plugin.serialize()
            if probes.restored(Rule.SERIALIZATION, fields, setup):
                emit(Serialized(pickle.dumps((fields, setup))))
        probes.new_data(setup)
        probes.stream(attached, setup)
        probes.leaks(attached, setup)
        probes.formats(setup)
        probes.clones(setup)
        probes.two_contexts(setup)
        probes.cuda_graph(setup)  # last: a capture that fails may spoil the process


def check_restored(job: Job, serialized: Serialized) -> None:
    with _reporting_errors():
        fields, setup = pickle.loads(serialized.state)
        _load(job, Rule.FRESH_PROCESS).restored(Rule.FRESH_PROCESS, fields, setup)


def check_suspicion(job: Job, suspected: Suspected) -> None:
    with _reporting_errors():
        probes = _load(job, Rule.NEW_DATA)
        probes.first_run_on_other_data(probes.declarations()[1], suspected)
