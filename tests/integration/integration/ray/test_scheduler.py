"""`DiversePromotionScheduler(max_t=...)` with trainables that were written for ASHA, and the end of a trial."""

import json
import math
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import pytest
import ray
from ray import cloudpickle, tune
from ray.tune.search import Repeater

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, Search, load_results
from tests.helpers import wait_until

MAX_T = 6
TRIAL_COUNT = 9
OBJECTIVE = {"metric": "loss", "mode": "min"}


def compute_loss(config, epoch_count):
    """Return a loss that rises with `epoch_count`, so that a comparison of all trials would choose a short one."""
    return config["x"] + epoch_count


def log_event(config, event):
    with open(config["log"], "a") as file:
        file.write(json.dumps([config["x"], event]) + "\n")


def read_events(log_path):
    """Return the logged events of each value of "x", in order."""
    events = defaultdict(list)
    for x, event in map(json.loads, Path(log_path).read_text().splitlines()):
        events[x].append(event)
    return events


def report_with_checkpoint(metrics, epoch_count):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "epoch_count").write_text(str(epoch_count))
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(directory))


def read_epoch_count(checkpoint):
    if checkpoint is None:
        return 0
    with checkpoint.as_directory() as directory:
        return int(Path(directory, "epoch_count").read_text())


def train_function(config):
    """Train for `config["epochs"]`, with the checkpoints that the other keys of `config` describe."""
    start_epoch = read_epoch_count(tune.get_checkpoint()) if config.get("loads", True) else 0
    interval = config.get("checkpoint_interval", 1)
    log_event(config, "start")
    for epoch_count in range(start_epoch + 1, config.get("epochs", MAX_T) + 1):
        time.sleep(config.get("delay", 0))
        log_event(config, epoch_count)
        metrics = {"loss": compute_loss(config, epoch_count), "epoch": epoch_count - 1}
        if interval and epoch_count % interval == 0:
            report_with_checkpoint(metrics, epoch_count)
        else:
            tune.report(metrics)
    log_event(config, "end")


class StatelessTrainable(tune.Trainable):
    def setup(self, config):
        self.epoch_count = 0

    def step(self):
        self.epoch_count += 1
        log_event(self.config, self.epoch_count)
        return {"loss": compute_loss(self.config, self.epoch_count)}

    def reset_config(self, new_config):
        self.setup(new_config)
        return True


class CheckpointingTrainable(StatelessTrainable):
    def save_checkpoint(self, checkpoint_dir):
        Path(checkpoint_dir, "epoch_count").write_text(str(self.epoch_count))

    def load_checkpoint(self, checkpoint_dir):
        self.epoch_count = int(Path(checkpoint_dir, "epoch_count").read_text())


def reserve_all_cpus(trainable):
    """Return `trainable` for one worker, since each takes seconds to start. `with_resources` modifies a function."""
    return tune.with_resources(tune.with_parameters(trainable), {"cpu": 4})


def build_param_space(directory, **constants):
    return {"x": tune.uniform(0, 1), "log": str(directory / "events"), **constants}


def build_tuner(trainable, directory, searcher, scheduler, constants=None, verbose=0, **tune_options):
    defaults = {"num_samples": TRIAL_COUNT, "reuse_actors": True, **OBJECTIVE}
    return tune.Tuner(
        reserve_all_cpus(trainable),
        param_space=build_param_space(directory, **constants or {}),
        tune_config=tune.TuneConfig(search_alg=searcher, scheduler=scheduler, **defaults | tune_options),
        run_config=tune.RunConfig(storage_path=str(directory), name="run", verbose=verbose),
    )


def list_epochs(events):
    return [event for event in events if isinstance(event, int)]


def check_best_result(result_grid, search):
    """Check that every trial has ended, and that Tune and `load_results` name the best full training."""
    assert result_grid.num_terminated == len(result_grid)
    best_result = result_grid.get_best_result()
    assert best_result.config["x"] == search.best.cell.values["x"]
    assert best_result.metrics["loss"] == search.best.value == compute_loss(best_result.config, MAX_T)
    assert load_results(result_grid).best.config == best_result.config
    assert load_results(result_grid.experiment_path).best.config == best_result.config
    return best_result


