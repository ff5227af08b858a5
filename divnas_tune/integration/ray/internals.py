"""All uses of Ray's private API. The tests run on the oldest supported Ray and on the newest.

Tune passes a searcher nothing when `config` is empty, and asks it for a trial before it calls any scheduler hook.
The experiment's settings are therefore read from the `tune.run` frame on the call stack. From then on, a callback
is notified of the trials.
"""

import copy
import inspect
import json
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import ray
from pyarrow.fs import FileSystem, FileType
from ray import tune
from ray.exceptions import RayError
from ray.tune.callback import Callback, CallbackList
from ray.tune.experiment import Trial
from ray.tune.logger import JsonLoggerCallback
from ray.tune.result import EXPR_RESULT_FILE
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import Repeater, Searcher, SearchGenerator
from ray.tune.search.sample import Categorical
from ray.tune.stopper import CombinedStopper, Stopper, TimeoutStopper
from ray.tune.trainable import FunctionTrainable
from ray.tune.utils import flatten_dict, merge_dicts
from ray.tune.utils.util import SafeFallbackEncoder

from divnas_tune.integration.ray.steps import StepCounter
from divnas_tune.utils.files import read_file

LOOPBACK_OPTIONS = {"_node_ip_address": "127.0.0.1"}
"""The keywords that make `ray.init` use the loopback interface."""
_FUNCTION_PLACEHOLDER = "__fn_ph"
"""The first item of the pair that replaces a `sample_from` in Tune's copy of the config."""
_OBJECT_PLACEHOLDER = "__ref_ph"
"""The first item of the pair that replaces any other object."""
_CONTROLLER_ATTRIBUTES = ("_callbacks", "_placeholder_resolvers", "_reuse_actors", "_set_trial_status")
_WORKER_QUERY_TIMEOUT_SECONDS = 5

type CallSite = list[tuple[str, int]]
"""The file and the line of each frame of a call stack."""


class RayCompatibilityError(RuntimeError):
    """The installed release of Ray lacks a private name that this module uses."""


@dataclass(frozen=True)
class ExperimentSpec:
    """The settings that the user gave Tune."""

    config: dict[str, Any]
    metric: str | None
    mode: str | None
    scheduler: TrialScheduler
    trainable: Any
    num_samples: int
    remaining_seconds: float | None
    """The unused part of `time_budget_s` when the run starts."""
    is_resuming: bool
    should_rerun_errors: bool
    repeater: Repeater | None
    has_repeat_indices: bool
    """False if a `Repeater` has `set_index=False`, so that the repeats of a config are indistinguishable."""
    resources: Any
    """The request of each trial: a dict, a `PlacementGroupFactory`, or a function from the config to either."""
    filesystem: FileSystem
    directory: str
    is_verbose: bool

    @property
    def repeat_count(self) -> int:
        """The number of trials that run each suggested config."""
        return self.repeater.repeat if self.repeater else 1

    @property
    def gpu_share(self) -> float:
        """The GPUs that each trial requests, or 0 if a function of its config decides."""
        return _get_gpu_share(self.resources)

    def compute_gpu_share(self, config: Mapping[str, Any]) -> float:
        """Return the GPUs that a trial with `config` requests, or 0 if that depends on a value that it lacks."""
        if not callable(self.resources) or isinstance(self.resources, tune.PlacementGroupFactory):
            return self.gpu_share
        try:
            return _get_gpu_share(self.resources(dict(config)))
        except KeyError:
            return 0


class StorageLocation(NamedTuple):
    """A `directory` on a pyarrow `filesystem`."""

    filesystem: FileSystem
    directory: str


class _FilteringCallbackList(CallbackList):
    """The `callbacks` of a run. They get a report only after `filter_report`, which may modify it, returns True."""

    def __init__(self, callbacks: list[Callback], filter_report: Callable[[Trial, dict], bool]) -> None:
        super().__init__(callbacks)
        self._filter_report = filter_report

    def on_trial_result(self, **info: Any) -> None:  # type: ignore[override]
        if self._filter_report(info["trial"], info["result"]):
            super().on_trial_result(**info)


def _download_missing_log(logger: JsonLoggerCallback, file_name: str, trial: Trial) -> None:
    if not Path(cast(str, trial.local_path), file_name).exists():
        JsonLoggerCallback._restore_from_remote(logger, file_name, trial)


