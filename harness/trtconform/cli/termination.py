"""Ending a command in good order on SIGTERM or SIGHUP: its workers end, and its scratch folders go."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable

from trtconform._util.scratch import remove_own_folders

GRACE_SECONDS = 10.0
"""How long the command may take to unwind. A long call into TensorRT or ONNX Runtime cannot be interrupted."""


def run_until_terminated(command: Callable[[], int]) -> int:
    """The exit code of `command`, or 128 plus the number of the signal, which interrupts it as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        return command()
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second signal must not cut the cleaning short.
            raise KeyboardInterrupt

    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    earlier_wakeup = signal.set_wakeup_fd(writer.fileno())

    def restore() -> None:
        if writer.fileno() >= 0:
            signal.set_wakeup_fd(earlier_wakeup)
            writer.close()
            for number in numbers:
                signal.signal(number, signal.SIG_DFL)

    os.register_at_fork(after_in_child=restore)
    threading.Thread(target=_exit_after_grace, args=(reader, numbers), daemon=True).start()
    code = 128 + signal.SIGINT
    try:
        with contextlib.suppress(KeyboardInterrupt):
            for number in numbers:
                signal.signal(number, interrupt)
            code = command()
    finally:
        restore()
    return 128 + received[0] if received else code


def _exit_after_grace(signals: socket.socket, numbers: list[signal.Signals]) -> None:
    """Python writes each signal's number to the socket at once, whatever the main thread is doing."""
    with signals:
        while arrived := signals.recv(1):
            if arrived[0] in numbers:
                time.sleep(GRACE_SECONDS)
                remove_own_folders()
                os._exit(128 + arrived[0])  # The agents end their workers when their connections close.