@pytest.mark.parametrize(
    ("trainable", "constants", "scheduler_options", "repeats_epochs"),
    [
        pytest.param(train_function, {}, {"time_attr": "epoch"}, False, id="function-zero-based"),
        pytest.param(train_function, {"checkpoint_interval": 2}, {}, True, id="sparse-checkpoints"),
        pytest.param(
            train_function, {"loads": False}, {}, True, id="unused-checkpoints", marks=pytest.mark.oldest_ray
        ),
        pytest.param(CheckpointingTrainable, {}, {"grace_period": 2}, False, id="class"),
        pytest.param(
            StatelessTrainable, {}, {}, True, id="class-without-checkpoints", marks=pytest.mark.oldest_ray
        ),
    ],
)
def test_an_unchanged_trainable_is_paused_promoted_and_charged_what_it_trained(
    ray_instance, tmp_path, trainable, constants, scheduler_options, repeats_epochs
):
    searcher = DiverseMBestSearcher()
    scheduler = DiversePromotionScheduler(max_t=MAX_T, **scheduler_options)
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        result_grid = build_tuner(trainable, tmp_path, searcher, scheduler, constants).fit()
    has_warned = any("tune.get_checkpoint()" in str(warning.message) for warning in caught_warnings)
    assert has_warned == ("loads" in constants)
    best_result = check_best_result(result_grid, searcher.search)
    assert best_result.metrics["training_iteration"] == MAX_T
    assert best_result.metrics["trial_id"] == searcher.best.trial_id
    assert len(result_grid) == len(searcher.results) == TRIAL_COUNT
    assert all(result.value == compute_loss(result.config, result.steps) for result in searcher.results)
    assert scheduler.grace_period <= min(result.steps for result in searcher.results) < MAX_T
    assert "steps" not in best_result.config

    events = read_events(tmp_path / "events")
    epoch_lists = list(map(list_epochs, events.values()))
    assert searcher.search.spent * MAX_T == pytest.approx(sum(map(len, epoch_lists)))
    assert repeats_epochs or all(epochs == list(range(1, len(epochs) + 1)) for epochs in epoch_lists)
    if trainable is train_function:
        assert events[best_result.config["x"]][-1] == "end"
    if trainable is not StatelessTrainable:
        assert read_epoch_count(load_results(result_grid).checkpoint) == MAX_T
        assert searcher.best.checkpoint == best_result.checkpoint.path


def test_a_single_trial_continues_in_its_worker_and_stops_after_max_t(ray_instance, tmp_path, capsys):
    searcher = DiverseMBestSearcher(points_to_evaluate=[{"x": 0.5}])
    scheduler = DiversePromotionScheduler(max_t=MAX_T)
    result_grid = build_tuner(
        train_function, tmp_path, searcher, scheduler, {"epochs": 99}, verbose=1, num_samples=1
    ).fit()
    # Only one more report shows that the function does not end by itself. Tune does not get that one.
    assert read_events(tmp_path / "events")[0.5] == ["start", *range(1, MAX_T + 2)]
    best_result = check_best_result(result_grid, searcher.search)
    assert list(best_result.metrics_dataframe["training_iteration"]) == list(range(1, MAX_T + 1))
    assert read_epoch_count(best_result.checkpoint) == MAX_T
    assert "DiverseMBestSearcher plans 1 trial with rungs at " in capsys.readouterr().out


@pytest.mark.oldest_ray
def test_several_reports_per_epoch_and_a_final_checkpoint_work_under_a_concurrency_limit(run_tune, capsys):
    def train(config):
        for report_count in range(1, 2 * MAX_T + 1):
            tune.report({"loss": compute_loss(config, report_count / 2), "epoch": report_count / 2})
        report_with_checkpoint({"loss": compute_loss(config, MAX_T), "epoch": MAX_T + 1}, MAX_T)

    busy_counts = []

    class BusyTrialCounter(tune.Callback):
        def on_step_end(self, iteration, trials, **info):
            busy_counts.append(
                sum(trial.status in ("PENDING", "RUNNING") and not trial.is_saving for trial in trials)
            )

    searcher = DiverseMBestSearcher()
    analysis = run_tune(
        train,
        config={"x": tune.uniform(0, 1)},
        search_alg=searcher,
        scheduler=DiversePromotionScheduler(max_t=MAX_T, time_attr="epoch", **OBJECTIVE),
        num_samples=TRIAL_COUNT,
        max_concurrent_trials=1,
        resources_per_trial={"cpu": 4},
        callbacks=[BusyTrialCounter()],
    )
    assert [trial.status for trial in analysis.trials] == ["TERMINATED"] * TRIAL_COUNT
    assert max(busy_counts) == 1
    assert searcher.best.steps == MAX_T
    assert all(result.value == compute_loss(result.config, result.steps) for result in searcher.results)
    assert read_epoch_count(load_results(analysis).checkpoint) == MAX_T
    assert "DiverseMBestSearcher plans" not in capsys.readouterr().out


