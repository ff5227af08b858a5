"""The policy of a search, which decides which job starts next and which running job stops."""

import math
from typing import NamedTuple

import numpy as np

from divnas_tune.core.curves.stopping import has_lost_race, is_behind_peers
from divnas_tune.core.curves.table import Curve
from divnas_tune.core.encoding.encoders import Candidate
from divnas_tune.core.history import History
from divnas_tune.core.jobs import Batch, Job, Report
from divnas_tune.core.options import Options
from divnas_tune.core.sampling.sampler import Sampler
from divnas_tune.core.scheduling.deadline import Deadline
from divnas_tune.core.scheduling.schedules import BeamSchedule, BudgetedSchedule, Schedule
from search_spaces import Space


class Proposal(NamedTuple):
    """The next `job`, and the `batch` that was sampled for it, if any."""

    job: Job
    batch: Batch | None = None


class Policy:
    """The decisions of a search of `space` with `options` and `deadline`.

    They are functions of `history`, which a policy never modifies, so a loaded search continues exactly.
    """

    def __init__(self, space: Space, options: Options, history: History, deadline: Deadline) -> None:
        self._space = space
        self._options = options
        self._history = history
        self._deadline = deadline
        self.sampler = Sampler(space, options, history)

    def has_next_job(self) -> bool:
        """Return whether `propose_job` would return a proposal."""
        return self._build_schedule().select_rung() is not None

    def propose_job(self) -> Proposal | None:
        """Return a promotion to the schedule's rung, a new cell if none is promotable, or None to wait or end."""
        schedule = self._build_schedule()
        rung_index = schedule.select_rung()
        if rung_index is None:
            return None
        if not any(rung.promotable_indices for rung in self._history.rungs[:rung_index]):
            return self._propose_new_cell(rung_index, schedule)
        is_last = rung_index == schedule.allocation.top_rung and schedule.allocation.remaining_jobs[-1] <= 1
        promotion = self.sampler.select_promotion(rung_index, schedule.get_eligible_mask(rung_index), is_last)
        return Proposal(
            self.create_job(promotion.cell, rung_index, delta=promotion.delta, trust=promotion.trust)
        )

    def should_stop(self, job: Job, report: Report) -> bool:
        """Return whether the running `job` should end at `report`, which is before its last step."""
        options = self._options
        history = self._history
        rung = history.rungs[job.rung]
        is_full = rung is history.rungs[-1]
        can_use_savings = (options.budget or self._deadline.is_set) and not options.promotions
        can_stop = len(history.rungs) > 1 and (options.max_steps or (is_full and can_use_savings))
        if not can_stop or report.step < options.min_steps or str(job.cell) in history.reserved_cell_strings:
            return False
        earlier_reports = [
            earlier for earlier in history.curves.get(job.id, ()) if earlier.step < report.step
        ]
        curve = Curve.from_reports([*earlier_reports, report], history.signs)
        if curve.end_step != report.step:  # The report lacks a value.
            return False
        if is_full:
            is_feasible = np.array(rung.violations) == 0
            return has_lost_race(
                rung.curve_table, curve, job.steps, is_feasible, history.fidelity_coefficient
            )
        previous_step = earlier_reports[-1].step if earlier_reports else 0
        return any(
            is_behind_peers(rung.curve_table, curve, step, options.steps[-1])
            for step in (job.steps / 4, job.steps / 2)
            if max(previous_step, options.min_steps - 1) < step <= report.step
        )

    def count_planned_jobs(self) -> list[int]:
        """Return the number of jobs that each rung is expected to have by the end of the search."""
        return self._build_schedule().allocation.total_jobs

    @property
    def trial_count(self) -> int:
        """The number of trials that count against `max_trials`: the jobs, or with `max_steps` their cells."""
        return (
            len(self._history.trained_cell_strings) if self._options.max_steps else self._history.trial_count
        )

    def create_job(
        self, cell: Candidate, rung_index: int, *, delta: float | None = None, trust: float | None = None
    ) -> Job:
        """Return the next job, which trains `cell` up to the rung `rung_index`. The keywords are those of `Job`."""
        steps = self._options.steps[rung_index]
        checkpoint_step = self._history.get_checkpoint_step(cell)
        return Job(
            id=len(self._history.jobs),
            cell=cell,
            steps=steps,
            rung=rung_index,
            level=self._space.level(cell),
            delta=delta,
            trust=trust,
            resume_step=checkpoint_step if checkpoint_step < steps else 0,
        )

    def _propose_new_cell(self, rung_index: int, schedule: Schedule) -> Proposal:
        """Return a job at `rung_index` for the next requested or queued cell, or else for one of a new batch."""
        history = self._history
        batch = None
        cells = history.requested_cells or history.queued_cells
        if not cells:
            # Seeding a generator per job leaves no random state to save.
            rng = np.random.default_rng([self._options.seed, len(history.jobs)])
            batch = self.sampler.sample_batch(schedule.get_level_quotas(), rng)
            cells = batch.cells
        return Proposal(self.create_job(cells[0], rung_index), batch)

    def _build_schedule(self) -> Schedule:
        options = self._options
        history = self._history
        candidate_generator = self.sampler.candidate_generator
        level_count = self._space.levels if options.progressive else 1
        has_unstarted_cells = bool(history.requested_cells or history.queued_cells)
        is_at_cell_limit = self.trial_count >= (options.max_cells or math.inf)
        schedule_class = BeamSchedule if options.beam else BudgetedSchedule
        return schedule_class(
            options,
            history,
            self._deadline,
            level_count=level_count,
            root_count=len(candidate_generator.roots) if level_count > 1 else 0,
            is_exhausted=is_at_cell_limit
            or (not has_unstarted_cells and candidate_generator.find_untried_cell() is None),
        )
