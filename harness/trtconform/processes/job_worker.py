"""A rank of an `Executor`: it runs pickled jobs, one at a time, until it is killed."""

import os
import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle

from trtconform._util import progress
from trtconform.errors import PeerStopped, TrtconformError
from trtconform.processes import job
from trtconform.processes.channel import Message
from trtconform.processes.client import RankClient


def _serve(client: RankClient, order: Message) -> None:
    with client.fresh_world(last_was_clean=order["last_was_clean"]) as world, job.running(client, world) as current:
        answer = Path(f"{order['job']}.{client.rank}")
        raised = False
        try:
            _run(order, answer)
        except SystemExit as request:  # Raised again in the parent, it would end that process, perhaps with code 0.
            print(f"sys.exit({request.code!r}) was called", file=sys.stderr)
            os._exit(request.code if isinstance(request.code, int) else 1)
        except BaseException as error:
            raised = True
            answer.write_bytes(_pickled(error, client.rank))
            if not isinstance(error, PeerStopped):
                client.give_up("failed")
    client.channel.send("done", raised=raised, retired=current.retired)


def _run(order: Message, answer: Path) -> None:
    os.chdir(order["folder"])
    sys.path[:] = dict.fromkeys([*order["path"], *sys.path])
    with Path(order["job"]).open("rb") as file:
        function, arguments = pickle.load(file)
    result = function(*arguments)
    with answer.open("wb") as file:
        cloudpickle.dump(result, file)


def _pickled(error: BaseException, rank: int) -> bytes:
    """A pickle keeps no traceback, so an error that was not raised on purpose carries it as a note."""
    trace = f"In the worker, on rank {rank}:\n{''.join(traceback.format_exception(error))}"
    if not isinstance(error, TrtconformError):
        error.add_note(trace)
    try:
        data = cloudpickle.dumps(error)
        pickle.loads(data)
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}\n{trace}"))
    return data


def main() -> None:
    """Run jobs until the executor says to stop."""
    client = RankClient()
    client.channel.send("ready")
    with progress.sent_to(lambda step: client.channel.send("progress", text=step)):
        while order := client.next_order():
            _serve(client, order)


if __name__ == "__main__":
    main()
