"""Tune's resume after interruptions at random times. See Ray issues 14814 and 30861."""

import inspect
import random
import shutil
import signal
import subprocess
import sys
import time
import zlib
from collections import Counter
from pathlib import Path

import pytest
import ray
from pyarrow.fs import FileSystem
from ray import tune

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, Search, StateError
from search_spaces import PNASSpace
from tests.helpers import compute_score, describe_jobs, run_searcher_without_ray, wait_until

OBJECTIVE = {"metric": "accuracy", "mode": "max"}


def run_or_resume(directory, api, trial_count, storage_path, callbacks=None):
    """Run an experiment with `api`, "run" or "tuner". Each trial appends a line to "started" in `directory`."""

    def train(config):
        with open(f"{directory}/started", "a") as file:
            file.write(f"{config['cell']} {config['steps']}\n")
        time.sleep(0.1)
        return {"accuracy": zlib.crc32(config["cell"].encode()) / 2**32}

    options = {
        "search_alg": DiverseMBestSearcher(),
        "scheduler": DiversePromotionScheduler(steps=(1, 2)),
        "metric": "accuracy",
        "mode": "max",
        "num_samples": trial_count,
        "reuse_actors": True,
        "max_concurrent_trials": 2,
    }
    if api == "run":
        tune.run(
            train,
            storage_path=storage_path,
            name="run",
            resume="AUTO",
            callbacks=callbacks,
            verbose=0,
            **options,
        )
    elif tune.Tuner.can_restore(f"{storage_path}/run"):
        tune.Tuner.restore(f"{storage_path}/run", train).fit()
    else:
        run_config = tune.RunConfig(storage_path=storage_path, name="run", verbose=0)
        tune.Tuner(train, tune_config=tune.TuneConfig(**options), run_config=run_config).fit()


DRIVER_PROGRAM = f"""
import sys, time, zlib
import ray
from ray import tune
from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler

{inspect.getsource(run_or_resume)}
address, directory, api, trial_count, storage_path = sys.argv[1:]
ray.init(address=address, _node_ip_address="127.0.0.1")
run_or_resume(directory, api, int(trial_count), storage_path)
"""


class Experiment:
    """Calls `run_or_resume` in this process or in a new driver, and checks that no finished job runs again."""

    def __init__(self, directory, trial_count, api="run", storage_path=None):
        self.directory = directory
        self.trial_count = trial_count
        self.storage_path = storage_path or str(directory)
        self.arguments = (str(directory), api, trial_count, self.storage_path)
        self.start_counts_at_finish = {}
        """For each job that had finished at an interruption, how often it had started by then."""

    def load_search(self):
        filesystem, path = FileSystem.from_uri(self.storage_path)
        with filesystem.open_input_stream(f"{path}/run/search.jsonl") as file:
            (self.directory / "copy").write_bytes(file.readall())
        return Search.load(self.directory / "copy")

    def count_starts(self):
        path = self.directory / "started"
        return Counter(path.read_text().splitlines() if path.exists() else [])

    def start_driver(self):
        address = ray.get_runtime_context().gcs_address
        command = [sys.executable, "-c", DRIVER_PROGRAM, address, *map(str, self.arguments)]
        with (self.directory / "log").open("w") as log_file:
            return subprocess.Popen(command, stdout=log_file, stderr=log_file)

    def interrupt_driver(self, start_count, signal_number, delay=0.0):
        """Start a driver, and send it `signal_number` `delay` seconds after `start_count` more trials start."""
        target_count = self.count_starts().total() + start_count
        process = self.start_driver()
        try:
            wait_until(lambda: self.count_starts().total() >= target_count or process.poll() is not None)
            time.sleep(delay)
            process.send_signal(signal_number)
            process.wait(120)
        finally:
            process.kill()
        self.record_finished_jobs()

    def interrupt_in_process(self, start_count):
        """Run in this process, and raise SIGINT when `start_count` more trials have started."""
        started_trials = []

        class InterruptCallback(tune.Callback):
            def on_trial_start(self, iteration, trials, trial, **info):
                started_trials.append(trial)
                if len(started_trials) == start_count:
                    signal.raise_signal(signal.SIGINT)

        run_or_resume(*self.arguments, callbacks=[InterruptCallback()])
        self.record_finished_jobs()

    def record_finished_jobs(self):
        start_counts = self.count_starts()
        for result in self.load_search().results:
            job_key = f"{result.cell} {result.steps}"
            self.start_counts_at_finish.setdefault(job_key, start_counts[job_key])

    def check_completed(self):
        search = self.load_search()
        start_counts = self.count_starts()
        assert len(set(describe_jobs(search.jobs))) == self.trial_count
        assert [result.ok for result in search.results] == [True] * self.trial_count
        assert len(start_counts) == self.trial_count
        assert search.best.steps == 2
        assert self.start_counts_at_finish
        assert {key: start_counts[key] for key in self.start_counts_at_finish} == self.start_counts_at_finish