class TuneControllerProxy:
    """Reads and modifies a running experiment through Tune's private `controller`.

    `run_locals` holds the local variables of the experiment's `tune.run` call.
    """

    def __init__(self, run_locals: dict[str, Any], controller: Any) -> None:
        self._controller = controller
        self._search_generator = controller.search_alg
        self._resolvers = run_locals["placeholder_resolvers"]
        for name in _CONTROLLER_ATTRIBUTES:
            getattr(controller, name)  # Assigning to an attribute that Ray has removed would raise no error.
        self._tune_experiment = (
            self._search_generator.get_state()["experiment"] or run_locals["experiments"][0]
        )
        self._trials_by_id: dict[str, Trial] = {}
        self._trainable_class: Any = None
        self.experiment = self._read_experiment_spec(run_locals)

    @classmethod
    def find_on_stack(cls, cached_proxy: TuneControllerProxy | None = None) -> TuneControllerProxy | None:
        """Return a proxy for the calling experiment, `cached_proxy` if it matches, or None outside Tune."""
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        tune_modules = (tune.run.__module__, SearchGenerator.__module__)
        if not any(frame.f_globals.get("__name__") in tune_modules for frame in frames):
            return None
        with _wrap_private_api_errors():
            depth_by_code = {frame.f_code: depth for depth, frame in enumerate(frames)}
            run_depth = depth_by_code[inspect.unwrap(tune.run).__code__]
            controller = frames[run_depth - 1].f_locals["self"]
            if cached_proxy and cached_proxy._controller is controller:
                return cached_proxy
            return cls(frames[run_depth].f_locals, controller)

    @property
    def trials(self) -> list[Trial]:
        """All trials of the experiment."""
        return self._controller.get_trials()

    @property
    def is_reusing_actors(self) -> bool:
        """Whether consecutive trials run in the same worker process."""
        return self._controller._reuse_actors

    @property
    def is_search_finished(self) -> bool:
        """Whether Tune asks for no more trials, because the searcher or a stopper has ended the search."""
        return self._search_generator.is_finished()

    def get_trial(self, trial_id: str) -> Trial:
        """Return the trial `trial_id`, or raise KeyError."""
        return self._index_trials()[trial_id]

    def get_trial_group(self, trial_id: str) -> list[Trial] | None:
        """Return the trial suggested as `trial_id`, or its repeats so far. None if Tune lacks any of them."""
        trials_by_id = self._index_trials()
        member_ids = [trial_id]
        if self.experiment.repeater:
            with _wrap_private_api_errors():
                group = self.experiment.repeater._trial_id_to_group.get(trial_id)
                member_ids = list(group._trials) if group else []
        if not member_ids or any(member_id not in trials_by_id for member_id in member_ids):
            return None
        return [trials_by_id[member_id] for member_id in member_ids]

    def add_callback(self, callback: Callback) -> None:
        """Append `callback` to the experiment's callbacks."""
        self._controller._callbacks = CallbackList([*self._controller._callbacks, callback])

    def filter_reports(self, filter_report: Callable[[Trial, dict], bool]) -> None:
        """Call `filter_report` with each trial and its report before the callbacks, and skip them if it is False."""
        self._controller._callbacks = _FilteringCallbackList(list(self._controller._callbacks), filter_report)

    def replace_console_column(self, old_name: str, new_names: Iterable[str]) -> None:
        """Show the config keys `new_names` instead of `old_name` in the console's table of trials."""
        for callback in self._controller._callbacks:
            if (names := getattr(callback, "_inferred_params", None)) is not None:
                names[:] = [name for name in dict.fromkeys([*names, *new_names]) if name != old_name]

    def keep_local_logs(self) -> None:
        """Keep Tune's loggers from replacing a resumed trial's log by the older copy in the storage."""
        for callback in self._controller._callbacks:
            if type(callback) is JsonLoggerCallback:
                callback._restore_from_remote = partial(_download_missing_log, callback)  # type: ignore[method-assign]

    def has_function_trainable(self, trial: Trial) -> bool:
        """Return whether `trial` runs a function, rather than a subclass of `Trainable`."""
        return issubclass(self._get_trainable_class(trial), FunctionTrainable)

    def can_save_trial(self, trial: Trial) -> bool:
        """Return whether Tune can save and restore `trial`. A class that lacks either method raises an error."""
        trainable_class = self._get_trainable_class(trial)
        return all(
            getattr(trainable_class, name) is not getattr(tune.Trainable, name)
            for name in ("save_checkpoint", "load_checkpoint")
        )

    def find_checkpoint(self, path: str) -> tune.Checkpoint | None:
        """Return the checkpoint at `path` in the experiment's storage, or None if it has been deleted."""
        filesystem = self.experiment.filesystem
        return (
            None
            if filesystem.get_file_info(path).type == FileType.NotFound
            else tune.Checkpoint(path, filesystem)
        )

    def add_trial(self, trial_id: str, suggestion: dict[str, Any]) -> None:
        """Add a pending trial, as if the searcher had just returned `suggestion` for `trial_id`."""
        from ray.tune.experiment.config_parser import _create_trial_from_spec

        spec = copy.deepcopy(self._tune_experiment.spec)
        spec["config"] = merge_dicts(spec["config"], copy.deepcopy(suggestion))
        trial = _create_trial_from_spec(
            spec, self._search_generator._parser, evaluated_params=flatten_dict(suggestion), trial_id=trial_id
        )
        trial.init_local_path()
        self._controller.add_trial(trial)

    def pause_without_checkpoint(self, trial: Trial) -> None:
        """Pause `trial` now. After the decision `PAUSE`, Tune would save it first."""
        self._controller.pause_trial(trial, should_checkpoint=False)

    def notify_trial_complete(self, trial: Trial) -> None:
        """Tell the callbacks that `trial` has ended, so that the loggers finish its files."""
        self._controller._callbacks.on_trial_complete(
            iteration=self._controller._iteration, trials=self.trials, trial=trial
        )

    def mark_trial_changed(self, trial: Trial) -> None:
        """Have Tune's next snapshot include the changes to `trial`."""
        trial.run_metadata.invalidate_cache()
        self._controller._mark_trial_to_checkpoint(trial)

    def enable_actor_reuse(self) -> None:
        """Act as if the run had `reuse_actors=True`."""
        self._controller._reuse_actors = True

    def remove_sample_limit(self) -> None:
        """Let the searcher end the run. It respects `num_samples`, but unlike Tune does not count retries."""
        changes = {"total_samples": sys.maxsize, "finished": False, "experiment": self._tune_experiment}
        self._search_generator.set_state({**self._search_generator.get_state(), **changes})

    def stop_requesting_trials(self) -> None:
        """Make Tune ask the searcher for no more configs."""
        self._search_generator.set_finished()

    def set_trial_status(self, trial: Trial, status: str) -> None:
        """Give `trial` the `status` silently. `stop_trial` would notify loggers that never saw the trial start."""
        self._controller._set_trial_status(trial, status)
        self.mark_trial_changed(trial)

    def disable_config_resolution(self, searched_paths: list[tuple]) -> None:
        """Stop Tune from resolving placeholders at `searched_paths` of the config, or merging a grid into them."""
        self._controller._placeholder_resolvers = {
            resolver_path: resolvers
            for resolver_path, resolvers in self._resolvers.items()
            if not any(resolver_path[: len(path)] == path for path in searched_paths)
        }
        for *parent_keys, key in searched_paths:
            parent = self._tune_experiment.spec["config"]
            for parent_key in parent_keys:
                parent = parent.get(parent_key, {})
            if isinstance(parent.get(key), dict) and "grid_search" in parent[key]:
                parent[key] = tune.choice(parent[key]["grid_search"])

    def _index_trials(self) -> dict[str, Trial]:
        if len(self._trials_by_id) != len(self.trials):
            self._trials_by_id = {trial.trial_id: trial for trial in self.trials}
        return self._trials_by_id

    def _get_trainable_class(self, trial: Trial) -> Any:
        if self._trainable_class is None:  # Tune unpickles the class at each call.
            self._trainable_class = trial.get_trainable_cls()
        return self._trainable_class

    def _read_experiment_spec(self, run_locals: dict[str, Any]) -> ExperimentSpec:
        requested_experiment = run_locals["experiments"][0]
        trainable = run_locals["run_or_experiment"]
        resume_config = run_locals["resume_config"]
        repeater = _find_repeater(self._search_generator.searcher)
        config = run_locals["config"] or self._tune_experiment.spec["config"]
        is_resuming = resume_config is not None
        return ExperimentSpec(
            config=_resolve_placeholders(config, self._collect_replaced_objects()),
            metric=run_locals["metric"],
            mode=run_locals["mode"],
            scheduler=self._controller.scheduler_alg,
            trainable=trainable,
            num_samples=requested_experiment.public_spec["num_samples"],
            remaining_seconds=min(_list_timeouts(self._controller._stopper), default=None),
            is_resuming=is_resuming,
            should_rerun_errors=is_resuming and resume_config.errored != resume_config.ResumeType.SKIP,
            repeater=repeater,
            has_repeat_indices=repeater is None or repeater._set_index,
            resources=requested_experiment.spec["resources_per_trial"]
            or getattr(trainable, "_resources", None),
            filesystem=requested_experiment.storage.storage_filesystem,
            directory=self._controller.experiment_path,
            is_verbose=run_locals["verbose"] != 0 and getattr(run_locals["verbose"], "value", 1) != 0,
        )

    def _collect_replaced_objects(self) -> dict[tuple, Any]:
        """Return the object that each placeholder in the config replaced."""
        replaced_objects = {}
        for resolvers in self._resolvers.values():
            for resolver in resolvers:
                placeholder = resolver.get_placeholder()
                is_function = placeholder[0] == _FUNCTION_PLACEHOLDER
                replaced_objects[placeholder] = resolver._fn if is_function else resolver.resolve()
        return replaced_objects


