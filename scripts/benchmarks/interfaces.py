"""Times the remaining commands and public functions on a small and a large input, with a baseline if one exists."""

import io
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
import zlib
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optuna
from matplotlib import pyplot
from optuna.visualization import matplotlib as optuna_plots
from PIL import Image
from torchvision.datasets import ImageFolder

import divnas_tune
from benchmarks.common import print_table
from divnas_tune import Search
from divnas_tune.training import Model, export_onnx, export_program, latency_ms, load_dataset, load_model
from divnas_tune.utils.files import JOURNAL_NAME, MODEL_NAME
from search_spaces import (
    PNASNET5,
    Choice,
    ConfigSpace,
    NB201Space,
    Number,
    PNASSpace,
    Space,
    build_network,
    network_cost,
    parse_cell,
)

REPEAT_COUNT = 3
REPEAT_THRESHOLD_SECONDS = 0.5
"""A call that is faster than this is timed `REPEAT_COUNT` times."""


class Case(NamedTuple):
    """A call to time, and optionally the equivalent call of another library."""

    name: str
    size_label: str
    call: Callable[[], object]
    baseline_name: str = ""
    baseline_call: Callable[[], object] | None = None


class InputSize(NamedTuple):
    """The inputs for one column of the table."""

    space_class: type[Space]
    cell_count: int
    trial_count: int
    hyperparameter_count: int
    image_count: int
    model_preset: str
    model_image_size: int


SMALL_INPUT = InputSize(
    NB201Space,
    cell_count=20,
    trial_count=36,
    hyperparameter_count=5,
    image_count=200,
    model_preset="proxy",
    model_image_size=32,
)
LARGE_INPUT = InputSize(
    PNASSpace,
    cell_count=5000,
    trial_count=10_000,
    hyperparameter_count=100,
    image_count=20_000,
    model_preset="mobile",
    model_image_size=224,
)


def _time_call(call: Callable[[], object]) -> float:
    """Return the seconds that `call` takes. For a fast call, this is the minimum of several runs."""
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start_time)
        if durations[0] >= REPEAT_THRESHOLD_SECONDS:
            break
    return min(durations)


def _bind_command(*arguments: object) -> Callable[[], object]:
    """Return a function that runs `divnas` with `arguments` in a subprocess."""
    command = [sys.executable, "-m", "divnas_tune", *map(str, arguments)]
    return partial(subprocess.run, command, check=True, capture_output=True)


def _generate_cell_cases(cell_count: int) -> Iterator[Case]:
    rng = np.random.default_rng(cell_count)
    cells = [PNASSpace().sample(rng) for _ in range(cell_count)]
    cell_strings = list(map(str, cells))
    scores = rng.random(cell_count)
    distances = divnas_tune.distance_matrix(cells)
    subset_size = cell_count // 10
    size_label = f"{cell_count:,} cells"
    yield Case("`parse_cell`", size_label, lambda: list(map(parse_cell, cell_strings)))
    yield Case("`network_cost`", size_label, lambda: list(map(network_cost, cells)))
    yield Case(
        "`distance`, to one cell",
        size_label,
        lambda: [divnas_tune.distance(cell, PNASNET5) for cell in cells],
    )
    yield Case(
        "`diverse_m_best`, a tenth",
        size_label,
        lambda: divnas_tune.diverse_m_best(scores, distances, subset_size),
    )
    yield Case("`delta_structures`", size_label, lambda: divnas_tune.delta_structures(scores, distances))
    yield Case(
        "`divnas distance`", f"{subset_size:,} cells", _bind_command("distance", *cell_strings[:subset_size])
    )


def _render_optuna_plots(study: optuna.Study) -> None:
    for plot in (optuna_plots.plot_optimization_history, optuna_plots.plot_slice, optuna_plots.plot_edf):
        plot(study)
        pyplot.savefig(io.BytesIO(), format="svg")
    pyplot.close("all")


def _generate_search_cases(trial_count: int, directory: Path) -> Iterator[Case]:
    search = Search(PNASSpace(), max_trials=trial_count)
    while (job := search.ask()) is not None:
        noise = zlib.crc32(f"{job.cell}{job.steps}".encode()) / 2**32
        search.tell(job, str(job.cell).count("sep") + noise)
    study = divnas_tune.to_study(search)
    journal_path = directory / JOURNAL_NAME
    size_label = f"{trial_count:,} trials"
    yield Case(
        "`Search.save`",
        size_label,
        lambda: search.save(journal_path),
        baseline_name="pickling an Optuna study",
        baseline_call=lambda: pickle.dumps(study),
    )
    yield Case("`Search.load`", size_label, lambda: Search.load(journal_path))
    yield Case("`to_study`", size_label, lambda: divnas_tune.to_study(search))
    yield Case(
        "`write_report`",
        size_label,
        lambda: divnas_tune.write_report(search, directory / "page.html"),
        baseline_name="three of Optuna's plots",
        baseline_call=lambda: _render_optuna_plots(study),
    )
    yield Case("`divnas report`", size_label, _bind_command("report", directory))


def _build_hyperparameter_report_case(hyperparameter_count: int, directory: Path) -> Case:
    """Return the case of a report on 200 trials, of whose hyperparameters a fifth are categorical."""
    dimensions: dict[str, Choice | Number] = {
        f"x{index}": Number(0, 1) if index % 5 else Choice((1, 2, 4)) for index in range(hyperparameter_count)
    }
    search = Search(ConfigSpace(dimensions), steps=1, max_trials=200)
    while (job := search.ask()) is not None:
        search.tell(job, sum(np.sin(value) / rank for rank, value in enumerate(job.cell.values.values(), 1)))
    return Case(
        "`write_report`, 200 trials",
        f"{hyperparameter_count} hyperparameters",
        lambda: divnas_tune.write_report(search, directory / "page.html"),
    )


