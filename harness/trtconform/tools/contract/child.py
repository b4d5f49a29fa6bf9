"""The checking process. The first takes the plugin through its life; the second has only its serialized fields."""

import contextlib
import faulthandler
import os
import pickle
import sys
from pathlib import Path

from trtconform.errors import InputError, SetupError
from trtconform.execution.lifetime import end_with_parent
from trtconform.tools.contract.job import Journal
from trtconform.tools.contract.rules import Rule


def _check(folder: Path, journal: Journal, *, fresh: bool) -> None:
    from trtconform.backends.tensorrt import compat
    from trtconform.tools.contract.probes import Probes, Stop
    from trtconform.tools.contract.under_test import PluginUnderTest

    sys.stdin.read()  # both start at once to share the wait for their imports, and are then let go in turn
    compat.prepare_for_plugins()
    journal.write("begin", Rule.FRESH_PROCESS if fresh else Rule.LIFE_CYCLE, "loading it")
    probes, saved = Probes(PluginUnderTest(pickle.loads((folder / "job").read_bytes())), journal), folder / "serialized"
    with contextlib.suppress(Stop):
        if fresh:
            probes.restored(Rule.FRESH_PROCESS, *pickle.loads(saved.read_bytes()))
            return
        plugin, setup = probes.declarations()
        attached = probes.runs(plugin, setup)
        with probes.step(Rule.SERIALIZATION, "serializing it"):
            fields = plugin.serialize()
            if probes.restored(Rule.SERIALIZATION, fields, setup):
                saved.write_bytes(pickle.dumps((fields, setup)))
        probes.stream(attached, setup)
        probes.leaks(attached, setup)
        probes.formats(setup)
        probes.clones(setup)


def main() -> None:
    end_with_parent()
    faulthandler.enable()
    folder, role = Path(sys.argv[1]), sys.argv[2]
    journal = Journal(folder / f"{role}.journal")
    try:
        _check(folder, journal, fresh=role == "fresh")
    except (InputError, SetupError) as error:
        journal.write("refused", text=str(error))
    journal.write("done")
    sys.stdout.flush()
    os._exit(0)  # the plugins that are still alive would be freed in no particular order


if __name__ == "__main__":
    main()