def read_time_settings(scheduler: TrialScheduler | None) -> StepCounter:
    """Return a counter with the `time_attr` and the `max_t` of one of Ray's schedulers, as far as it has them."""
    scheduler = getattr(scheduler, "_base_scheduler", scheduler)
    max_t = getattr(scheduler, "_max_t", None) or getattr(scheduler, "_max_t_attr", None)
    return StepCounter(getattr(scheduler, "_time_attr", None), max_t)


def get_saved_checkpoint(trial: Trial) -> Any:
    """Return the last checkpoint that `trial` itself saved, as an object with `checkpoint` and `metrics`, or None."""
    return _get_checkpoint_manager(trial).latest_checkpoint_result


def set_restore_checkpoint(
    trial: Trial, checkpoint: tune.Checkpoint | None, metrics: Mapping[str, Any] | None = None
) -> None:
    """Have `trial` start from `checkpoint` and its `metrics`, or if it is None as it first did. No file is deleted."""
    _get_checkpoint_manager(trial)._latest_checkpoint_result = None
    if checkpoint:
        trial._restore_checkpoint_result = _build_training_result(checkpoint, metrics or {})


def register_checkpoint(trial: Trial, checkpoint: tune.Checkpoint, metrics: Mapping[str, Any]) -> None:
    """Make `checkpoint`, with its `metrics`, the last one that `trial` has saved."""
    trial.on_checkpoint(_build_training_result(checkpoint, metrics))
    index = checkpoint.path.rpartition("checkpoint_")[2]
    if index.isdecimal() and trial.storage:  # The next checkpoint must not overwrite this one.
        trial.storage.current_checkpoint_index = int(index)


