"""The package as users install it. Its dependencies come from this environment, so nothing is downloaded."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.helpers import FIXTURE_DIRECTORY, ROOT_DIRECTORY

OFFLINE_OPTIONS = ["--no-deps", "--no-build-isolation", "--no-index"]
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
SEARCHER_REQUIREMENTS = ["numpy", "scipy", "networkx", "threadpoolctl", "ray[tune]"]
TUNE_PROGRAM = """
import importlib.util, sys
from ray import tune
import divnas_tune

assert importlib.util.find_spec("torch") is None
searcher = divnas_tune.DiverseMBestSearcher()
with divnas_tune.local_ray(num_cpus=1, object_store_memory=100 * 2**20):
    tune.run(
        lambda config: {"accuracy": config["rate"]},
        config={"cell": divnas_tune.cells(), "rate": tune.uniform(0, 1)},
        search_alg=searcher,
        scheduler=divnas_tune.DiversePromotionScheduler(steps=(1, 2)),
        metric="accuracy", mode="max", num_samples=4, reuse_actors=True, storage_path=sys.argv[1], verbose=0,
    )
print("best steps:", searcher.best.steps)
try:
    divnas_tune.DiverseMBestSampler
except ImportError as error:
    print(error)
"""
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (ROOT_DIRECTORY / ".git").exists(), reason="this is not a git checkout"),
]


def run_program(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-2000:]
    return process.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the tracked files in their current state."""
    repository = tmp_path_factory.mktemp("repository")
    for name in run_program("git", "ls-files", cwd=ROOT_DIRECTORY).splitlines():
        if (ROOT_DIRECTORY / name).exists():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT_DIRECTORY / name, repository / name)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
        run_program("git", *command.split(), cwd=repository)
    return repository


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_program(sys.executable, "-m", "pip", "wheel", *OFFLINE_OPTIONS, repository, cwd=directory)
    return next(directory.glob("*.whl"))


def create_environment(directory, requirement, dependency_directory=SITE_PACKAGES):
    """Install `requirement` without its dependencies in a new environment, and return its site-packages."""
    venv.create(directory)
    [site_packages] = directory.glob("lib/python*/site-packages")
    (site_packages / "dependencies.pth").write_text(str(dependency_directory))
    pip_options = ["--python", directory / "bin/python", "install", "--ignore-installed", *OFFLINE_OPTIONS]
    run_program(sys.executable, "-m", "pip", *pip_options, requirement, cwd=directory)
    return site_packages


def link_distributions(requirements, directory):
    """Link the installed `requirements`, and all that they require, into `directory`."""
    for requirement in map(Requirement, requirements):
        distribution = metadata.distribution(requirement.name)
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (directory / name).exists():
                (directory / name).symlink_to(distribution.locate_file(name))
        dependencies = [
            str(dependency).partition(";")[0]
            for dependency in map(Requirement, distribution.requires or [])
            if dependency.marker is None
            or any(dependency.marker.evaluate({"extra": extra}) for extra in requirement.extras or [""])
        ]
        link_distributions(dependencies, directory)


def read_package_files(site_packages):
    paths = (
        path for name in ("divnas_tune", "search_spaces") for path in (site_packages / name).rglob("*.*")
    )
    return {path.relative_to(site_packages): path.read_bytes() for path in paths if path.suffix != ".pyc"}


def test_an_install_from_git_equals_one_from_a_wheel(tmp_path, repository, wheel):
    git_files = read_package_files(create_environment(tmp_path / "git", f"git+{repository.as_uri()}"))
    assert git_files.keys() == read_package_files(repository).keys()
    assert git_files == read_package_files(create_environment(tmp_path / "wheel", wheel))
    assert (tmp_path / "git/bin/divnas").exists()
    assert {Path("divnas_tune/py.typed"), Path("search_spaces/py.typed")} <= git_files.keys()


def test_the_installed_command_writes_a_report_from_another_directory(tmp_path, wheel):
    site_packages = create_environment(tmp_path / "environment", wheel)
    programs = tmp_path / "environment" / "bin"
    location = run_program(
        programs / "python", "-c", "import divnas_tune; print(divnas_tune.__file__)", cwd=tmp_path
    )
    assert location.startswith(str(site_packages))
    shutil.copytree(FIXTURE_DIRECTORY / "output-v2", tmp_path / "out")
    run_program(programs / "divnas", "report", "out", cwd=tmp_path)
    best_cell = json.loads((tmp_path / "out/result.json").read_text())["best"]["cell"]
    assert best_cell in (tmp_path / "out/report.html").read_text()


def test_the_searcher_runs_with_only_its_five_requirements(tmp_path, wheel):
    (dependency_directory := tmp_path / "dependencies").mkdir()
    link_distributions(SEARCHER_REQUIREMENTS, dependency_directory)
    create_environment(tmp_path / "environment", wheel, dependency_directory)
    output = run_program(tmp_path / "environment/bin/python", "-c", TUNE_PROGRAM, tmp_path, cwd=tmp_path)
    assert "best steps: 2" in output
    assert "DiverseMBestSampler needs the package that provides 'optuna'" in output