def _create_model(classes: str, image_size: int, architecture: dict[str, object]) -> Model:
    """Return an untrained PNASNet-5 for color images, with one class for each character of `classes`."""
    return Model(
        PNASNET5,
        classes=classes,
        mean=[0.0] * 3,
        std=[1.0] * 3,
        image_size=(image_size, image_size),
        shape=architecture,
    )


def _write_image_directory(image_directory: Path, images: np.ndarray, labels: np.ndarray) -> None:
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        class_directory = image_directory / str(label)
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{index}.png")


def _generate_data_cases(image_count: int, directory: Path) -> Iterator[Case]:
    images = np.random.default_rng(image_count).integers(256, size=(image_count, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(image_count) % 10
    npz_path = directory / "images.npz"
    np.savez(npz_path, images=images, labels=labels)
    image_directory = directory / "images"
    _write_image_directory(image_directory, images, labels)
    size_label = f"{image_count:,} images"
    yield Case(
        "`load_dataset`, `.npz`",
        size_label,
        lambda: load_dataset(npz_path),
        baseline_name="`numpy.load`",
        baseline_call=lambda: np.load(npz_path)["images"],
    )
    yield Case(
        "`load_dataset`, directory",
        size_label,
        lambda: load_dataset(image_directory),
        baseline_name="`ImageFolder`",
        baseline_call=lambda: [np.asarray(image) for image, _ in ImageFolder(image_directory)],
    )
    model = _create_model("0123456789", 32, {"preset": "proxy", "width": 8, "depth": 3})
    subset_size = image_count // 10
    image_paths = sorted(image_directory.glob("*/*"))[:subset_size]
    yield Case("`predict`, array", f"{subset_size:,} images", lambda: model.predict(images[:subset_size]))
    yield Case("`predict`, files", f"{subset_size:,} images", lambda: model.predict(image_paths))
    yield from _generate_command_cases(npz_path, size_label, directory)


def _generate_command_cases(dataset_path: Path, size_label: str, directory: Path) -> Iterator[Case]:
    train_options = [
        "--steps",
        1,
        "--width",
        8,
        "--depth",
        3,
        "--recipe",
        "proxy",
        "--out",
        directory / "trained",
    ]
    yield Case(
        "`divnas train`, one step",
        size_label,
        _bind_command("train", "sep3(0)+max(1)", "--dataset", dataset_path, *train_options),
    )
    output_directory = directory / "searched"
    search_options = ["--trade-off", "latency", "--out", output_directory, "--time", "40s"]
    yield Case(
        "`divnas search --time 40s`, with a trade-off",
        size_label,
        _bind_command("search", "--dataset", dataset_path, *search_options),
    )
    yield Case(
        "`divnas resume --time 40s`", size_label, _bind_command("resume", output_directory, "--time", "40s")
    )
    yield Case(
        "`divnas export --member 1`", size_label, _bind_command("export", output_directory, "--member", 1)
    )


def _generate_model_cases(preset: str, image_size: int, directory: Path) -> Iterator[Case]:
    model = _create_model("01", image_size, {"preset": preset})
    model.save(directory / MODEL_NAME)
    size_label = f"{model.params / 1e6:.1f}M parameters"
    yield Case("`build_network`", size_label, lambda: build_network(PNASNET5, preset=preset))
    yield Case("`load_model`", size_label, lambda: load_model(directory))
    yield Case("`latency_ms`", size_label, lambda: latency_ms(model))
    yield Case("`export_program`", size_label, lambda: export_program(model, directory / "model.pt2"))
    yield Case("`export_onnx`", size_label, lambda: export_onnx(model, directory / "model.onnx"))
    yield Case("`divnas export`", size_label, _bind_command("export", directory))


def _generate_cases(size: InputSize) -> Iterator[Case]:
    """Yield every case for `size`. Each must run before the next, which may read the files that it wrote."""
    yield Case(
        "`distance_percentiles`",
        size.space_class.__name__,
        lambda: divnas_tune.distance_percentiles(size.space_class()),
    )
    yield from _generate_cell_cases(size.cell_count)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        yield from _generate_search_cases(size.trial_count, directory)
        yield _build_hyperparameter_report_case(size.hyperparameter_count, directory)
        yield from _generate_data_cases(size.image_count, directory)
        yield from _generate_model_cases(size.model_preset, size.model_image_size, directory)


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.2g}" if seconds < 10 else f"{seconds:.0f}"


def _compare_with_baseline(case: Case, seconds: float) -> str:
    if case.baseline_call is None:
        return ""
    return f"{seconds / _time_call(case.baseline_call):.2g}x {case.baseline_name}"


def main(arguments: Namespace) -> None:
    """Print the seconds of each case on both inputs, and the ratio to its baseline on the large input."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    columns_by_case: dict[str, list[str]] = defaultdict(list)
    for size in (SMALL_INPUT, LARGE_INPUT):
        for case in _generate_cases(size):
            seconds = _time_call(case.call)
            columns_by_case[case.name] += [case.size_label, _format_seconds(seconds)]
            if size is LARGE_INPUT:
                columns_by_case[case.name].append(_compare_with_baseline(case, seconds))
    print_table(
        ["", "Small", "Seconds", "Large", "Seconds", "Time relative to a baseline"],
        [[name, *columns] for name, columns in columns_by_case.items()],
    )
