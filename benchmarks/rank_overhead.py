"""What a trivial test costs on 2 ranks, beside pytest-isolate-mpi (which has to be installed).

python -m benchmarks.rank_overhead
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TEST = "import pytest\n{marker}\n@pytest.mark.parametrize('n', range({count}))\ndef test_it({fixture}, n): pass\n"
PLUGINS = {  # the other plugin, the marker, the fixture
    "trtconform": ("pytest_isolate_mpi", "@pytest.mark.ranks(2)", "world"),
    "pytest-isolate-mpi": ("trtconform", "@pytest.mark.mpi(ranks=2)", "mpi_ranks"),
}


def seconds(name, count):
    other, marker, fixture = PLUGINS[name]
    environment = os.environ | {"PYTEST_ADDOPTS": f"-p no:{other} -p no:hypothesispytest"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(TEST.format(marker=marker, count=count, fixture=fixture))
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "pytest"], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
        return time.perf_counter() - start


def main():
    few, many = (min(seconds("trtconform", count) for _ in range(3)) for count in (200, 2200))
    print(f"trtconform: 200 tests in {few:.2f} s; each further test {(many - few) / 2:.2f} ms")
    theirs = seconds("pytest-isolate-mpi", 200)
    print(f"pytest-isolate-mpi: 200 tests in {theirs:.1f} s, {theirs / few:.0f} times as long")


if __name__ == "__main__":
    main()