def set_checkpoint_at_end(trial: Trial, is_enabled: bool) -> None:
    """Set whether Tune saves the class trainable of `trial` when it ends."""
    _get_checkpoint_manager(trial).checkpoint_config.checkpoint_at_end = is_enabled


def append_result(trial: Trial, result: dict[str, Any]) -> None:
    """Make `result` the last report of `trial`, which is not running, and append it to the trial's JSON log."""
    trial.update_last_result(result)
    trial.init_local_path()
    log_path = Path(trial.local_path or "", EXPR_RESULT_FILE)
    stored_path = f"{trial.path}/{EXPR_RESULT_FILE}"
    filesystem = trial.storage.storage_filesystem  # type: ignore[union-attr]
    if not log_path.exists() and filesystem.get_file_info(stored_path).is_file:
        log_path.write_bytes(read_file(filesystem, stored_path))
    with log_path.open("a") as file:
        file.write(json.dumps({**result, "trial_id": trial.trial_id}, cls=SafeFallbackEncoder) + "\n")


def observe_checkpoint_reads(trial: Trial) -> None:
    """Have the worker of `trial`, whose function is about to start, note a call to `tune.get_checkpoint`."""

    def observe_session(trainable: Any) -> None:  # A nested function is pickled by value.
        from ray.train._internal.session import get_session

        def read_attribute(session: Any, name: str) -> Any:
            if name == "loaded_checkpoint":
                session.has_read_checkpoint = True
            return object.__getattribute__(session, name)

        session: Any = get_session()
        if not hasattr(session, "has_read_checkpoint"):
            session.__class__ = type(
                "ObservedSession", (type(session),), {"__getattribute__": read_attribute}
            )
        session.has_read_checkpoint = False

    trial.temporary_state.ray_actor.execute.remote(observe_session)  # type: ignore[union-attr]


