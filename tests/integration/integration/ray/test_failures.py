"""A failure of storage, of a node or of Ray is never recorded as a config's result."""

import errno
import os
import signal
import sys
from collections import Counter

import pytest
from ray import tune

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, Search
from divnas_tune.core.storage import serialization
from divnas_tune.integration.ray.error_classification import FailureKind, InfrastructureError, read_failure
from search_spaces import PNASSpace
from tests.helpers import compute_score, run_python

OBJECTIVE = {"metric": "accuracy", "mode": "max"}
AMBIGUOUS_ERROR_NAMES = ["pipe", "subclass", "chained", "group"]
KILL_RAYLET_PROGRAM = """
import sys, time, psutil
from ray import tune
from divnas_tune import DiverseMBestSearcher, local_ray

class KillRayletCallback(tune.Callback):
    def on_trial_complete(self, iteration, trials, **info):
        if sum(trial.is_finished() for trial in trials) == 2:
            next(child for child in psutil.Process().children(recursive=True) if child.name() == "raylet").kill()

def train(config):
    time.sleep(0.1)
    return {"accuracy": 1}

with local_ray(num_cpus=1, object_store_memory=100 * 2**20):
    try:
        tune.run(
            train, search_alg=DiverseMBestSearcher(metric="accuracy", mode="max"), num_samples=500,
            reuse_actors=True, storage_path=sys.argv[1], name="run", callbacks=[KillRayletCallback()],
        )
    except RuntimeError as error:
        print(error)
"""


class StoreUnavailableError(ConnectionError):
    pass


def raise_configured_error(config):
    match config["error"]:
        case "plain":
            raise Exception("the kernel is unavailable\nfor this head size")
        case "pipe":
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")
        case "subclass":
            raise StoreUnavailableError("no answer")
        case "chained":
            raise RuntimeError("the upload failed") from ConnectionResetError(errno.ECONNRESET, "Reset")
        case "group":
            raise ExceptionGroup("two errors", [KeyError("x"), PermissionError(errno.EACCES, "Denied")])
    return {"accuracy": 1}


@pytest.fixture(scope="module")
def failures(ray_instance, tmp_path_factory):
    """The `Failure` of a real trial for each error of `raise_configured_error`."""
    analysis = tune.run(
        raise_configured_error,
        config={"error": tune.grid_search(["plain", *AMBIGUOUS_ERROR_NAMES])},
        storage_path=str(tmp_path_factory.mktemp("errors")),
        raise_on_failed_trial=False,
        verbose=0,
    )
    return {trial.config["error"]: read_failure(trial) for trial in analysis.trials}


@pytest.mark.oldest_ray
@pytest.mark.parametrize("error_name", AMBIGUOUS_ERROR_NAMES)
def test_a_trial_error_is_classified_by_its_type_and_chain(failures, error_name):
    assert failures[error_name].kind is FailureKind.AMBIGUOUS


@pytest.mark.oldest_ray
def test_a_plain_exception_is_attributed_to_the_config(failures):
    assert failures["plain"].kind is None
    assert failures["plain"].message == "Exception: the kernel is unavailable for this head size"


def test_a_broken_pipe_in_a_single_config_fails_only_that_config(run_tune):
    searcher = DiverseMBestSearcher(**OBJECTIVE)
    config = {"error": tune.choice(["pipe", None])}
    run_tune(
        raise_configured_error, config=config, search_alg=searcher, num_samples=2, raise_on_failed_trial=False
    )
    failure_kinds = {result.error: result.failure_kind for result in searcher.search.results}
    assert failure_kinds == {None: None, "BrokenPipeError: [Errno 32] Broken pipe": "ambiguous"}


def test_a_full_disk_stops_the_run_and_a_resume_retries_the_affected_jobs(run_tune, tmp_path):
    full_disk_marker = tmp_path / "the disk is full"
    full_disk_marker.touch()

    def train(config):
        if config["full"] and full_disk_marker.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return {"accuracy": compute_score(config["cell"])}

    def run_or_resume():
        searcher = DiverseMBestSearcher()
        run_tune(
            train,
            search_alg=searcher,
            scheduler=DiversePromotionScheduler(steps=(1, 2)),
            num_samples=4,
            max_concurrent_trials=1,
            resume="AUTO",
            raise_on_failed_trial=False,
            **OBJECTIVE,
        )
        return searcher

    with pytest.raises(InfrastructureError, match="No space left on device"):
        run_or_resume()
    assert all(result.ok for result in Search.load(tmp_path / "run").results)
    full_disk_marker.unlink()
    searcher = run_or_resume()
    assert [result.error for result in searcher.results] == [None] * 4
    assert searcher.best.steps == 2


def test_a_journal_write_error_stops_the_run_and_fails_no_trial(run_tune, monkeypatch, tmp_path):
    append_record = serialization.append_record
    status_counts = Counter()

    def fail_at_third_result(path, record):
        if record["event"] == "result" and record["job"] == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append_record(path, record)

    class StatusCounter(tune.Callback):
        def on_experiment_end(self, trials, **info):
            status_counts.update(trial.status for trial in trials)

    monkeypatch.setattr(serialization, "append_record", fail_at_third_result)
    options = {"num_samples": 9, "max_concurrent_trials": 1, "callbacks": [StatusCounter()], **OBJECTIVE}
    with pytest.raises(OSError, match="No space left"):
        run_tune(lambda config: {"accuracy": 1}, search_alg=DiverseMBestSearcher(), **options)
    assert status_counts == {"TERMINATED": 3}
    assert [result.ok for result in Search.load(tmp_path / "run").results] == [True, True]


@pytest.mark.oldest_ray
def test_a_killed_worker_and_infrastructure_failures_in_an_old_journal_are_retried(run_tune, tmp_path):
    old_search = Search(PNASSpace(), steps=1)
    for error in [
        "OSError: [Errno 28] No space left on device",
        "The actor is dead because its worker process has died. Worker exit type: SYSTEM_ERROR",
        "ValueError: invalid cell",
    ]:
        old_search.tell(old_search.ask(), None, error=error)
    old_search.save(tmp_path / "journal")
    marker_path = tmp_path / "killed"

    def kill_first_worker(config):
        if not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"accuracy": 1}

    searcher = DiverseMBestSearcher(journal=tmp_path / "journal", **OBJECTIVE)
    run_tune(
        kill_first_worker,
        search_alg=searcher,
        num_samples=3,
        max_concurrent_trials=1,
        raise_on_failed_trial=False,
    )
    assert [result.error for result in searcher.results] == ["ValueError: invalid cell", None, None]
    assert {result.cell for result in searcher.results} == {job.cell for job in old_search.jobs}


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the raylet by its process name")
def test_the_run_ends_when_the_raylet_of_the_driver_dies(tmp_path):
    health_check_variables = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}
    output = run_python(KILL_RAYLET_PROGRAM, tmp_path, env=os.environ | health_check_variables, timeout=200)
    assert "Ray has died on this machine" in output
    assert {result.error for result in Search.load(tmp_path / "run").results} == {None}
