"""Each way to install the last commit, in a new virtual environment and used from outside the checkout.

These compile convolt four times, so pytest runs them only when given this file: `make test-installs`.
They need Debian's binutils, clang, libomp-dev and qemu-user on x86-64.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
REMEDY = "install a C++20 compiler"
LATEST_PYTHON = "python3.15"  # the other tests run on that of .python-version
# With the same relative paths in each build, ccache can share their objects.
SAME_PATHS = {"SKBUILD_BUILD_DIR": "build/pip", "CCACHE_BASEDIR": tempfile.gettempdir()}
REPORT = """
import json, numpy as np, convolt
ones = np.ones((8, 8, 3, 3), np.float32)
for _ in range(2):
    assert (convolt.conv2d(ones, ones) == 72).all()
print(json.dumps(convolt.info()))
"""


def run(*command, cwd=None, succeeds=True, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("CONVOLT_", "PYTHON"))}
    variables = inherited | SAME_PATHS | variables
    finished = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert (finished.returncode == 0) == succeeds, finished.stdout + finished.stderr
    return finished


class Environment:
    def __init__(self, folder, python=sys.executable):
        self.folder, self.bin = folder, folder / "venv/bin"
        run(python, "-m", "venv", "venv", cwd=folder)  # where pyenv does not see .python-version

    def run(self, program, *arguments, **options):
        return run(self.bin / program, *arguments, cwd=self.folder, **options)

    def install(self, source, **options):
        # pip's cache could hold a wheel that another compiler built from the same source.
        return self.run("pip", "install", "--no-cache-dir", "--no-compile", source, **options)

    def extension(self):
        (path,) = self.folder.glob("venv/lib/*/site-packages/convolt/_native*.so")
        return path

    def report(self):
        """`convolt.info()` after two convolutions, and the warnings."""
        finished = self.run("python", "-W", "always", "-c", REPORT)
        return json.loads(finished.stdout), finished.stderr

    def check_commands(self):
        assert "(native, " in self.run("convolt", "bench", "--quick").stdout
        self.run("convolt", "train", "--json", "scores.json")
        assert json.loads((self.folder / "scores.json").read_text())["test_accuracy"] > 0.9


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.fixture
def clone(tmp_path):
    run("git", "clone", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """A folder with the sdist, and with the wheel that GCC built from it."""
    builder = Environment(tmp_path_factory.mktemp("dist"))
    run("git", "clone", ROOT, builder.folder / "clone")
    builder.install("build")
    builder.run("python", "-m", "build", "--outdir=.", "clone", CXX="g++")
    return builder.folder


@pytest.fixture(scope="module")
def from_wheel(dist, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("wheel"))
    environment.install(*dist.glob("*.whl"))
    return environment


def test_the_wheel_is_small_and_carries_its_licences(dist):
    (wheel,) = dist.glob("*.whl")
    assert wheel.stat().st_size < 10_000_000
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {Path(name).name for name in names if "/licenses/" in name} == {"LICENSE", "digits.LICENSE"}


def test_the_wheel_runs(from_wheel):
    info, warnings = from_wheel.report()
    assert (info["backend"], info["openmp"], warnings) == ("native", True, "")
    from_wheel.check_commands()


def test_the_extension_loads_without_avx(from_wheel):
    """Alone, since the environment may hold NumPy's OpenBLAS to the real processor's instructions."""
    command = from_wheel.bin / "python", "-c", "import _native; print(_native.available_isas())"
    finished = run("qemu-x86_64", "-cpu", "Nehalem", *command, cwd=from_wheel.extension().parent)
    assert finished.stdout == "['generic']\n"


def test_the_wheel_can_share_the_openmp_of_pytorch(from_wheel):
    """A bundled copy would start a second pool, and a newer symbol would not load after PyTorch's copy."""
    headers = run("objdump", "--private-headers", from_wheel.extension()).stdout
    assert re.findall(r"NEEDED\s+(\S*omp\S*)", headers) == ["libgomp.so.1"]
    versions = re.findall(r"\bG?OMP_([\d.]+)", headers)
    assert max(tuple(map(int, version.split("."))) for version in versions) <= (5, 0)


def test_an_extension_that_cannot_load_gives_way_to_numba(from_wheel):
    extension = from_wheel.extension()
    intact = extension.read_bytes()
    extension.write_bytes(intact.replace(b"libgomp.so.1", b"libgone.so.1"))
    try:
        info, warnings = from_wheel.report()
    finally:
        extension.write_bytes(intact)
    assert info["backend"] == "numba"
    assert "libgone.so.1" in warnings and warnings.count(REMEDY) == 1


def test_the_sdist_without_openmp_runs_on_one_thread_and_says_so(environment, dist):
    environment.install(*dist.glob("*.tar.gz"), CMAKE_ARGS="-DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON")
    info, warnings = environment.report()
    assert (info["backend"], info["openmp"]) == ("native", False)
    assert warnings.count("runs on one thread") == 1
    environment.check_commands()


@pytest.mark.skipif(not shutil.which(LATEST_PYTHON), reason=f"needs {LATEST_PYTHON}")
def test_a_clone_builds_for_the_latest_python(tmp_path, clone):
    environment = Environment(tmp_path, LATEST_PYTHON)
    environment.install(clone, CXX="g++")
    assert LATEST_PYTHON in environment.extension().parts
    info, warnings = environment.report()
    assert (info["backend"], info["openmp"], warnings) == ("native", True, "")
    environment.check_commands()


def test_a_git_url_builds_with_clang(environment):
    environment.install(f"git+{ROOT.as_uri()}", CXX="clang++")
    assert "libomp" in run("objdump", "--private-headers", environment.extension()).stdout
    info, warnings = environment.report()
    assert (info["backend"], info["openmp"], warnings) == ("native", True, "")
    environment.check_commands()


def test_without_a_compiler_numba_runs_and_says_so_once(environment, clone):
    environment.install(clone, PATH=str(environment.bin), CXX="no-such-compiler")
    info, warnings = environment.report()
    assert info["backend"] == "numba" and warnings.count(REMEDY) == 1


def test_a_compile_error_fails_the_install(environment, clone):
    source = clone / "csrc/core/conv.cpp"
    source.write_text("#error planted\n" + source.read_text())
    assert "#error planted" in environment.install(clone, succeeds=False).stderr
