"""Functions and paths that several test modules share."""

import csv
import os
import shutil
import subprocess
import sys
import time
import uuid
import zlib
from collections import deque
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

ROOT_DIRECTORY = Path(__file__).parents[1]
FIXTURE_DIRECTORY = ROOT_DIRECTORY / "tests" / "data"


def compute_score(cell, steps=1):
    """Return a synthetic accuracy that rewards sep5 and penalizes avg, with noise that is fixed by the arguments."""
    cell_string = str(cell)
    noise = zlib.crc32(f"{cell_string}{steps}".encode()) / 2**32
    return 0.5 + 0.04 * cell_string.count("sep5") - 0.02 * cell_string.count("avg") + 0.01 * noise


def run_search(search, objective=compute_score, worker_count=1, max_jobs=None):
    """Run `search` with `worker_count` pending jobs, finishing the oldest first. Return the jobs that it started."""
    started_jobs = []
    pending_jobs = deque(search.running)
    while not search.finished and (max_jobs is None or len(started_jobs) < max_jobs):
        job = search.ask() if len(pending_jobs) < worker_count else None
        if job is not None:
            started_jobs.append(job)
            pending_jobs.append(job)
        else:
            assert pending_jobs, "the search is not finished, but it has no new job and no pending one"
            job = pending_jobs.popleft()
            search.tell(job, objective(job.cell, job.steps))
    return started_jobs


def run_searcher_without_ray(searcher, objective, max_trials=999):
    """Call the hooks of `searcher` as Tune would, and return its configs. `objective` gives a report or a list."""
    configs = []
    while len(configs) < max_trials:
        trial_id = uuid.uuid4().hex
        config = searcher.suggest(trial_id)
        if config == searcher.FINISHED:
            break
        configs.append(config)
        reports = objective(config)
        if not isinstance(reports, list):
            reports = [reports]
        reports = [{"training_iteration": step, **report} for step, report in enumerate(reports, 1)]
        for report in reports[:-1]:
            searcher.on_trial_result(trial_id, report)
        searcher.on_trial_complete(trial_id, reports[-1])
    return configs


def describe_jobs(jobs):
    """Return the cell string and the steps of each of `jobs`, for comparing two searches."""
    return [(str(job.cell), job.steps) for job in jobs]


def sample_cells(space, count, seed=0):
    """Return `count` random cells of `space`."""
    rng = np.random.default_rng(seed)
    return [space.sample(rng) for _ in range(count)]


def run_python(code, *arguments, **options):
    """Run `code` in a new interpreter, and return its standard output. `options` go to `subprocess.run`."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def wait_until(condition, timeout=120):
    """Poll `condition` until it is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} seconds"
        time.sleep(0.02)


@contextmanager
def start_command(*arguments, **variables):
    """Yield the process of `divnas` with `arguments` and extra environment `variables`, and kill it afterwards."""
    command = [sys.executable, "-m", "divnas_tune", *map(str, arguments)]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env={**os.environ, **variables}
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def run_command(*arguments, **variables):
    """Run `divnas` in a new process until it succeeds, and return its standard output."""
    with start_command(*arguments, **variables) as process:
        output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return output


def get_cli_error(capsys, *arguments):
    """Run `divnas` in this process with invalid `arguments`, and return its one-line error message."""
    from divnas_tune.cli.main import main

    try:
        exit_status = main(list(map(str, arguments)))
    except SystemExit as exit_request:
        exit_status = exit_request.code
    message = capsys.readouterr().err
    assert exit_status == 2, message
    assert message.count("\n") == 1
    assert message.startswith("divnas: ")
    return message


def read_trial_rows(output_directory):
    """Return the rows of `trials.csv` in `output_directory`, or none if the file does not exist yet."""
    path = output_directory / "trials.csv"
    if not path.exists():
        return []
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write_noise_images(directory, count=20, generate_pixels=None, extension="png"):
    """Write `count` images that depend on the last two components of `directory`, in every NumPy release."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.RandomState(zlib.crc32("/".join(directory.parts[-2:]).encode()))
    for index in range(count):
        pixels = generate_pixels(rng) if generate_pixels else rng.randint(0, 256, (8, 8)).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.{extension}")


def save_timm_weights(path, architecture="test_resnet", seed=0, **arguments):
    """Save random weights that differ from timm's initialization in every tensor, and return `path`."""
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(seed)
    weights = timm.create_model(architecture, **arguments).state_dict()
    for tensor in weights.values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.02)
    safetensors.torch.save_file(weights, path)
    return path


def concatenate_images(dataset):
    """Return the images of all three splits of `dataset` as one array."""
    return np.concatenate([split.images[:] for split in (dataset.train, dataset.validation, dataset.test)])


def get_split_sizes(dataset):
    """Return the numbers of training, validation and test images."""
    return len(dataset.train), len(dataset.validation), len(dataset.test)


def write_version_1_directory(root):
    """Write what format 1 read differently: 12-bit files, duplicates, a linked directory, and val beside test."""

    def generate_pixels(rng):
        return rng.randint(0, 4096, (8, 8)).astype(np.uint16)

    for name in ("cat", "dog"):
        for split in ("train", "val", "test"):
            write_noise_images(root / split / name, generate_pixels=generate_pixels)
        shutil.copy(root / "test" / name / "0.png", root / "train" / name / "copy.png")
    write_noise_images(root / "more" / "cats", 3, generate_pixels)
    (root / "train" / "cat" / "more").symlink_to(root / "more" / "cats")
    return root


def write_version_3_directory(root):
    """Write what formats 2 and 3 read differently: color images of mixed sizes, a rare class and a label file."""

    def generate_pixels(rng):
        return rng.randint(0, 256, (8, rng.randint(15, 18), 3)).astype(np.uint8)

    for name, count in [("cat", 20), ("dog", 20), ("lynx", 3)]:
        write_noise_images(root / name, count, generate_pixels)
    rows = [f"{path.parent.name}/{path.name},{int(path.stem) % 2}" for path in sorted(root.glob("*/*.png"))]
    (root / "labels.csv").write_text("\n".join(["image,label", *rows]))
    return root
