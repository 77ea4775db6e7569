"""`make release`: builds the last commit's sdist and wheel into dist/COMMIT, and uses them as users will."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

from csrc.build import buildable_modules

SUITES = {
    "contract": ["tests/contract", "tests/ridge"],
    "models": ["tests/tables", "tests/cli/test_cli.py", "tests/plots"],
}
# What they import, besides the package and its dependencies.
TEST_TOOLS = [
    "hypothesis",
    "onnx",
    "onnxruntime",
    "onnxscript",
    "openpyxl",
    "polars",
    "pytest-xdist",
    "scipy",
]


def run(*command, cwd=None, **variables):
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "TRITON_INTERPRET")}
    result = subprocess.run(command, cwd=cwd, env=inherited | variables, stdout=subprocess.PIPE, text=True)
    print(result.stdout)
    result.check_returncode()
    return result.stdout.strip()


def pip(environment, *arguments, **variables):
    run(environment / "bin/pip", *arguments, "--quiet", **variables)


def site_packages(python):
    return Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('platlib'))"))


@pytest.fixture(scope="module")
def clone(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", pytestconfig.rootpath, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, pytestconfig):
    """Built from the sdist that lies beside it, once a commit."""
    dist = pytestconfig.rootpath / "dist" / run("git", "rev-parse", "--short", "HEAD", cwd=clone)
    if not any(dist.glob("*.whl")):
        run("make", "wheel", f"DIST={dist}", f"PYTHON={sys.executable}", cwd=clone)
    (path,) = dist.glob("*.whl")
    return path


def test_the_archives_hold_what_they_should_and_no_more(clone, wheel):
    packages = set(run("git", "ls-files", "dpr", "dpr_kernels", cwd=clone).split())
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    assert "manylinux" in wheel.name
    assert packages <= found
    assert {name.partition(".")[0].replace("/", ".") for name in found - packages} == {*buildable_modules()}

    rest = ["csrc", "CHANGELOG.md", "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"]
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as archive:
        found = {member.name.partition("/")[2] for member in archive if member.isfile()}
    generated = {"PKG-INFO", "setup.cfg", *(name for name in found if ".egg-info/" in name)}
    assert found - generated == packages | set(run("git", "ls-files", *rest, cwd=clone).split())


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """An environment that only ever gets the package, and what the package asks for."""
    environment = tmp_path_factory.mktemp("clean")
    run(sys.executable, "-m", "venv", environment)
    return environment


def demo(environment, requirement, folder, **variables):
    """Installs the package in place of any earlier install; returns what `dpr info` and `dpr demo` print."""
    pip(environment, "uninstall", "--yes", "dpr-kernels")
    torch = os.environ.get("TORCH", "torch")
    pip(environment, "install", "--no-compile", torch, requirement, **variables)
    printed = [run(environment / "bin/dpr", name, cwd=folder, **variables) for name in ("info", "demo")]
    assert (folder / "runs/demo.png").is_file()
    return "\n".join(printed)


def only(folder, *tools):
    """The variables of a machine that has these programs and no others."""
    for tool in tools:
        (folder / tool).symlink_to(shutil.which(tool))
    return {"PATH": str(folder), "CUDA_HOME": str(folder), "CXX": ""}


def test_demo_from_the_wheel_with_no_compiler(clean, wheel, tmp_path):
    printed = demo(clean, wheel, tmp_path, **only(tmp_path))
    assert "DPR ran on back end reference" not in printed
    assert "DPR ran on back end " in printed
    assert ("built with CUDA" in printed) == ("dpr_kernels._cuda" in buildable_modules())


def test_the_wheel_shares_torchs_openmp(clean, wheel, tmp_path):
    pip(clean, "install", "--no-compile", os.environ.get("TORCH", "torch"), wheel)
    program = "import dpr_kernels; print(dpr_kernels.backends()['cpu'], open('/proc/self/maps').read())"
    printed = run(clean / "bin/python", "-c", program, cwd=tmp_path)
    assert "OpenMP" in printed
    (library,) = {word for word in printed.split() if "libgomp" in word}
    assert "/torch/" in library


def test_cibuildwheels_test_passes_the_wheel_but_no_damaged_one(clean, clone, wheel, tmp_path):
    table = tomllib.loads((clone / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
    if "dpr_kernels._cuda" in buildable_modules():
        table = table["linux"]
    command = "sh", "-c", " && ".join(table["test-command"])
    path = f"{clean / 'bin'}{os.pathsep}{os.environ['PATH']}"
    pip(clean, "install", "--no-compile", os.environ.get("TORCH", "torch"), wheel)
    run(*command, cwd=tmp_path, PATH=path)

    for module in buildable_modules():
        (file,) = site_packages(clean / "bin/python").glob(f"{module.replace('.', '/')}.*.so")
        original = file.read_bytes()
        try:
            file.write_bytes(b"corrupt")
            with pytest.raises(subprocess.CalledProcessError):
                run(*command, cwd=tmp_path, PATH=path)
            file.unlink()
            with pytest.raises(subprocess.CalledProcessError):
                run(*command, cwd=tmp_path, PATH=path)
        finally:
            file.write_bytes(original)


# pip caches no build of an unpinned git URL, so each of these builds afresh.
def test_demo_from_git_with_no_nvcc(clean, clone, tmp_path):
    tools = only(tmp_path, "git", "c++", "as", "ld")
    printed = demo(clean, f"git+{clone.as_uri()}", tmp_path, CUDA_VISIBLE_DEVICES="", **tools)
    assert "DPR ran on back end cpu" in printed
    assert "not built: reinstall with nvcc" in printed


def test_demo_from_git_with_no_compiler(clean, clone, tmp_path):
    printed = demo(clean, f"git+{clone.as_uri()}", tmp_path, **only(tmp_path, "git"))
    assert "DPR ran on back end reference" in printed
    assert "not built: reinstall with g++" in printed


@pytest.fixture(scope="module")
def pytest_on_the_wheel(request, tmp_path_factory, clone, wheel):
    """Runs suites with each dependency at its floor ("oldest") or its latest release ("newest")."""
    environment = tmp_path_factory.mktemp(request.param)
    python, ready = environment / "bin/python", os.environ.get(f"{request.param.upper()}_PYTHON")
    run(ready or sys.executable, "-m", "venv", environment)
    site = site_packages(python)
    if ready:  # pip then installs only what that interpreter lacks, and leaves it as it is
        (site / "ready.pth").write_text(str(site_packages(ready)))
    wanted = tomllib.loads((clone / "pyproject.toml").read_text())["project"]["dependencies"]
    if request.param == "oldest":
        wanted = [requirement.replace(">=", "==") for requirement in wanted]
    pip(environment, "install", "--no-compile", "--upgrade", *wanted, *TEST_TOOLS)
    pip(environment, "install", "--no-compile", "--no-deps", "--ignore-installed", wheel)
    run(environment / "bin/pip", "freeze")

    folder = tmp_path_factory.mktemp("tests_alone")
    for name in ("tests", "docs"):  # some tests hold the manual against the commands
        shutil.copytree(clone / name, folder / name)
    shutil.copy(clone / "pyproject.toml", folder)
    imported = run(python, "-c", "import dpr; print(dpr.__file__)", cwd=folder)
    assert Path(imported).is_relative_to(site)
    # With CI set, a back end that is missing fails its tests.
    command = python, "-m", "pytest", "-q", "-n", "auto", "--dist", "loadfile"
    return lambda *suites: run(*command, *suites, cwd=folder, CI="true", OMP_WAIT_POLICY="passive")


@pytest.mark.parametrize(
    ("pytest_on_the_wheel", "suite"),
    [("oldest", "models"), ("oldest", "contract"), ("newest", "contract")],
    indirect=["pytest_on_the_wheel"],
)
def test_the_wheel_passes(pytest_on_the_wheel, suite):
    pytest_on_the_wheel(*SUITES[suite])
