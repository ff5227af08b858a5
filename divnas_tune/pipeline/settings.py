"""The resolved settings of a search and of a training, which their output directories store."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from divnas_tune.core.constraints import Constraints
from divnas_tune.core.options import Options
from divnas_tune.pipeline.cells import create_space
from divnas_tune.pipeline.migrations import load_versioned_dataset
from divnas_tune.pipeline.requests import resolve_path
from divnas_tune.training import Dataset, Recipe, attach_backbone
from divnas_tune.training.data.sources import BUILT_IN_DATASET_NAMES
from divnas_tune.training.memory import estimate_training_memory
from divnas_tune.training.trial_spec import TrialDurations, TrialSpec
from divnas_tune.training.width_scaling import WidthScaler
from divnas_tune.utils.files import SETTINGS_NAME, get_format_version
from search_spaces import Cell, Space

TIMED_FULL_STEPS = 20
"""How many times a time-limited full training reports, and may save a checkpoint."""
SIZE_FACTORS = (0.5, 1.0, 2.0)
"""The compute costs that a search tries, relative to the estimated optimum for its time limit."""
TRADE_OFF_OBJECTIVE_KEYS = {
    "latency": "latency_ms",
    "params": "full_params",
    "multiply-adds": "full_multiply_adds",
}
"""For each trade-off, the key under which trials report the second objective."""
MEMORY_SAMPLE_COUNT = 32


class BackboneReference(NamedTuple):
    """What a run stores in order to load its backbone again."""

    source: str
    """A model's name, or an absolute path."""
    checksum: str

    @classmethod
    def create(cls, source: str, dataset: Dataset) -> BackboneReference:
        """Return the reference to the backbone of `dataset`, which was loaded from `source`."""
        assert dataset.backbone
        return cls(resolve_path(source) or source, dataset.backbone.checksum)

    def attach(self, dataset: Dataset, resolutions: list[int]) -> Dataset:
        """Return `dataset` with this backbone at `resolutions`. Raise `ValueError` if its weights have changed."""
        dataset = attach_backbone(dataset, self.source, resolutions)
        if not dataset.backbone or dataset.backbone.checksum != self.checksum:
            raise ValueError(f"the weights of {self.source} have changed since the run began; restore them")
        return dataset