@pytest.fixture(scope="module")
def bucket_uri():
    """The URI of a bucket on an S3 server on loopback."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "{}:{}".format(*server.get_host_and_port())
    uri = f"s3://runs?scheme=http&endpoint_override={endpoint}&region=us-east-1"
    filesystem, _ = FileSystem.from_uri(f"{uri}&allow_bucket_creation=true")
    filesystem.create_dir("runs")
    yield uri
    server.stop()


@pytest.mark.parametrize("api", ["run", "tuner"])
def test_no_finished_trial_is_lost_or_trained_again(ray_instance, tmp_path, monkeypatch, api):
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "1")
    experiment = Experiment(tmp_path, trial_count=24, api=api)
    rng = random.Random(api)
    for signal_number in [signal.SIGINT, signal.SIGKILL]:
        experiment.interrupt_driver(rng.randint(3, 8), signal_number, delay=rng.random() / 5)
    run_or_resume(*experiment.arguments)
    experiment.check_completed()


def test_a_resume_succeeds_with_stale_or_missing_snapshots(ray_instance, tmp_path, subtests):
    directory = tmp_path / "current"
    directory.mkdir()
    experiment = Experiment(directory, trial_count=12)
    for backup_name in ("earlier", "later"):
        experiment.interrupt_in_process(start_count=5)
        shutil.copytree(directory, tmp_path / backup_name)
    assert len(experiment.start_counts_at_finish) < experiment.trial_count
    for snapshot_pattern, is_stale in [
        ("experiment_state-*", True),
        ("search*-*", True),
        ("search*-*", False),
        ("*-*", False),
    ]:
        with subtests.test(snapshot_pattern=snapshot_pattern, is_stale=is_stale):
            shutil.rmtree(directory)
            shutil.copytree(tmp_path / "later", directory)
            for path in filter(Path.is_file, (directory / "run").glob(snapshot_pattern)):
                path.unlink()
            if is_stale:
                for path in (tmp_path / "earlier" / "run").glob(snapshot_pattern):
                    shutil.copy(path, directory / "run")
            run_or_resume(*experiment.arguments)
            experiment.check_completed()


def test_a_journal_in_cloud_storage_resumes_without_local_files(
    ray_instance, tmp_path, monkeypatch, bucket_uri
):
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "600")  # Tune's snapshots then contain no finished trial.
    experiment = Experiment(tmp_path, trial_count=10, storage_path=bucket_uri)
    experiment.interrupt_driver(7, signal.SIGKILL)
    assert len(experiment.start_counts_at_finish) >= 4
    shutil.rmtree(Path(ray._private.worker.global_worker.node.get_session_dir_path(), "artifacts"))
    assert experiment.start_driver().wait(300) == 0, (tmp_path / "log").read_text()[-3000:]
    experiment.check_completed()


def test_the_journal_argument_accepts_a_uri(bucket_uri):
    journal_uri = bucket_uri.replace("?", "/named.jsonl?")
    for max_trials in (3, 5):
        searcher = DiverseMBestSearcher(journal=journal_uri, max_trials=max_trials, **OBJECTIVE)
        new_configs = run_searcher_without_ray(
            searcher, lambda config: {"accuracy": compute_score(config["cell"])}
        )
    assert len(new_configs) == 2
    assert len(searcher.results) == 5


@pytest.mark.oldest_ray
def test_a_resume_accepts_a_new_num_samples_and_rejects_a_mismatch_without_restarting(run_tune, tmp_path):
    def resume_search(searcher, num_samples, **constants):
        config = {"x": tune.uniform(0, 1), "draw": tune.sample_from(lambda config: 1), "object": range(3)}
        return run_tune(
            lambda config: {"accuracy": config["x"] * config["draw"]},
            config=config | constants,
            search_alg=searcher,
            num_samples=num_samples,
            max_concurrent_trials=1,
            resume="AUTO",
            **OBJECTIVE,
        )

    resume_search(DiverseMBestSearcher(), 3)
    journal = tmp_path / "run" / "search.jsonl"
    valid_content = journal.read_bytes()
    with pytest.raises(StateError, match="another value of 'dropout'"):
        resume_search(DiverseMBestSearcher(), 3, dropout=0.5)
    for content, space, message in [
        (valid_content, PNASSpace(), "another space"),
        (b"?" + valid_content, None, "damaged"),
    ]:
        journal.write_bytes(content)
        with pytest.raises(StateError, match=message):
            resume_search(DiverseMBestSearcher(space), 3)
        assert journal.read_bytes() == content

    journal.unlink()  # Before 0.4.0, cloud storage held only Tune's snapshots.
    searcher = DiverseMBestSearcher()
    assert len(resume_search(searcher, 5).trials) == 5
    assert len(searcher.results) == 5
    assert len(Search.load(journal).results) == 5


@pytest.mark.parametrize("resume_mode", ["AUTO+ERRORED", "AUTO+RESTART_ERRORED"])
def test_a_failed_trial_gets_a_result_when_tune_reruns_errors(run_tune, resume_mode):
    def list_successful_values(is_fixed):
        def train(config):
            assert config["n"] or is_fixed
            return {"accuracy": -config["n"]}

        searcher = DiverseMBestSearcher(
            {"n": tune.randint(0, 2)}, points_to_evaluate=[{"n": 1}], **OBJECTIVE
        )  # The failure comes last, so that no actor has to be replaced.
        run_tune(
            train,
            search_alg=searcher,
            num_samples=2,
            resume=resume_mode,
            raise_on_failed_trial=False,
            max_concurrent_trials=1,
        )
        return [result.config["n"] for result in searcher.results if not result.error]

    assert list_successful_values(is_fixed=False) == [1]
    assert list_successful_values(is_fixed=True) == [1, 0]