def test_failures_early_stopping_and_sparse_reports_give_results_that_can_warm_start_a_search(
    ray_instance, tmp_path
):
    def train(config):
        for epoch_count in (4, 8, 12):
            tune.report({"loss": math.nan if config["x"] == 1 else config["x"], "epoch": epoch_count})
            if config["x"] == 0:
                return

    searcher = DiverseMBestSearcher(points_to_evaluate=[{"x": 1}, {"x": 0}])
    scheduler = DiversePromotionScheduler(max_t=10, time_attr="epoch")
    result_grid = build_tuner(train, tmp_path, searcher, scheduler).fit()
    results = {result.config["x"]: result for result in searcher.results}
    assert results[1].error == "the result was nan"
    assert {result.steps for result in results.values()} <= {4, 8, 10}
    assert searcher.best == results[0]
    assert searcher.search.best.is_final
    assert result_grid.get_best_result().config["x"] == 0

    next_searcher = DiverseMBestSearcher(**OBJECTIVE)
    next_searcher.add_evaluated_trials(result_grid)
    next_searcher.add_evaluated_point({"x": 0.123}, 5.0)
    build_tuner(train, tmp_path / "next", next_searcher, scheduler, num_samples=1).fit()
    given_steps = {
        result.cell.values["x"]: result.steps for result in next_searcher.search.results if result.job.given
    }
    assert given_steps.pop(0.123) == 10
    assert given_steps.keys() == results.keys()
    assert all(results[x].steps / 3 < steps <= results[x].steps for x, steps in given_steps.items())


def test_a_time_budget_ends_the_paused_trials_for_the_loggers_too(run_tune, tmp_path):
    ended_trials = []

    class EndRecorder(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            ended_trials.append(trial.trial_id)

    searcher = DiverseMBestSearcher()

    class DeadlineStopper(tune.Stopper):
        """Ends the run as `time_budget_s` does, but independently of the machine's speed."""

        def __call__(self, trial_id, result):
            return False

        def stop_all(self):
            return len(searcher.results) >= 5

        def __reduce__(self):
            return tune.stopper.NoopStopper, ()

    analysis = run_tune(
        train_function,
        config=build_param_space(tmp_path),
        search_alg=searcher,
        scheduler=DiversePromotionScheduler(max_t=MAX_T),
        num_samples=-1,
        time_budget_s=600,
        stop=DeadlineStopper(),
        callbacks=[EndRecorder()],
        resources_per_trial={"cpu": 4},
        **OBJECTIVE,
    )
    assert {trial.status for trial in analysis.trials} == {"TERMINATED"}
    assert len(set(ended_trials)) == len(ended_trials) >= 3
    with warnings.catch_warnings(action="ignore"):
        assert analysis.best_trial.trial_id == searcher.best.trial_id


def test_a_killed_experiment_is_restored_without_repeating_finished_jobs(ray_instance, tmp_path, monkeypatch):
    """Tune's snapshot is replaced by an earlier one, so that it has paused trials, and lacks the latest."""
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "0")
    scheduler = DiversePromotionScheduler(max_t=MAX_T)
    arguments = (train_function, tmp_path, DiverseMBestSearcher(), scheduler, {"delay": 0.02})
    (tmp_path / "driver.pkl").write_bytes(cloudpickle.dumps(lambda: build_tuner(*arguments).fit()))
    program = (
        "import pickle, ray, sys; ray.init(address=sys.argv[1], _node_ip_address='127.0.0.1');"
        "pickle.load(open(sys.argv[2], 'rb'))()"
    )
    address = ray.get_runtime_context().gcs_address
    journal = tmp_path / "run" / "search.jsonl"
    snapshots = {}

    def read_snapshot_with_paused_trial():
        for path in journal.parent.glob("experiment_state-*"):
            snapshots[path] = path.read_text()
        return any("PAUSED" in content and content.endswith("}}") for content in snapshots.values())

    with subprocess.Popen([sys.executable, "-c", program, address, tmp_path / "driver.pkl"]) as driver:
        try:
            wait_until(read_snapshot_with_paused_trial)
            wait_until(lambda: journal.read_text().count('"event": "result"') >= 7)
        finally:
            driver.send_signal(signal.SIGKILL)
    for path, content in snapshots.items():
        path.write_text(content)
    earlier_results = Search.load(journal).results

    monkeypatch.delenv("TUNE_GLOBAL_CHECKPOINT_S")
    trainable = reserve_all_cpus(train_function)
    param_space = build_param_space(tmp_path, delay=0.02)
    result_grid = tune.Tuner.restore(str(tmp_path / "run"), trainable, param_space=param_space).fit()
    search = Search.load(journal)
    assert search.results[: len(earlier_results)] == earlier_results
    assert len(result_grid) == search.trial_count == TRIAL_COUNT
    assert read_epoch_count(check_best_result(result_grid, search).checkpoint) == MAX_T
    epoch_lists = list(map(list_epochs, read_events(tmp_path / "events").values()))
    # One job was running, and another may have been saving its checkpoint.
    assert sum(len(epochs) > len(set(epochs)) for epochs in epoch_lists) <= 2


