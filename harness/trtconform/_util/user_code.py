"""Calling code that the user wrote."""

import contextlib
import traceback
from collections.abc import Iterator

from trtconform.errors import InputError, TrtconformError


@contextlib.contextmanager
def refusing_exit() -> Iterator[None]:
    """Make ``sys.exit()`` in the block bad input. It would otherwise end a run that has checked nothing with 0."""
    try:
        yield
    except SystemExit as stop:
        frames = traceback.extract_tb(stop.__traceback__)
        caller = next(frame for frame in reversed(frames) if not frame.filename.startswith("<frozen"))
        raise InputError(
            f"{caller.filename} calls sys.exit() in line {caller.lineno}, so nothing was checked. Remove the call, or "
            'put it under `if __name__ == "__main__":`.'
        ) from None


@contextlib.contextmanager
def blamed_on(subject: str) -> Iterator[None]:
    """Make whatever the block raises bad input. `subject` names the user's code, or what it was given."""
    try:
        with refusing_exit():
            yield
    except TrtconformError:
        raise
    except Exception as error:
        raise InputError(f"{subject} raised {type(error).__name__}: {str(error).rstrip('.')}. Correct it.") from error
