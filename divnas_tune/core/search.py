"""The ask/tell interface of the search, which the Ray and Optuna integrations wrap."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any, Unpack

from threadpoolctl import ThreadpoolController

from divnas_tune.core.history import History
from divnas_tune.core.jobs import Batch, Job, Report, Result
from divnas_tune.core.options import Options, SearchKeywords
from divnas_tune.core.policy import Policy
from divnas_tune.core.result_validation import build_report, build_result, check_step, unpack_values
from divnas_tune.core.scheduling.deadline import Deadline, check_durations
from divnas_tune.core.storage import event_records, header_record, serialization
from divnas_tune.core.storage.migrations import migrate_records
from divnas_tune.core.storage.serialization import Record, StateError
from divnas_tune.core.surrogates.predictors import Predictor
from divnas_tune.utils.files import is_remote, resolve_location
from divnas_tune.utils.validation import check_count
from search_spaces import Cell, ConfigSpace, Point, Space
from search_spaces.networks.layers import Cost

Value = float | Sequence[float | None] | None

MAX_INITIAL_FAILURES = 8
"""`ask` raises `SearchFailed` once this many trials have finished without any success."""
MUTABLE_OPTIONS = ("budget", "max_trials", "promotions", "delta", "p", "seed")
"""The options that `Search.change` accepts."""
_PACKAGE_DIRECTORY = os.path.join(Path(__file__).parents[1], "")
"""The directory of `divnas_tune`. A warning is attributed to the first stack frame outside it."""


class SearchFailed(RuntimeError):
    """The first several trials all failed, which indicates an error in the training code rather than in the cells."""


class ShortResultWarning(UserWarning):
    """A search ended without a successful full training, so its best result comes from a lower rung."""


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


def _limit_blas_threads() -> AbstractContextManager:
    """Return a context with one BLAS thread: the matrices are small, and the trials need the other cores."""
    return _get_threadpool_controller().limit(limits=1, user_api="blas")


class Search:
    """A multi-fidelity search of `space` with an ask/tell interface.

    It grows cells level by level, evaluates them with short trainings, and promotes a diverse set of the best ones
    to longer trainings. `options` are the fields of `Options`, which `docs/reference.md` describes.

        while not search.finished:
            job = search.ask()
            search.tell(job, train(job.cell, job.steps))
    """

    def __init__(self, space: Space, **options: Unpack[SearchKeywords]) -> None:
        if not isinstance(space, Space):
            raise TypeError(
                f"space must be a search_spaces.Space, such as PNASSpace() or ConfigSpace(dimensions), got {space!r}"
            )
        if options.get("max_steps") is not None and "steps" in options:
            raise ValueError(
                "give either steps, to fix the rungs, or max_steps, to let the search choose them"
            )
        validated_options = Options.from_keywords(options)
        max_trials = validated_options.max_trials
        if max_trials and max_trials < len(validated_options.steps) and not validated_options.max_steps:
            # A cell needs one trial per rung, so the lowest rungs are dropped.
            validated_options = replace(validated_options, steps=validated_options.steps[-max_trials:])
        self._initialize(space, validated_options)

    def _initialize(self, space: Space, options: Options) -> None:
        if isinstance(space, ConfigSpace) and options.predictor in ("lstm", "mlp"):
            raise ValueError(
                f"the {options.predictor} predictor reads cells only; use 'gp' with hyperparameters"
            )
        self.space = space
        self.notes: dict[int, dict[str, Any]] = {}
        """The metadata from `add_note`, by job id."""
        self._deadline = Deadline()
        self._set_state(
            options, History(options.steps, options.signs, options.continuation, bool(options.max_steps))
        )
        self._journal_path: Path | None = None
        self._missing_functions: list[str] = []

    def ask(self) -> Job | None:
        """Return the next job, or None if the search has finished or must wait for a running job.

        Raise `SearchFailed` if the first `MAX_INITIAL_FAILURES` trials all failed.
        """
        if self._missing_functions:
            reason = header_record.describe_missing_functions(self._missing_functions)
            raise StateError(f"this search was loaded for reading only: {reason}")
        self.raise_if_all_failed()
        with _limit_blas_threads():
            proposal = self._policy.propose_job()
        if proposal is None:
            return None
        self._start_job(proposal.job, proposal.batch)
        return proposal.job

    def report(self, job: Job, step: float, value: Value) -> bool:
        """Record the `value` of the running `job` after `step` steps, and return whether it should go on.

        `step` counts from the start of the cell's training, not from `job.resume_step`. After False, end the job
        and pass its last value to `tell`.
        """
        job = self._get_running_job(job)
        history = self._history
        report = build_report(step, self._complete_values(job, value), len(self.options.modes))
        self._check_step_range(report.step, job.resume_step)
        is_kept = history.is_report_kept(job.id, report.step)
        should_stop = report.step < job.steps and (
            job.id in history.stopped_job_ids or (is_kept and self._policy.should_stop(job, report))
        )
        if should_stop or is_kept:
            self._append_to_journal(event_records.serialize_report(job.id, report, should_stop))
        self._record_report(job.id, report, should_stop)
        return not should_stop

    def tell(
        self,
        job: Job,
        value: Value,
        *,
        step: float | None = None,
        checkpoint_step: int | None = None,
        is_final: bool = False,
        cost: float | None = None,
        error: str | None = None,
        seconds: float | None = None,
        reports: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        failure_kind: str | None = None,
        constraints: Mapping[str, float] | None = None,
    ) -> None:
        """Record the result of `job`.

        `value` is the objective value, or a sequence with one per objective. None, NaN, an infinity or an `error`
        message marks the job as failed.

        `step` is the step that the training reached. It defaults to `job.steps`, or to the last reported step if
        `report` returned False, if `is_final`, or if the search has one rung and another scheduler stops the jobs.
        `is_final` means that the training ended by itself, as by early stopping, and counts as a full training.
        `checkpoint_step` is the step from which the training can continue. It defaults to `step` with the option
        `continuation`, and to 0 without it.

        `cost` is measured in full trainings, and defaults to the steps trained, divided by those of the last rung.
        `seconds` is the job's duration, which `plan_time` relies on. `reports`, `checkpoint` and `failure_kind` are
        only stored.

        `constraints` maps names to measured values. A result with a value above 0 is infeasible: the search learns
        from it, but never promotes it or returns it as the best.
        """
        job = self._get_running_job(job)
        options = self.options
        curve = self._history.curves.get(job.id)
        has_own_rungs = options.has_own_rungs
        if step is None:
            has_ended_early = job.id in self._history.stopped_job_ids or is_final or not has_own_rungs
            step = curve[-1].step if curve and has_ended_early else job.steps
        step = check_step(step)
        self._check_step_range(step)
        if checkpoint_step is None:
            checkpoint_step = int(step) if options.continuation else 0
        if cost is None:
            full_steps = (
                options.steps[-1] if has_own_rungs else max(step, self._history.highest_step, job.steps)
            )
            cost = max(step - job.resume_step, 0) / full_steps
        result = self._build_result(
            job,
            value,
            cost=cost,
            steps=step,
            checkpoint_step=checkpoint_step,
            is_stopped=has_own_rungs and step < job.steps and not is_final,
            is_final=is_final,
            error=error,
            seconds=seconds,
            reports=reports,
            checkpoint=checkpoint,
            failure_kind=failure_kind,
            constraints=constraints,
        )
        self._append_to_journal(event_records.serialize_result(result))
        self._history.finish_job(result)

    def mark_failed(self, job: Job, error: str, failure_kind: str | None = None) -> None:
        """Replace the result of the finished `job` by a failure with the message `error` and `failure_kind`."""
        self._revise_result(job.id, str(error), failure_kind)

    def requeue(self, job: Job) -> None:
        """Discard the result of the finished `job`, which is then in `running` again."""
        self._revise_result(job.id, None, None)

    def get_curve(self, job: Job) -> tuple[Report, ...]:
        """Return the reports of `job` in ascending order of step. Reports less than 10% apart are thinned out."""
        return tuple(self._history.curves.get(job.id, ()))

    def request(self, cell: Cell | Point | str, *, promote: bool = False) -> None:
        """Queue `cell`, or the cell with that string, for the first rung, ahead of the cells that are sampled.

        With `promote`, it is trained in full whatever its short result, next after the search's own first choice.
        """
        parsed_cell = self.space.parse(str(cell))
        cell_string = str(parsed_cell)
        if not self.is_feasible(parsed_cell):
            raise ValueError(f"{cell_string} is outside the search's limits, so it cannot be trained")
        history = self._history
        is_known = cell_string in history.tried_cell_strings or cell_string in map(
            str, history.requested_cells
        )
        should_reserve = promote and cell_string not in history.reserved_cell_strings
        if should_reserve or not is_known:
            self._append_to_journal(event_records.serialize_request(cell_string, bool(promote)))
        if should_reserve:
            history.reserved_cell_strings.append(cell_string)
        if not is_known:
            history.requested_cells.append(parsed_cell)

    def is_feasible(self, cell: Cell | Point) -> bool:
        """Return whether `cell` meets the size limits and the `constraint` function."""
        return self._policy.sampler.constraints.is_feasible(cell)

    def add_result(self, cell: Cell | Point | str, value: Value, *, steps: int | None = None) -> bool:
        """Add the external result `value` of `cell` at the rung `steps`, by default the first rung.

        The result costs nothing, and the cell is not trained at that rung again. Return False, and change nothing,
        if the cell is infeasible or already has a job at that rung.
        """
        job = self._create_external_job(cell, steps, given=True)
        if job is None:
            return False
        self._build_result(job, value, cost=0.0)  # This validates `value` before any state changes.
        self._start_job(job)
        self.tell(job, value, cost=0.0)
        return True

    def claim_job(self, cell: Cell | Point | str, *, steps: int | None = None) -> Job | None:
        """Return the running job for a training of `cell` at the rung `steps` that started without `ask`.

        The job is created if necessary. Return None if the cell is infeasible or has a result at that rung.
        """
        new_job = self._create_external_job(cell, steps, given=False)
        if new_job is not None:
            self._start_job(new_job)
        rung = self._history.rungs[self.options.get_rung_index(steps)]
        job = rung.started_jobs.get(str(cell))
        return None if job is None else rung.running_jobs.get(job.id)

    def add_note(self, job: Job, **metadata: Any) -> None:
        """Store an integration's JSON-serializable `metadata` with `job`. It is merged into `notes[job.id]`."""
        self._append_to_journal(event_records.serialize_note(job.id, metadata))
        self.notes.setdefault(job.id, {}).update(metadata)

    def change(self, **options: Unpack[SearchKeywords]) -> None:
        """Update `options`, of which only `MUTABLE_OPTIONS` may differ. New limits count the jobs already run."""
        new_options = Options.from_keywords({**vars(self.options), **options})
        changes = {
            name: value for name, value in vars(new_options).items() if value != getattr(self.options, name)
        }
        for name, value in changes.items():
            if name not in MUTABLE_OPTIONS:
                raise ValueError(
                    f"this search has {name}={getattr(self.options, name)!r}, which cannot become "
                    f"{value!r}; only {', '.join(MUTABLE_OPTIONS)} can change"
                )
        if changes:
            self._append_to_journal(event_records.serialize_change(changes))
            self._set_state(new_options, self._history)

    def extend(self, max_trials: int | None) -> None:
        """Set the trial limit to `max_trials`, which counts the jobs already run. None removes the limit."""
        self.change(max_trials=max_trials)

    def plan_time(
        self, seconds: float | None, workers: int = 1, *, durations: Mapping[int, float] | None = None
    ) -> None:
        """Plan to finish within `seconds` from now with `workers` concurrent jobs. None removes the deadline.

        Call it before each `ask`. Durations are estimated from the `seconds` of the results, unless jobs are timed:
        `durations` then maps each rung's steps to the seconds that its jobs run, whatever their cell. A timed job must
        end at the deadline if it would pass it, and so must a full training that would leave under half its duration.
        """
        if seconds is not None and (not isinstance(seconds, Real) or math.isnan(seconds)):
            raise ValueError(f"seconds must be a number or None, got {seconds!r}")
        self._deadline.worker_count = check_count("workers", workers)
        self._deadline.fixed_durations = check_durations(durations, self.options.steps)
        self._deadline.remaining_seconds = math.inf if seconds is None else seconds
        self._deadline.record_job_starts(self._history)

    @property
    def finished(self) -> bool:
        """Whether no job is running and no further job will start."""
        return not self._history.running_count and not self._policy.has_next_job()

    @property
    def best(self) -> Result | None:
        """The best feasible result by the first objective, from the highest rung that has one."""
        return next(iter(self.front), None)

    @property
    def front(self) -> list[Result]:
        """The Pareto front of the highest rung that has a feasible result, best first by the first objective.

        It warns with `ShortResultWarning` if the search has finished and that rung is not the last.
        """
        failed_cell_strings = {
            string for string, result in self._history.last_results.items() if not result.ok
        }
        for rung in reversed(self._history.rungs):
            if front := rung.find_front(failed_cell_strings):
                break
        full_steps = self.options.steps[-1]
        if front and rung is not self._history.rungs[-1] and self.finished:
            warnings.warn(
                f"no training of {full_steps} steps succeeded, so the best result has only {front[0].steps} steps",
                ShortResultWarning,
                skip_file_prefixes=(_PACKAGE_DIRECTORY,),
            )
        return front

    @property
    def results(self) -> Sequence[Result]:
        """Every result, including failures, in the order of the calls to `tell`."""
        return tuple(self._history.results)

    @property
    def jobs(self) -> Sequence[Job]:
        """Every job, in the order in which they started."""
        return tuple(self._history.jobs)

    @property
    def events(self) -> Sequence[Job | Result]:
        """The jobs and the results, interleaved in chronological order."""
        return tuple(self._history.events)

    @property
    def running(self) -> Sequence[Job]:
        """The jobs that have started and have no result yet."""
        return tuple(job for rung in self._history.rungs for job in rung.running_jobs.values())

    @property
    def spent(self) -> float:
        """The total cost of all results, in full trainings."""
        return sum(result.cost for result in self._history.results)

    @property
    def planned(self) -> dict[int, int]:
        """The expected number of jobs at each rung by the end of the search, keyed by the rung's steps."""
        return dict(zip(self.options.steps, self._policy.count_planned_jobs(), strict=True))

    @property
    def trial_count(self) -> int:
        """The number of trials that count against `max_trials`: the jobs, or with `max_steps` their distinct cells.

        The results from `add_result` are excluded.
        """
        return self._policy.trial_count

    def raise_if_all_failed(self) -> None:
        """Raise `SearchFailed` if at least `MAX_INITIAL_FAILURES` trials have finished and no result is a success."""
        rungs = self._history.rungs
        finished_count = sum(len(rung.costs) for rung in rungs)
        if finished_count >= MAX_INITIAL_FAILURES and not any(rung.cells for rung in rungs):
            errors = [result.error for result in self._history.results if not result.job.given]
            raise SearchFailed(f"the first {len(errors)} trials all failed. The first error: {errors[0]}")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the search atomically to `path`, which may be a URI, as versioned JSON Lines."""
        serialization.write_records(path, self.to_records())

    def keep_journal(self, path: str | os.PathLike[str]) -> None:
        """Save the search to the local file `path` and append each later event, so that a crash loses nothing."""
        filesystem, local_path = resolve_location(path)
        if is_remote(filesystem):
            raise ValueError(f"cloud storage cannot append to {path}; call save after each result instead")
        self.save(local_path)
        self._journal_path = Path(local_path).absolute()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        space: Space | None = None,
        *,
        predictor: Predictor | None = None,
        constraint: Callable[[Any], bool] | None = None,
        known: Sequence[Callable[[Any], float] | None] | None = None,
    ) -> Search:
        """Return the search that is saved at `path`, ready to resume, or raise `StateError`.

        A file stores no code. Pass `space` if it is a `Pool` or user-defined, and `predictor`, `constraint` and
        `known` if the saved search had user-defined ones.
        """
        records = serialization.read_records(path)
        with serialization.wrap_load_errors(path):
            return cls.from_records(records, space, predictor, constraint, known)

    def to_records(self) -> list[Record]:
        """Return the search as JSON-serializable records: the header, the events, the notes and the requests."""
        header = header_record.build_header(self.space, self.options, self._missing_functions)
        return [header, *event_records.serialize_history(self._history, self.notes)]

    @classmethod
    def from_records(
        cls,
        records: list[Record],
        space: Space | None,
        predictor: Predictor | str | None = None,
        constraint: Callable[[Any], bool] | None = None,
        known: Sequence[Callable[[Any], float] | None] | None = None,
        network_costs: Callable[[Any], Sequence[Cost]] | None = None,
        *,
        read_only: bool = False,
    ) -> Search:
        """Rebuild a search from `records` of any format version.

        `space`, `predictor`, `constraint` and `known` are as for `load`, and `network_costs` as in `Options`. With
        `read_only`, functions that the search needs may be missing, and `ask` then raises `StateError`.
        """
        header, *events = migrate_records(records)
        space = header_record.restore_space(header, space)
        functions = {
            "predictor": predictor,
            "constraint": constraint,
            "known": known,
            "sized_by": space.get_size_function(),
            "network_costs": network_costs,
        }
        missing_functions = header_record.find_missing_functions(header, functions)
        # Users cannot pass `network_costs`, so a search that needs it always opens for reading.
        if missing_functions and not read_only and "network_costs" not in missing_functions:
            raise StateError(header_record.describe_missing_functions(missing_functions))
        # The constructor would drop rungs if `max_trials` was lowered after they were used.
        search = cls.__new__(cls)
        search._initialize(space, header_record.restore_options(header, functions))
        search._missing_functions = missing_functions
        for record in events:
            search._replay_record(record)
        for job in search.running:
            if (
                job.given
            ):  # The process was killed inside `add_result`, between the job record and its result.
                search._history.finish_job(search._build_result(job, None, cost=0.0))
        return search

    def _replay_record(self, record: Record) -> None:
        history = self._history
        match record["event"]:
            case "job" if record["id"] == len(history.jobs):
                job = event_records.deserialize_job(record, self.space)
                history.start_job(job, event_records.deserialize_batch(record, self.space))
            case "result":
                job = history.jobs[record["job"]]
                history.finish_job(event_records.deserialize_result(record, job, len(self.options.modes)))
            case "report":
                report = event_records.deserialize_report(record, len(self.options.modes))
                self._record_report(history.jobs[record["job"]].id, report, record.get("stop", False))
            case "revision":
                self._revise_result(record["job"], record["error"], record["failure_kind"])
            case "note":
                self.add_note(history.jobs[record["job"]], **record["facts"])
            case "change":
                self.change(**record["options"])
            case "request":
                cell = self.space.parse(record["cell"])
                if self.is_feasible(cell):
                    self.request(cell, promote=record["promote"])
            case _:
                raise ValueError(f"unexpected line {record}")

    def _set_state(self, options: Options, history: History) -> None:
        """Use `options` and `history` from now on, with a new policy for them."""
        with _limit_blas_threads():
            self._policy = Policy(self.space, options, history, self._deadline)
        self.options = options
        self._history = history

    def _check_step_range(self, step: float, resume_step: int = 0) -> None:
        """Raise `ValueError` unless `step` is after `resume_step` and within a full training."""
        if step <= resume_step:
            raise ValueError(
                f"step counts the whole training, so it must exceed job.resume_step={resume_step}, got {step}"
            )
        if self.options.has_own_rungs and step > self.options.steps[-1]:
            raise ValueError(f"step={step} is beyond a full training of {self.options.steps[-1]} steps")

    def _record_report(self, job_id: int, report: Report, should_stop: bool) -> None:
        self._history.add_report(job_id, report)
        if should_stop:
            self._history.stopped_job_ids.add(job_id)

    def _revise_result(self, job_id: int, error: str | None, failure_kind: str | None) -> None:
        """Fail the finished job `job_id` with `error` and `failure_kind`, or discard its result if `error` is None."""
        result = next((result for result in self._history.results if result.job.id == job_id), None)
        if result is None:
            raise ValueError(f"job {job_id} has no result")
        revised_result = None
        if error is not None:
            failure = build_result(result.job, None, len(result.values), cost=0, error=error)
            revised_result = replace(
                result,
                values=failure.values,
                error=failure.error,
                failure_kind=failure_kind,
                is_stopped=False,
                is_final=False,
            )
        self._append_to_journal(event_records.serialize_revision(job_id, error, failure_kind))
        self._set_state(self.options, self._history.revise_results({job_id: revised_result}))

    def _create_external_job(self, cell: Cell | Point | str, steps: int | None, given: bool) -> Job | None:
        """Return a job for a cell that the caller chose, or None if it is infeasible or a duplicate at its rung."""
        rung_index = self.options.get_rung_index(steps)
        parsed_cell = self.space.parse(str(cell))
        is_duplicate = str(parsed_cell) in self._history.rungs[rung_index].started_jobs
        if is_duplicate or not self.is_feasible(parsed_cell):
            return None
        return replace(self._policy.create_job(parsed_cell, rung_index), given=given, resume_step=0)

    def _start_job(self, job: Job, batch: Batch | None = None) -> None:
        self._append_to_journal(event_records.serialize_job(job, batch))
        self._history.start_job(job, batch)
        self._deadline.record_job_starts(self._history)

    def _get_running_job(self, job: Job) -> Job:
        """Return this search's instance of `job`, which may be a copy. Raise an error unless it is running."""
        if not isinstance(job, Job):
            raise TypeError(f"job must come from ask, got {job!r}")
        jobs = self._history.jobs
        recorded_job = jobs[job.id] if 0 <= job.id < len(jobs) else None
        if recorded_job is None or str(recorded_job.cell) != str(job.cell) or recorded_job.steps != job.steps:
            raise ValueError(f"job {job.id} does not come from this search")
        if job.id not in self._history.rungs[recorded_job.rung].running_jobs:
            raise ValueError(f"job {job.id} already has a result")
        return recorded_job

    def _build_result(self, job: Job, value: Value, **result_fields: Any) -> Result:
        values = self._complete_values(job, value)
        return build_result(job, values, len(values), **result_fields)

    def _complete_values(self, job: Job, value: Value) -> list[Any]:
        """Return `value` as one entry per objective, with those in `options.known` computed from the cell of `job`."""
        values = unpack_values(value, len(self.options.modes))
        for objective_index, compute_objective in enumerate(self.options.known or ()):
            if compute_objective:
                values[objective_index] = compute_objective(job.cell)
        return values

    def _append_to_journal(self, record: Record) -> None:
        """Write `record` ahead of the change that it describes, so that a full disk leaves the search unchanged."""
        if self._journal_path:
            serialization.append_record(self._journal_path, record)


def get_search(source: Any) -> Search:
    """Return the `Search` of `source`, which is a `Search`, a searcher, or a Tune wrapper of a searcher."""
    while hasattr(source, "searcher"):
        source = source.searcher
    search = getattr(source, "search", source)
    if search is None and source is not None:
        raise ValueError("the searcher has no results yet; run it first")
    if not isinstance(search, Search):
        raise TypeError(f"expected a Search or a DiverseMBestSearcher, got {type(source).__name__}")
    return search
