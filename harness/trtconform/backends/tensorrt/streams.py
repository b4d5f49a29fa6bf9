"""Capturing what is queued on a CUDA stream, and making the work of several streams overlap."""

import functools
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

Work = Callable[[], object]
_CYCLES_PER_SECOND = 2e9


def on(stream: torch.cuda.Stream, work: Work) -> None:
    """Call `work` with `stream` as torch's current one."""
    with torch.cuda.stream(stream):
        work()


def hold_up(stream: torch.cuda.Stream, seconds: float) -> None:
    """Keep a stream busy for about this long."""
    with torch.cuda.stream(stream):
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


def captured(stream: torch.cuda.Stream, work: Work, times: int = 1) -> Work:
    """Capture what `work` queues on the stream in a CUDA graph, and return what replays it there."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for _ in range(times):
                work()
        finally:
            graph.capture_end()
    return functools.partial(on, stream, graph.replay)


def at_once(jobs: Sequence[tuple[torch.cuda.Stream, Work]], seconds: float) -> None:
    """Queue each job from a thread of its own, and wait. All streams start together, after `seconds`."""
    device = jobs[0][0].device
    torch.cuda.synchronize(device)
    gate = torch.cuda.Stream(device)
    hold_up(gate, seconds)
    opened = gate.record_event()

    def queue(stream: torch.cuda.Stream, work: Work) -> None:
        torch.cuda.set_device(device)
        stream.wait_event(opened)
        work()

    with ThreadPoolExecutor(len(jobs)) as threads:
        for future in [threads.submit(queue, *job) for job in jobs]:
            future.result()
    torch.cuda.synchronize(device)