def has_read_checkpoint(trial: Trial) -> bool | None:
    """Return whether the function of `trial` has asked for its checkpoint, or None if its worker cannot say."""

    def read_flag(trainable: Any) -> bool | None:
        from ray.train._internal.session import get_session

        return getattr(get_session(), "has_read_checkpoint", None)

    return _query_worker(trial, read_flag)


def read_call_site(trial: Trial) -> CallSite | None:
    """Return where the function of `trial` waits in its current report, or None if its worker cannot say."""

    def read_stack(trainable: Any) -> list[tuple[str, int]]:
        from ray.train._internal.session import get_session

        frame = sys._current_frames().get(get_session().training_thread.ident)  # type: ignore[union-attr, arg-type]
        reporting_modules = ("queue", "threading", get_session.__module__)
        return [
            (frame.f_code.co_filename, line_number)
            for frame, line_number in (traceback.walk_stack(frame) if frame else ())
            if frame.f_globals.get("__name__") not in reporting_modules
        ]

    return _query_worker(trial, read_stack)


def get_experiment_storage() -> StorageLocation:
    """Return the experiment's storage directory. This works only inside a trial."""
    storage = tune.get_context().get_storage()
    return StorageLocation(storage.storage_filesystem, storage.experiment_fs_path)


@contextmanager
def reload_loopback_settings() -> Iterator[None]:
    """Temporarily apply the settings that Ray may already have cached from the environment.

    These are the switch for multi-node clusters, which is turned off, and the authentication token.
    """
    from ray._private import ray_constants

    def clear_token_cache() -> None:
        ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]

    was_cluster_enabled = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    clear_token_cache()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_cluster_enabled
        clear_token_cache()


@contextmanager
def _wrap_private_api_errors() -> Iterator[None]:
    try:
        yield
    except (LookupError, AttributeError, TypeError) as error:
        raise RayCompatibilityError(
            f"Ray {ray.__version__} has changed its private API ({error!r})"
        ) from error


def _query_worker[T](trial: Trial, function: Callable[[Any], T]) -> T | None:
    """Return the result of `function` in the worker of `trial`, which is idle between reports, or None."""
    actor = trial.temporary_state.ray_actor
    if actor is None:
        return None
    try:
        return cast("T", ray.get(actor.execute.remote(function), timeout=_WORKER_QUERY_TIMEOUT_SECONDS))
    except RayError:
        return None


def _get_checkpoint_manager(trial: Trial) -> Any:
    return trial.run_metadata.checkpoint_manager


def _build_training_result(checkpoint: tune.Checkpoint, metrics: Mapping[str, Any]) -> Any:
    from ray.train._internal.session import _TrainingResult

    return _TrainingResult(checkpoint, dict(metrics))


def _get_gpu_share(resources: Any) -> float:
    amounts = getattr(resources, "required_resources", resources)
    if not isinstance(amounts, dict):
        return 0
    return amounts.get("gpu") or amounts.get("GPU") or 0


def _find_repeater(searcher: Searcher | None) -> Repeater | None:
    """Return the `Repeater` among `searcher` and the searchers that it wraps, if there is any."""
    while searcher is not None and not isinstance(searcher, Repeater):
        searcher = getattr(searcher, "searcher", None)
    return searcher


def _resolve_placeholders(node: Any, replaced_objects: dict[tuple, Any]) -> Any:
    """Return the config `node` with each of Tune's placeholders looked up in `replaced_objects`."""
    if type(node) is tuple and node[:1] in ((_FUNCTION_PLACEHOLDER,), (_OBJECT_PLACEHOLDER,)):
        if node not in replaced_objects:
            raise ValueError(
                "the restored config holds objects that Tune did not save; pass param_space again"
            )
        return replaced_objects[node]
    if isinstance(node, dict):
        return {key: _resolve_placeholders(child, replaced_objects) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_resolve_placeholders(child, replaced_objects) for child in node)
    if isinstance(node, Categorical):
        node = copy.copy(node)
        node.categories = _resolve_placeholders(node.categories, replaced_objects)
    return node


def _list_timeouts(stopper: Stopper) -> list[float]:
    """Return the seconds of each timeout in `stopper`. In a resumed run, these are the remaining seconds."""
    if isinstance(stopper, CombinedStopper):
        return [seconds for inner_stopper in stopper._stoppers for seconds in _list_timeouts(inner_stopper)]
    if isinstance(stopper, TimeoutStopper):
        return [stopper._budget]
    return []