@pytest.mark.oldest_ray
def test_fixed_rungs_continue_from_the_lower_checkpoint_and_run_the_code_after_the_last_report(
    ray_instance, tmp_path
):
    def train(config):
        train_function({**config, "epochs": config["steps"]})

    searcher = DiverseMBestSearcher()
    scheduler = DiversePromotionScheduler(steps=(2, MAX_T), continuation=True)
    result_grid = build_tuner(train, tmp_path, searcher, scheduler, num_samples=5).fit()
    best_result = check_best_result(result_grid, searcher.search)
    events = read_events(tmp_path / "events")[best_result.config["x"]]
    assert events == ["start", 1, 2, "end", "start", 3, 4, 5, 6, "end"]
    assert (best_result.metrics["training_iteration"], best_result.metrics["rung"]) == (MAX_T, 1)
    assert searcher.search.best.cost == pytest.approx(4 / MAX_T)
    assert searcher.search.get_curve(searcher.search.best.job)[0].step == 3


def test_fixed_rungs_count_steps_run_and_stop_a_trial_when_the_search_says_so(run_tune, monkeypatch):
    """See Ray issue 32467 for the several reports per step."""

    def train(config):
        for report_count in range(1, 99):
            tune.report({"loss": config["x"], "steps_run": report_count // 2})

    report = Search.report
    full_jobs = []

    def stop_first_full_job(search, job, step, value):
        if job.steps == MAX_T:
            full_jobs.append(job)
        return report(search, job, step, value) and not (full_jobs[:1] == [job] and step == 2)

    monkeypatch.setattr(Search, "report", stop_first_full_job)
    searcher = DiverseMBestSearcher(promotions=2)
    analysis = run_tune(
        train,
        config={"x": tune.uniform(0, 1)},
        search_alg=searcher,
        scheduler=DiversePromotionScheduler(steps=(2, MAX_T)),
        num_samples=6,
        resources_per_trial={"cpu": 4},
        **OBJECTIVE,
    )
    assert sorted(trial.last_result["steps_run"] for trial in analysis.trials) == [2] * 5 + [MAX_T]
    [stopped_result] = [result for result in searcher.search.results if result.is_stopped]
    assert (stopped_result.job, stopped_result.steps, stopped_result.ok) == (full_jobs[0], 2, True)
    assert analysis.best_trial.trial_id == searcher.best.trial_id
    assert searcher.best.steps == MAX_T


@pytest.mark.parametrize(
    ("search_algorithm", "scheduler", "message"),
    [
        (None, DiversePromotionScheduler(max_t=3), r"use it with search_alg=DiverseMBestSearcher\(\)"),
        (
            DiverseMBestSearcher(steps=(1, 3)),
            DiversePromotionScheduler(max_t=3),
            "either the scheduler's max_t",
        ),
        (DiverseMBestSearcher(max_steps=3), None, r"use DiversePromotionScheduler\(max_t=3\)"),
        (Repeater(DiverseMBestSearcher(), 2), DiversePromotionScheduler(max_t=3), "repeats of a Repeater"),
        (DiverseMBestSearcher(), DiversePromotionScheduler(max_t=3, mode="max"), "scheduler has mode='max'"),
    ],
)
def test_an_unsupported_combination_is_rejected(run_tune, search_algorithm, scheduler, message):
    with pytest.raises(ValueError, match=message):
        run_tune(train_function, search_alg=search_algorithm, scheduler=scheduler, num_samples=4, **OBJECTIVE)


def test_a_time_attr_that_is_never_reported_stops_the_run(ray_instance, tmp_path):
    scheduler = DiversePromotionScheduler(max_t=MAX_T, time_attr="epochs")
    with pytest.raises(
        tune.TuneError, match=r"time_attr='epochs', but the trainable reports no such number.*epoch,"
    ):
        build_tuner(train_function, tmp_path, DiverseMBestSearcher(), scheduler).fit()
