"""How many threads trtconform computes with."""

import os
from pathlib import Path

import numpy as np
import pytest

from trtconform import GraphBuilder, Plugin, judge
from trtconform._util import resources


@pytest.mark.parametrize(
    ("files", "asked", "threads"),
    [
        ({}, None, 16),
        ({}, "4,2", 4),
        ({}, "many", 16),
        ({"cpu.max": "max 100000"}, "64", 16),
        ({"cpu.max": "250000 100000"}, None, 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, "8", 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None, 16),
    ],
)
def test_a_containers_quota_and_omp_num_threads_are_honoured(tmp_path, monkeypatch, files, asked, threads):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if asked:
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert resources.threads() == threads
    assert int(resources.thread_limits(4)["OMP_NUM_THREADS"]) == max(1, min(threads, resources.cores() // 4))


def test_threads_do_not_grow_with_the_nodes_or_the_partitions(monkeypatch):
    monkeypatch.setattr(resources, "threads", lambda: 4)
    monkeypatch.setattr(resources, "cores", lambda: 4)
    counts = []

    def count(x):
        counts.append(len(list(Path("/proc/self/task").iterdir())))
        return x

    counter = Plugin("Count", reference=count)
    op = GraphBuilder("long")
    x = op.input("x", [256, 256])
    for layer in range(40):
        op.nodes.append(counter.node([op("Neg", x)], [f"counted{layer}"]))
        x = f"counted{layer}"
    op("Identity", x, name="y")
    values = np.ones((256, 256), np.float32)
    count(None)
    assert judge(op.model({"y": [256, 256]}), {"x": values}, {"y": values}, "fp32", plugins=[counter])
    assert max(counts) - counts[0] <= 30