class FinalPlan(NamedTuple):
    """The planned `seconds` of a search's final training, and the compute cost that it processes per second."""

    seconds: float
    speed: float


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """Everything that a search needs besides its journal in order to be resumed."""

    dataset_arguments: dict[str, Any]
    """The keywords of `load_dataset`."""
    fingerprint: str
    """The fingerprint of the data set."""
    space_name: str
    max_blocks: int | None
    search_options: dict[str, Any]
    """The keywords of `Search`."""
    short_recipe: Recipe
    full_recipe: Recipe
    metric: str
    """The validation metric by which models are compared."""
    trade_off: str | None
    max_latency_ms: float | None
    width_scaler: WidthScaler
    """It sets the width of the baseline, and that of the searched networks if the recipes have none."""
    architecture_choices: dict[str, list[float]]
    """The macro-architecture hyperparameters that are searched with the cell. Each list starts with its default."""
    time_limit: float | None
    has_timed_trials: bool
    """Whether the time limit sets the length of each training. Otherwise steps are epochs."""
    training_speed: float | None = None
    """The compute cost that one trial was measured to process per second."""
    trial_durations: TrialDurations | None = None
    """The seconds of a short and of a full training, if trials are timed."""
    final_plan: FinalPlan | None = None
    """If set, the best config gets one more training after the trials."""
    backbone: BackboneReference | None = None
    objective_key: str = "score"
    """The key under which trials report the first objective."""
    has_baseline: bool = True
    """Whether the baseline CNN is trained alongside the search."""
    format_version: int = get_format_version(SETTINGS_NAME)

    @property
    def scales_widths(self) -> bool:
        """Whether `width_scaler` sets the width of each searched network."""
        return self.full_recipe.preset == "compact" and self.full_recipe.width is None

    @property
    def full_steps(self) -> int:
        """The steps of a full training."""
        return self.search_options["steps"][-1]

    @property
    def objectives(self) -> dict[str, Literal["min", "max"]]:
        """The mode of each objective, by the key under which trials report it."""
        objectives: dict[str, Literal["min", "max"]] = {
            self.objective_key: "min" if self.metric == "loss" else "max"
        }
        if self.trade_off:
            objectives[TRADE_OFF_OBJECTIVE_KEYS[self.trade_off]] = "min"
        return objectives

    def list_resolutions(self) -> list[int]:
        """Return the resolutions that the recipes or the choices set, with the default first."""
        resolutions = [self.full_recipe.resolution, *self.architecture_choices.get("resolution", [])]
        return list(dict.fromkeys(map(int, filter(None, resolutions))))

    def create_cell_space(self) -> Space:
        """Return the space of cells, without the macro-architecture hyperparameters."""
        return create_space(self.space_name, self.max_blocks, include_conv3=self.full_recipe.is_compact)

    def build_cell_search_options(self, dataset: Dataset) -> dict[str, Any]:
        """Return the keywords of a `Search` over cells alone, each in its smallest macro-architecture on `dataset`."""
        trial_spec = self.build_trial_spec(dataset)
        smallest_architecture = {}
        for name, values in self.architecture_choices.items():
            smallest_architecture[name] = max(values) if name == "stride" else min(values)
        return {
            **self.search_options,
            "network_costs": lambda cell: trial_spec.compute_min_costs(
                {**smallest_architecture, "cell": cell}
            ),
        }

    def build_trial_spec(self, dataset: Dataset) -> TrialSpec:
        """Return what all trials on `dataset` have in common, without a deadline."""
        return TrialSpec(
            dataset.shape,
            self.short_recipe,
            self.full_recipe,
            self.search_options["seed"],
            self.trial_durations,
            width_scaler=self.width_scaler if self.scales_widths else None,
            should_measure_latency=bool(self.max_latency_ms) or self.trade_off == "latency",
            max_latency_ms=self.max_latency_ms,
            metric=self.metric,
            continues_short_trainings=bool(self.final_plan),
            saves_every_step=not self.final_plan,
        )

    def estimate_peak_memory(self, dataset: Dataset, *, gpu: bool) -> float:
        """Return the bytes needed to train the search's largest network on `dataset`, on a GPU if `gpu` is true."""
        space = self.create_cell_space()
        trial_spec = self.build_trial_spec(dataset)

        def estimate_cell_memory(cell: Cell) -> float:
            recipes = (
                trial_spec.build_recipe({"cell": cell, "size": max(SIZE_FACTORS), "full": is_full})
                for is_full in (False, True)
            )
            return max(
                estimate_training_memory(cell, dataset.shape, recipe, on_gpu=gpu) for recipe in recipes
            )

        # Networks of equal compute cost need about equal memory, and those on a backbone little, so a sample suffices.
        if self.scales_widths or self.backbone:
            rng = np.random.default_rng(0)
            return max(estimate_cell_memory(space.sample(rng)) for _ in range(MEMORY_SAMPLE_COUNT))
        constraints = Constraints(space, Options.from_keywords(self.build_cell_search_options(dataset)))
        return constraints.maximize_over_feasible(estimate_cell_memory)

    def load_dataset(self, root: str | None = None) -> Dataset:
        """Load the search's data set, with `root` as the cache directory if it is given.

        Raises `ValueError` if the images are missing or their fingerprint has changed.
        """
        for key in ("source", "validation", "test"):
            path = self.dataset_arguments.get(key)
            if path and path.lower() not in BUILT_IN_DATASET_NAMES and not Path(path).exists():
                raise ValueError(
                    f"the search's images at {path} are missing; restore them, or link that path to them"
                )
        arguments = {**self.dataset_arguments, "root": root or self.dataset_arguments["root"]}
        dataset, fingerprint = load_versioned_dataset(arguments, self.format_version)
        if fingerprint != self.fingerprint:
            raise ValueError(
                f"{self.dataset_arguments['source']} has changed since the search began, or its held-out images "
                "have; restore them, or start a new run with --dataset"
            )
        return dataset


@dataclass(frozen=True, kw_only=True)
class TrainingSpec:
    """The settings of a single training. An unfinished training can be resumed only with an equal spec."""

    cell_string: str
    fingerprint: str
    """The fingerprint of the data set."""
    recipe: Recipe
    steps: int
    seed: int
    is_timed: bool
    """Whether steps are fractions of a time limit. Otherwise they are epochs."""
    format_version: int
    backbone: BackboneReference | None = None
