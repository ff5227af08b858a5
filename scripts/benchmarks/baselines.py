"""Baseline optimizers for the tabular tasks.

None of them plans for a budget, so the prefixes of one long run give its outcome at every budget.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import optuna

from benchmarks.custom_spaces import Genotype, mutate_genotype
from benchmarks.protocol import Outcome
from benchmarks.tasks import Candidate, Task

SHORT_BUDGET_FRACTIONS = (0.4, 0.7)
"""The fractions of its budget that a two-stage baseline spends on short trainings."""
POPULATION_SIZE = 20
TOURNAMENT_SIZE = 5
MATCHING_BUDGETS = slice(1, 4)
"""The entries of `get_baseline_budgets(task)` that equal `task.budgets`."""


class Baseline(NamedTuple):
    """A baseline optimizer."""

    propose: Callable[[Task, int, int], Iterator[Candidate]]
    """Takes a task, the steps whose result to maximize and a seed, and yields candidates in order."""
    max_proposals: int
    """Duplicates cost nothing, so a sampler that has converged needs this limit to stop."""


class _Individual(NamedTuple):
    """A member of the population. Individuals are ordered by `value`."""

    value: float
    genotype: Genotype


class _Stage(NamedTuple):
    """The trainings of one stage of a search: each candidate's result in order, and their total cost."""

    values: dict[Candidate, float]
    cost: float


def get_baseline_budgets(task: Task) -> list[float]:
    """Return budgets that double from half the smallest budget of `task` to 16 times that budget."""
    return [task.budgets[0] * 2.0**exponent for exponent in range(-1, 5)]


def _sample_genotype(task: Task, rng: np.random.Generator) -> Genotype:
    return tuple(int(rng.integers(count)) if count else rng.random() for count in task.option_counts)


def propose_randomly(task: Task, steps: int, seed: int) -> Iterator[Candidate]:
    """Yield uniformly random candidates of `task`, drawn with `seed`."""
    rng = np.random.default_rng(seed)
    while True:
        if task.option_counts:
            yield task.decode_genotype(_sample_genotype(task, rng))
        else:
            yield task.space.sample(rng)


def propose_largest_first(task: Task, steps: int, seed: int) -> Iterator[Candidate]:
    """Yield the cells of `task` by decreasing parameter count. `seed` breaks the ties."""
    cells = task.space.members() or []
    shuffled_cells = [cells[index] for index in np.random.default_rng(seed).permutation(len(cells)).tolist()]
    yield from sorted(shuffled_cells, key=lambda cell: -(task.space.params(cell) or 0))


def propose_by_evolution(task: Task, steps: int, seed: int) -> Iterator[Candidate]:
    """Yield the candidates of regularized evolution (Real et al., 2019) on the results after `steps`.

    Each iteration mutates the best individual of a random tournament and removes the oldest individual.
    """
    rng = np.random.default_rng(seed)
    population: list[_Individual] = []
    while True:
        if len(population) < POPULATION_SIZE:
            genotype = _sample_genotype(task, rng)
        else:
            tournament = rng.choice(POPULATION_SIZE, TOURNAMENT_SIZE, replace=False)
            parent = max(population[index] for index in tournament)
            genotype = mutate_genotype(parent.genotype, task.option_counts, rng)
        candidate = task.decode_genotype(genotype)
        yield candidate
        population.append(_Individual(task.evaluate(candidate, steps).value, genotype))
        population = population[-POPULATION_SIZE:]


def suggest_candidate(trial: optuna.Trial, task: Task) -> Candidate:
    """Return the candidate of `task` whose genotype `trial` suggests."""
    genotype: list[object] = []
    for index, option_count in enumerate(task.option_counts):
        if option_count:
            genotype.append(trial.suggest_categorical(str(index), range(option_count)))
        else:
            genotype.append(trial.suggest_float(str(index), 0, 1))
    return task.decode_genotype(tuple(genotype))


