"""The searcher and the scheduler in Tune runs."""

import math
import os
import time
from collections import Counter
from pathlib import Path

import pytest
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandForBOHB
from ray.tune.search import ConcurrencyLimiter, Repeater

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, Search, SearchFailed
from divnas_tune.integration.ray.internals import TuneControllerProxy
from search_spaces import PNASNET5, PNASSpace, Pool, parse_cell
from tests.helpers import compute_score, sample_cells

OBJECTIVE = {"metric": "accuracy", "mode": "max"}
TWO_OBJECTIVES = {"metric": ["accuracy", "latency"], "mode": ["max", "min"]}
SINGLE_WORKER = {"resources_per_trial": {"cpu": 4}}
"""Starting an actor takes seconds, so a test that does not depend on concurrency gives each trial all CPUs."""
HOME_DIRECTORY = str(Path.home())


def report_once(config):
    tune.report({"accuracy": compute_score(config["cell"]), "loss": -compute_score(config["cell"])})


def report_until_stopped(config):
    # Short trials score higher, so a comparison of all trials never chooses a full one.
    while True:
        tune.report({"accuracy": compute_score(config["cell"]) - config.get("steps", 0)})


class UnboundedTrainable(tune.Trainable):
    def step(self):
        return {"accuracy": compute_score(self.config["cell"]) - self.config["steps"]}

    def reset_config(self, new_config):
        return True


def list_cells(analysis):
    return [trial.config["cell"] for trial in analysis.trials]


def check_two_rung_search(searcher, last_reports):
    """Check a search of 20 trials with `steps=(1, 3)`, given the last report of each trial."""
    configs = [report["config"] for report in last_reports]
    assert len(configs) == 20
    assert len({(config["cell"], config["steps"]) for config in configs}) == 20
    assert [report["training_iteration"] for report in last_reports] == [
        config["steps"] for config in configs
    ]
    assert {len(parse_cell(config["cell"]).blocks) for config in configs} == {1, 2, 3, 4, 5}
    full_accuracies = {
        report["config"]["cell"]: report["accuracy"]
        for report in last_reports
        if report["config"]["steps"] == 3
    }
    assert len(full_accuracies) >= 2
    assert str(searcher.best.cell) == max(full_accuracies, key=full_accuracies.get)
    assert searcher.best.value == max(full_accuracies.values())


@pytest.mark.oldest_ray
def test_rungs_work_with_tune_run(run_tune):
    searcher = DiverseMBestSearcher()
    scheduler = DiversePromotionScheduler(steps=(1, 3))
    analysis = run_tune(
        report_until_stopped, search_alg=searcher, scheduler=scheduler, num_samples=20, **OBJECTIVE
    )
    check_two_rung_search(searcher, [trial.last_result for trial in analysis.trials])
    assert analysis.best_trial.trial_id == searcher.best.trial_id


