"""Workers of every kind that a run needs, each kind started when it is first asked for."""

import os
import threading
from typing import Self

from trtconform.case import Case
from trtconform.execution.workers import Workers
from trtconform.precision import Precision
from trtconform.tools.triage.attempts import Outcome, attempt, open_workers, ranks_of

MOST_WORKERS = 16


class Pools:
    def __init__(self, backend: str, most: int | None = None) -> None:
        self.backend, self._most = backend, most or MOST_WORKERS
        self._open: dict[tuple[bool, int], Workers] = {}
        self._lock, self._closed = threading.Lock(), False

    @property
    def count(self) -> int:
        return min(self._most, len(os.sched_getaffinity(0)))

    def of(self, precision: Precision, ranks: int = 1) -> Workers:
        """tf32 needs processes of its own. Ranks get few, as they keep a GPU busy while they wait for each other."""
        with self._lock:
            if self._closed:
                raise RuntimeError("the workers are closed")
            if (kind := (precision == Precision.TF32, ranks)) not in self._open:
                most = self._most if ranks == 1 else max(1, self.count // (4 * ranks))
                self._open[kind] = open_workers(self.backend, precision, most=most, ranks=ranks)
            return self._open[kind]

    def attempt(self, case: Case, precision: Precision, timeout: float) -> Outcome:
        """On as many ranks as its graph is made for. A worker judges it too, unless it has a reference of its own."""
        pool, judges = self.of(precision, ranks_of(case)), None if case.reference else self.of(precision)
        return attempt(pool, case, precision, timeout=timeout, judges=judges)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for pool in self._open.values():
            pool.close()
