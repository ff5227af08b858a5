"""Runs every code block of the README and the manual, page by page, on small inputs."""

import os
import re
import shlex
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext, redirect_stdout
from io import StringIO
from multiprocessing import get_context

import pytest
from benchmarks.__main__ import build_parser as build_benchmark_parser
from experiments.__main__ import build_parser as build_reproduce_parser
from PIL import Image
from sklearn.datasets import load_digits

import divnas_tune
from divnas_tune.cli.main import build_parser, main
from tests.helpers import ROOT_DIRECTORY

GETTING_STARTED = ROOT_DIRECTORY / "docs" / "getting-started.md"
FIRST_PAGES = [ROOT_DIRECTORY / "README.md", GETTING_STARTED]
"""The other pages use the files that these write."""
OTHER_PAGES = sorted(set((ROOT_DIRECTORY / "docs").glob("*.md")) - set(FIRST_PAGES))
SMALLER_INPUTS = {
    'trainable("cifar10")': 'trainable("photos")',
    '"gpu": 0.25': '"gpu": 0',
    "Scheduler(steps=(20, 600))": "Scheduler(steps=(1, 2))",
    "num_samples=400": "num_samples=3",
    "runs/cifar10 --dataset imagenet/": "runs/digits --dataset photos/",
    "--workers 8": "--workers 1",
    "--time 10m": "--time 1m",
}
ADDED_OPTIONS = {
    "search": "--trials 3 --steps 1,2 --max-blocks 2 --width 4 --depth 3 --cpus-per-trial 2",
    "train": "--steps 1 --width 8 --depth 3 --out trained/{line_number}",
}
PARSE_ONLY_MARKERS = ("--address", "--dataset CIFAR")
"""A command with one of these needs a cluster or external data, so only its arguments are checked."""
PARSER_BUILDERS = {
    "divnas": build_parser,
    "scripts/reproduce": build_reproduce_parser,
    "scripts/benchmark": build_benchmark_parser,
}
EXPECTED_OUTPUTS = {
    "pipelines.md": "{'lr': ",
    "spaces.md": "'width': ",
    "report.md": "Wrote runs/digits/report.html",
    "data-and-models.md": "on validation",
}
_WORKER_RESOURCES = ExitStack()
pytestmark = pytest.mark.slow


def extract_code(page, language):
    code_blocks = re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    code = "".join(code_blocks)
    for documented_input, smaller_input in SMALLER_INPUTS.items():
        code = code.replace(documented_input, smaller_input)
    return code


def run_shell_line(line, line_number):
    program, *arguments = shlex.split(line.removeprefix("ray job submit -- "), comments=True) or [""]
    if program == "divnas" and not any(marker in line for marker in PARSE_ONLY_MARKERS):
        added_options = ADDED_OPTIONS.get(arguments[0], "").format(line_number=line_number)
        assert main(arguments + added_options.split()) == 0, line
    elif program in PARSER_BUILDERS:
        PARSER_BUILDERS[program]().parse_args(arguments)
    elif program and not line.startswith("pip install "):
        assert os.access(ROOT_DIRECTORY / program, os.X_OK), line


def run_page(page):
    """Run the shell and then the Python blocks of `page`, and return what they print."""
    with redirect_stdout(StringIO()) as output:
        lines = re.split(r"\n| && ", extract_code(page, "sh").replace("\\\n", ""))
        for line_number, line in enumerate(lines):
            run_shell_line(line, line_number)
        exec(compile(extract_code(page, "python"), page.name, "exec"), {"__name__": "__main__"})
    return output.getvalue()


def start_worker(working_directory):
    """Starting Ray and importing torch take longer than any page, so all pages share one process and one Ray."""
    os.chdir(working_directory)
    os.environ["HOME"] = str(working_directory)
    _WORKER_RESOURCES.enter_context(divnas_tune.local_ray(num_cpus=2, object_store_memory=200 * 2**20))
    for name in ("divnas_tune.local_ray", "divnas_tune.pipeline.resources.local_ray"):
        pytest.MonkeyPatch().setattr(name, lambda **options: nullcontext())


def stop_worker():
    _WORKER_RESOURCES.close()


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """A directory with the image files that the pages mention."""
    directory = tmp_path_factory.mktemp("user")
    digits = load_digits(n_class=2)
    class_names = ["cats", "dogs"]
    paths = [f"photos/{class_names[label]}/{index}.png" for index, label in enumerate(digits.target[:80])]
    for path, image in zip([*paths, "new/a.jpg", "new/b.png"], digits.images, strict=False):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((15 * image).astype("uint8")).save(directory / path)
    return directory


@pytest.fixture(scope="module")
def worker(working_directory):
    """A process that has run the first pages."""
    with ProcessPoolExecutor(1, get_context("spawn"), start_worker, [working_directory]) as executor:
        try:
            list(executor.map(run_page, FIRST_PAGES))
            yield executor
        finally:
            executor.submit(stop_worker).result()


def test_the_first_pages_write_the_files_that_they_list(worker, working_directory):
    first_cells = re.findall(r"^\| `.*?\|", GETTING_STARTED.read_text("utf-8"), re.MULTILINE)
    file_names = re.findall(r"`(\w+\.\w+)`", "".join(first_cells))
    assert len(file_names) > 5
    assert [name for name in file_names if not (working_directory / "runs/digits" / name).exists()] == []
    assert (working_directory / "runs/photos/model.onnx").exists()


@pytest.mark.parametrize(
    "page",
    [page for page in OTHER_PAGES if extract_code(page, "sh") or extract_code(page, "python")],
    ids=lambda page: page.name,
)
def test_the_code_of_a_page_runs(worker, page):
    output = worker.submit(run_page, page).result()
    if page.name in EXPECTED_OUTPUTS:
        assert EXPECTED_OUTPUTS[page.name] in output


@pytest.mark.parametrize(
    "page", [*FIRST_PAGES, *OTHER_PAGES, ROOT_DIRECTORY / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_every_link_has_a_target(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
