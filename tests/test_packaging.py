"""Installed outside the checkout, from a wheel and from a git URL."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from projects import CHECKOUT, Project, any_mpi


def quietly(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_trtconform_run_works_from_an_install(tmp_path, source):
    repository, home = tmp_path / "repository", tmp_path / "environment"
    repository.mkdir()
    for name in ("harness", "fixtures", "suites", "golden"):
        shutil.copytree(CHECKOUT / name, repository / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "pytest.ini", "conftest.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, repository)
    if source == "wheel":
        quietly(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", repository)
        (target,) = (tmp_path / "dist").glob("*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=x", "-c", "user.email=x@example.com", "commit", "-m", "x"],
        ):
            quietly("git", *step, cwd=repository)
        target = f"git+file://{repository}"

    # The dependencies are borrowed. Their folder's own .pth files, which lead to the checkout, are not read.
    venv.create(home, symlinks=True)
    site = next(home.glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin/python"
    quietly(
        python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed", target
    )
    shutil.rmtree(repository)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"trtconform", "borrowed.pth"}

    user, mpi, before = Project(tmp_path / "user"), any_mpi(), listing(site)
    user.write("pytest.ini", "[pytest]\naddopts = --no-such-option\n")
    user.write("fixtures/__init__.py", "raise ImportError('the fixtures of the user')")
    environment = mpi.environment | {"TRTCONFORM_MPIEXEC": mpi.launcher[0]}
    command = [home / "bin/trtconform", "run", "--precision", "fp16", "--ranks", "1,2"]
    suites = [] if source == "wheel" else ["suites/single"]
    run = user.run([*command, *suites, "-k", "test_attention[fp16"], environment)
    assert run.code == 0 and run.outcomes["test_attention[fp16-1rank]"] == "passed"
    assert ("test_attention[fp16-2ranks]" in run.outcomes) == (source == "wheel")
    assert user.run([*command, "--update-golden"]).code == 2
    assert listing(site) == before
    assert {path.name for path in Path(user.folder).iterdir()} == {
        "pytest.ini",
        "fixtures",
        "reports",
        ".pytest_cache",
        ".benchmarks",
    }