def propose_with_optuna(
    create_sampler: Callable[..., optuna.samplers.BaseSampler], task: Task, steps: int, seed: int
) -> Iterator[Candidate]:
    """Yield the candidates of the sampler `create_sampler(seed=seed)` on the results after `steps`."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=create_sampler(seed=seed), direction="maximize")
    while True:
        trial = study.ask()
        candidate = suggest_candidate(trial, task)
        study.tell(trial, task.evaluate(candidate, steps).value)
        yield candidate


BASELINES = {
    "tpe": Baseline(partial(propose_with_optuna, optuna.samplers.TPESampler), max_proposals=400),
    "optuna-gp": Baseline(partial(propose_with_optuna, optuna.samplers.GPSampler), max_proposals=130),
    "evolution": Baseline(propose_by_evolution, max_proposals=5000),
    "random": Baseline(propose_randomly, max_proposals=5000),
    # This is no practical optimizer. It measures how much the parameter count alone achieves.
    "largest-first": Baseline(propose_largest_first, max_proposals=5000),
}


def supports_task(baseline_name: str, task: Task) -> bool:
    """Return whether the baseline `baseline_name` can search the space of `task`."""
    if baseline_name == "largest-first":
        cells = task.space.members()
        if not cells:
            return False
        return bool(task.space.params(cells[0]))
    return baseline_name == "random" or bool(task.option_counts)


def _run_stage(task: Task, candidates: Iterable[Candidate], steps: int, budget: float) -> _Stage:
    """Evaluate the distinct `candidates` in order until their cost reaches `budget`."""
    values = {}
    total_cost = 0.0
    for candidate in candidates:
        if candidate in values:
            continue
        value, cost = task.evaluate(candidate, steps)
        values[candidate] = value
        total_cost += cost
        if total_cost >= budget:
            break
    return _Stage(values, total_cost)


def _run_full_stage(
    task: Task, candidates: Iterable[Candidate], budget: float, spent_cost: float = 0.0
) -> Outcome:
    """Spend what `spent_cost` leaves of `budget` on full trainings of `candidates`, in order."""
    stage = _run_stage(task, candidates, task.steps[-1], budget - spent_cost)
    return Outcome(spent_cost + stage.cost, task.best_value - max(stage.values.values()))


def _run_two_stages(
    task: Task, candidates: Iterable[Candidate], budget: float, short_fraction: float
) -> Outcome:
    """Spend `short_fraction` of `budget` on short trainings, and the rest on full trainings of the best."""
    stage = _run_stage(task, candidates, task.steps[0], short_fraction * budget)
    ranked_candidates = sorted(stage.values, key=stage.values.__getitem__, reverse=True)
    return _run_full_stage(task, ranked_candidates, budget, stage.cost)


def run_baseline(task: Task, baseline_name: str, seed: int) -> dict[str, list[Outcome]]:
    """Return the outcomes of `baseline_name` on `task` with `seed`, one for each of its budgets.

    The keys label the strategies: full trainings only, and two stages for each of `SHORT_BUDGET_FRACTIONS`.
    """
    baseline = BASELINES[baseline_name]
    budgets = get_baseline_budgets(task)

    def collect_candidates(steps: int, budget: float) -> list[Candidate]:
        proposals = islice(baseline.propose(task, steps, seed), baseline.max_proposals)
        return list(_run_stage(task, proposals, steps, budget).values)

    candidates = collect_candidates(task.steps[-1], budgets[-1])
    outcomes = {
        f"{baseline_name}, full only": [_run_full_stage(task, candidates, budget) for budget in budgets]
    }
    if len(task.steps) > 1:
        candidates = collect_candidates(task.steps[0], max(SHORT_BUDGET_FRACTIONS) * budgets[-1])
        for fraction in SHORT_BUDGET_FRACTIONS:
            label = f"{baseline_name}, {fraction:.0%} short"
            outcomes[label] = [_run_two_stages(task, candidates, budget, fraction) for budget in budgets]
    return outcomes