@pytest.mark.oldest_ray
def test_rungs_work_with_a_tuner_and_a_class_trainable(ray_instance, tmp_path):
    searcher = DiverseMBestSearcher()
    scheduler = DiversePromotionScheduler(steps=(1, 3))
    result_grid = tune.Tuner(
        tune.with_resources(UnboundedTrainable, {"cpu": 4}),
        tune_config=tune.TuneConfig(
            search_alg=searcher, scheduler=scheduler, num_samples=20, reuse_actors=True, **OBJECTIVE
        ),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    check_two_rung_search(searcher, [result.metrics for result in result_grid])
    assert Search.load(result_grid.experiment_path).best.cell == searcher.best.cell


def test_the_searcher_reads_metric_and_mode_from_a_run_with_no_config(run_tune):
    searcher = DiverseMBestSearcher()
    analysis = run_tune(
        report_once, search_alg=searcher, metric="loss", mode="min", num_samples=12, **SINGLE_WORKER
    )
    assert len(set(list_cells(analysis))) == 12
    assert all(list(trial.config) == ["cell"] for trial in analysis.trials)
    assert searcher.best.value == analysis.best_result["loss"]
    assert searcher.best.cell.blocks


@pytest.mark.parametrize(
    ("searcher_options", "tune_options", "message"),
    [
        ({"mode": "min"}, OBJECTIVE, "mode='min' but Tune has mode='max'"),
        (TWO_OBJECTIVES, {"metric": "latency", "mode": "max"}, "but Tune has mode='max'"),
        ({}, {}, r"DiverseMBestSearcher\(metric="),
    ],
)
def test_a_conflicting_or_missing_objective_is_rejected(run_tune, searcher_options, tune_options, message):
    with pytest.raises(ValueError, match=message):
        run_tune(
            report_once, search_alg=DiverseMBestSearcher(**searcher_options), num_samples=3, **tune_options
        )


def test_an_incompatible_ray_release_has_a_documented_workaround(run_tune, monkeypatch, tmp_path):
    monkeypatch.setattr(
        TuneControllerProxy,
        "__init__",
        lambda self, run_locals, controller: run_locals["renamed in a later Ray"],
    )
    with pytest.raises(RuntimeError, match=r"renamed in a later Ray.*metric=.*mode=.*journal=.*steps="):
        run_tune(report_once, search_alg=DiverseMBestSearcher(**OBJECTIVE), num_samples=3)
    journal = tmp_path / "journal.jsonl"
    searcher = DiverseMBestSearcher(journal=journal, max_trials=6, steps=(1, 2), **OBJECTIVE)
    scheduler = DiversePromotionScheduler(steps=(1, 2))
    with pytest.warns(UserWarning, match="has changed its private API"):
        run_tune(
            report_until_stopped, search_alg=searcher, scheduler=scheduler, num_samples=6, **SINGLE_WORKER
        )
    assert len(Search.load(journal).results) == 6
    assert searcher.best.steps == 2


def test_the_scheduler_rejects_another_searcher(run_tune):
    with pytest.raises(ValueError, match="use it with search_alg=DiverseMBestSearcher"):
        run_tune(report_once, scheduler=DiversePromotionScheduler(), **OBJECTIVE)


def test_a_single_sample_gives_a_warning_and_a_full_trial_even_with_a_long_cell_string(run_tune):
    """The trial's directory name must not contain the whole cell string, as in Ray issue 1463."""

    class LongCell:
        graph = PNASNET5.graph

        def __str__(self):
            return "x/" * 150

    searcher = DiverseMBestSearcher(Pool([LongCell()]))
    scheduler = DiversePromotionScheduler(steps=(1, 3))
    with pytest.warns(UserWarning, match="probably a mistake"):
        run_tune(report_until_stopped, search_alg=searcher, scheduler=scheduler, **OBJECTIVE)
    assert searcher.best.steps == 3
    assert len(searcher.best.config["cell"]) == 300


def test_crashes_and_non_finite_results_fail_only_their_trials(run_tune, monkeypatch):
    """See Ray issue 11670."""
    monkeypatch.setenv("TUNE_DISABLE_STRICT_METRIC_CHECKING", "1")  # Otherwise a missing report stops Tune.
    cells = sample_cells(PNASSpace(), 9)
    failure_modes = ["raise", "exit", "no report", math.nan, math.inf, -math.inf]
    behavior_by_cell = dict(zip(map(str, cells), failure_modes, strict=False))

    def train(config):
        behavior = behavior_by_cell.get(config["cell"], compute_score(config["cell"]))
        if behavior == "raise":
            raise MemoryError("the node has died of it")
        if behavior == "exit":
            os._exit(1)
        if behavior != "no report":
            tune.report({"accuracy": behavior})

    searcher = DiverseMBestSearcher(Pool(cells))
    analysis = run_tune(
        train,
        search_alg=searcher,
        scheduler=DiversePromotionScheduler(steps=(1, 2)),
        num_samples=-1,
        raise_on_failed_trial=False,
        **SINGLE_WORKER,
        **OBJECTIVE,
    )
    distinct_jobs = {(trial.config["cell"], trial.config["steps"]) for trial in analysis.trials}
    assert Counter(steps for _, steps in distinct_jobs) == {1: 9, 2: 3}
    assert len(analysis.trials) == 13  # The worker that exited might have been killed, so its job is retried.
    assert searcher.best.cell == max(cells[6:], key=compute_score)
    errors_by_cell = {str(result.cell): result.error for result in searcher.results}
    assert errors_by_cell[str(cells[0])].startswith("MemoryError")


def test_the_run_stops_with_the_error_when_all_trials_fail(run_tune):
    with pytest.raises(SearchFailed, match="the result was nan"):
        run_tune(
            lambda config: {"accuracy": math.nan},
            search_alg=DiverseMBestSearcher(),
            num_samples=100,
            **SINGLE_WORKER,
            **OBJECTIVE,
        )


def test_four_concurrent_trials_share_a_gpu_and_exhaust_a_pool_of_four(run_tune, tmp_path):
    """No cell is skipped or repeated, as happened in Optuna issues 5780 and 4627 and NNI issue 4201."""
    cells = sample_cells(PNASSpace(), 4)
    barrier_directory = tmp_path / "barrier"
    barrier_directory.mkdir()

    def wait_for_all_workers(config):
        (barrier_directory / str(os.getpid())).touch()
        deadline = time.monotonic() + 90
        while len(os.listdir(barrier_directory)) < 4 and time.monotonic() < deadline:
            time.sleep(0.05)
        if config["cell"] == str(cells[-1]):
            time.sleep(1)
        return {
            "accuracy": len(os.listdir(barrier_directory)),
            "gpu_ids": str(ray.get_gpu_ids()),
            "home": os.environ["HOME"],
        }

    analysis = run_tune(
        wait_for_all_workers,
        search_alg=DiverseMBestSearcher(Pool(cells)),
        num_samples=-1,
        resources_per_trial={"cpu": 1, "gpu": 0.25},
        **OBJECTIVE,
    )
    assert sorted(list_cells(analysis)) == sorted(map(str, cells))
    reports = [trial.last_result for trial in analysis.trials]
    assert [report["accuracy"] for report in reports] == [4] * 4
    assert len({report["gpu_ids"] for report in reports}) == 1
    assert reports[0]["gpu_ids"] != "[]"
    assert {report["home"] for report in reports} == {HOME_DIRECTORY}
    assert os.environ["HOME"] == HOME_DIRECTORY


def test_a_pool_with_fewer_cells_than_workers_is_exhausted_exactly(run_tune):
    cells = sample_cells(PNASSpace(), 2)

    def delay_last_cell(config):
        if config["cell"] == str(cells[-1]):
            time.sleep(1)
        report_once(config)

    analysis = run_tune(
        delay_last_cell,
        search_alg=DiverseMBestSearcher(Pool(cells)),
        num_samples=-1,
        resources_per_trial={"cpu": 1},
        **OBJECTIVE,
    )
    assert sorted(list_cells(analysis)) == sorted(map(str, cells))


@pytest.mark.parametrize(("max_concurrent", "batch"), [(1, False), (10, True)])
def test_a_concurrency_limiter_is_respected_and_does_not_deadlock_a_level(run_tune, max_concurrent, batch):
    """See Ray issues 14500 and 15880: fewer slots than a rung needs, and a batch larger than a level."""
    searcher = DiverseMBestSearcher(PNASSpace(max_blocks=2), beam=3)
    unfinished_counts = []

    class UnfinishedTrialCounter(tune.Callback):
        def on_step_end(self, iteration, trials, **info):
            unfinished_counts.append(sum(not trial.is_finished() for trial in trials))

    analysis = run_tune(
        report_until_stopped,
        search_alg=ConcurrencyLimiter(searcher, max_concurrent, batch=batch),
        scheduler=DiversePromotionScheduler(steps=(1, 2)),
        num_samples=8,
        callbacks=[UnfinishedTrialCounter()],
        **OBJECTIVE,
    )
    assert [trial.status for trial in analysis.trials] == ["TERMINATED"] * 8
    assert max(unfinished_counts) <= max_concurrent
    assert searcher.best.steps == 2


def test_a_trial_that_ends_without_notification_does_not_hang_the_search(run_tune, tmp_path):
    """See Ray issue 29268: a function that is slow to exit makes the next reuse of its actor fail."""
    marker_path = tmp_path / "has-exited-slowly"

    def exit_slowly_once(config):
        try:
            report_until_stopped(config)
        finally:
            if not marker_path.exists():
                marker_path.touch()
                time.sleep(3)

    searcher = DiverseMBestSearcher(beam=1)
    analysis = run_tune(
        exit_slowly_once,
        search_alg=searcher,
        scheduler=DiversePromotionScheduler(steps=(1, 2)),
        num_samples=4,
        max_concurrent_trials=1,
        raise_on_failed_trial=False,
        **OBJECTIVE,
    )
    assert "ERROR" in [trial.status for trial in analysis.trials]
    assert searcher.best.steps == 2
    assert [result.error for result in searcher.results] == [None] * 4


def test_a_promoted_function_without_checkpoints_trains_from_its_first_step(run_tune):
    """See Ray issue 27170."""

    def report_step_number(config):
        for step in range(1, 100):
            tune.report({"accuracy": step})

    searcher = DiverseMBestSearcher()
    scheduler = DiversePromotionScheduler(steps=(2, 3, 5))
    run_tune(
        report_step_number,
        search_alg=searcher,
        scheduler=scheduler,
        num_samples=9,
        **SINGLE_WORKER,
        **OBJECTIVE,
    )
    assert {(result.steps, result.value) for result in searcher.results} == {(2, 2), (3, 3), (5, 5)}


class ResumableTrainable(tune.Trainable):
    def step(self):
        return {
            "accuracy": compute_score(self.config["cell"]) * (self.iteration + 1),
            "epoch": self.iteration + 1,
        }

    def save_checkpoint(self, checkpoint_dir):
        return {}

    def load_checkpoint(self, checkpoint):
        pass

    def reset_config(self, new_config):
        return True


@pytest.mark.oldest_ray
@pytest.mark.parametrize("scheduler_class", [ASHAScheduler, HyperBandForBOHB])
def test_under_another_scheduler_each_result_has_its_step_curve_and_cost(run_tune, scheduler_class):
    searcher = DiverseMBestSearcher()
    analysis = run_tune(
        ResumableTrainable,
        search_alg=searcher,
        scheduler=scheduler_class(time_attr="epoch", max_t=4, reduction_factor=2),
        num_samples=10,
        **SINGLE_WORKER,
        **OBJECTIVE,
    )
    epochs_by_cell = {trial.config["cell"]: trial.last_result["epoch"] for trial in analysis.trials}
    assert len(epochs_by_cell) == 10
    assert len(set(epochs_by_cell.values())) > 1
    search = searcher.search
    assert {str(result.cell): result.steps for result in search.results} == epochs_by_cell
    for result in search.results:
        assert result.cost == result.steps / 4
        assert [report.step for report in search.get_curve(result.job)] == list(range(1, result.steps + 1))
    assert searcher.best.trial_id == analysis.best_trial.trial_id


@pytest.mark.oldest_ray
def test_a_time_budget_ends_with_full_trials_that_end_in_time(run_tune):
    def train_slowly(config):
        for _ in range(config["steps"]):
            time.sleep(0.1)
            report_once(config)

    searcher = DiverseMBestSearcher()
    scheduler = DiversePromotionScheduler(steps=(1, 10))
    run_tune(
        train_slowly, search_alg=searcher, scheduler=scheduler, num_samples=-1, time_budget_s=15, **OBJECTIVE
    )
    results = searcher.search.results
    assert 10 in [result.job.steps for result in results[-3:]]  # It may have lost its race.
    assert searcher.best.steps == 10
    assert len(searcher.search.running) <= 2
    assert all(result.seconds >= 0.1 * result.steps for result in results)


@pytest.mark.oldest_ray
def test_a_repeater_group_counts_as_one_job_with_the_mean_of_its_last_values(run_tune, monkeypatch):
    """See Ray issues 43489 and 15876."""
    monkeypatch.setenv("TUNE_DISABLE_STRICT_METRIC_CHECKING", "1")

    def train_fold(config):
        tune.report({"accuracy": compute_score(config["cell"]) + config["__trial_index__"]})
        for _ in range(9):
            tune.report({"train_loss": 1})

    searcher = DiverseMBestSearcher(**OBJECTIVE)
    scheduler = DiversePromotionScheduler(steps=(2, 3))
    analysis = run_tune(
        train_fold,
        search_alg=Repeater(searcher, repeat=3),
        scheduler=scheduler,
        num_samples=30,
        **SINGLE_WORKER,
    )
    assert len(analysis.trials) == 30
    assert len(searcher.results) == 10
    assert sum(searcher.search.planned.values()) == 10
    assert all(result.value == pytest.approx(compute_score(result.cell) + 1) for result in searcher.results)
    assert searcher.best.steps == 3
    assert max(len(result.cell.blocks) for result in searcher.results) == 5


def test_several_objectives_work_with_rungs_a_repeater_and_a_warm_start(run_tune):
    def evaluate(config):
        return {"accuracy": compute_score(config["cell"]), "latency": len(config["cell"])}

    searcher = DiverseMBestSearcher(**TWO_OBJECTIVES)
    scheduler = DiversePromotionScheduler(steps=(1, 2))
    analysis = run_tune(
        evaluate,
        search_alg=searcher,
        scheduler=scheduler,
        num_samples=16,
        metric="latency",
        mode="min",
        **SINGLE_WORKER,
    )
    assert len(searcher.front) > 1
    assert {result.steps for result in searcher.front} == {2}
    assert analysis.best_trial.trial_id == searcher.front[-1].trial_id

    next_searcher = DiverseMBestSearcher(**TWO_OBJECTIVES, steps=(1, 2))
    next_searcher.add_evaluated_trials(analysis)
    run_tune(
        evaluate, search_alg=Repeater(next_searcher, repeat=2), num_samples=4, name="next", **SINGLE_WORKER
    )
    assert len(next_searcher.results) == 18
    assert all(result.values == tuple(evaluate(result.config).values()) for result in next_searcher.results)


def test_a_trial_that_lacks_an_objective_fails_without_stopping_the_run(run_tune):
    def omit_latency_at_zero(config):
        tune.report({"accuracy": config["x"]})
        if config["x"]:
            tune.report({"accuracy": config["x"], "latency": 1})

    searcher = DiverseMBestSearcher(**TWO_OBJECTIVES)
    config = {"x": tune.choice([0, 1])}
    run_tune(omit_latency_at_zero, config=config, search_alg=searcher, num_samples=2, **SINGLE_WORKER)
    [error] = [result.error for result in searcher.results if result.error]
    assert "latency" in error
    assert searcher.best.values == (1, 1)


def test_a_trial_that_exits_at_its_start_is_not_best_in_its_search_or_in_a_warm_start(run_tune):
    cells = sample_cells(PNASSpace(), 2)

    def exit_first_cell_early(config):
        if config["full"] and config["cell"] == str(cells[0]):
            return {"accuracy": 9}
        report_until_stopped(config)

    searcher = DiverseMBestSearcher(Pool(cells), steps=(2, 5), **OBJECTIVE)
    scheduler = DiversePromotionScheduler(steps=(2, 5))
    analysis = run_tune(
        exit_first_cell_early, search_alg=searcher, scheduler=scheduler, num_samples=-1, **SINGLE_WORKER
    )
    assert [result.steps for result in searcher.results if result.error] == [1]
    assert searcher.best.cell == cells[1]

    next_searcher = DiverseMBestSearcher(Pool(cells), steps=(2, 5), **OBJECTIVE)
    next_searcher.add_evaluated_trials(analysis)
    next_searcher.suggest("next")
    assert next_searcher.best.cell == cells[1]
