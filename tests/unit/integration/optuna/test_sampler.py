"""`DiverseMBestSampler`, and the search that it keeps synchronized with a study."""

import math
import pickle
from functools import partial

import numpy as np
import optuna
import pytest
from optuna.distributions import FloatDistribution
from optuna.testing import pytest_samplers
from optuna.trial import TrialState

from divnas_tune import DiverseMBestSampler, Search
from divnas_tune.integration.optuna import study_sync
from divnas_tune.integration.optuna.search_space import InferredSearchSpace
from search_spaces import ModelSpace, PNASSpace, network_cost
from tests.helpers import compute_score

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

GRID_SIZE = 12


class TestOptunaConformance(
    pytest_samplers.BasicSamplerTestCase,
    pytest_samplers.RelativeSamplerTestCase,
    pytest_samplers.MultiObjectiveSamplerTestCase,
):
    """Optuna's test suite for samplers."""

    @pytest.fixture
    def sampler(self):
        return DiverseMBestSampler


def run_study(objective, trial_count, sampler=None, **study_options):
    study = optuna.create_study(sampler=sampler or DiverseMBestSampler(), study_name="study", **study_options)
    study.optimize(objective, n_trials=trial_count)
    return study


def get_points(study):
    return [tuple(trial.params.values()) for trial in study.trials]


def evaluate_quadratic(trial, low=-5, high=5):
    return sum((trial.suggest_float(name, low, high) - 3) ** 2 for name in "xy")


def evaluate_grid(trial):
    """Suggest one of `GRID_SIZE` points."""
    return trial.suggest_int("a", 0, 3) + trial.suggest_categorical("b", [0, 10, 20])


def evaluate_mixed_parameters(trial):
    kind = trial.suggest_categorical("kind", ["plain", "extra", None])
    penalty = 0
    if kind == "extra":
        penalty = trial.suggest_float("extra", 1, 2)
    elif kind is None:
        penalty = 1
    x = trial.suggest_float("x", -5, 5)
    count = trial.suggest_int("n", 1, 64, log=True)
    return x**2 + abs(count - 8) / 8 + penalty


def evaluate_nested_conditions(trial):
    layer_count = trial.suggest_int("n", 1, 3)
    loss = sum((trial.suggest_float(f"width{index}", 0, 1) - 0.7) ** 2 for index in range(layer_count))
    if trial.suggest_categorical("optimizer", ["adam", "sgd", "rms"]) == "adam":
        return 1 + loss
    if trial.suggest_categorical("decays", [False, True]):
        return loss + (trial.suggest_float("decay", 0, 1) - 0.2) ** 2
    return 0.5 + loss


@pytest.fixture
def created_searches(monkeypatch):
    """The list of every `Search` that a sampler creates."""
    searches = []

    def create_search(*arguments, **options):
        searches.append(Search(*arguments, **options))
        return searches[-1]

    monkeypatch.setattr(study_sync, "Search", create_search)
    return searches


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_the_sampler_converges_in_either_direction(direction, sign):
    def evaluate_trial(trial):
        return sign * evaluate_mixed_parameters(trial)

    study = run_study(evaluate_trial, 30, direction=direction)
    study.sampler = pickle.loads(pickle.dumps(study.sampler))
    study.optimize(evaluate_trial, n_trials=40, n_jobs=2)
    assert abs(study.best_value) < 0.3


def test_the_pickled_state_has_stable_keys():
    state = DiverseMBestSampler(seed=3).__getstate__()
    assert state == {"_cells": None, "_options": {"seed": 3, "steps": 1}, "_constraints_func": None}


def test_a_pickled_state_without_constraints_func_loads():
    sampler = DiverseMBestSampler.__new__(DiverseMBestSampler)
    sampler.__setstate__({"_cells": None, "_options": {"seed": 3, "steps": 1}})
    expected_points = get_points(run_study(evaluate_quadratic, 3, DiverseMBestSampler(seed=3)))
    assert get_points(run_study(evaluate_quadratic, 3, sampler)) == expected_points


def test_enqueued_and_failed_trials_are_not_repeated():
    def evaluate_or_raise(trial):
        value = trial.suggest_int("n", 0, 11)
        if value == 3:
            raise RuntimeError("simulated failure")
        return value

    study = optuna.create_study(sampler=DiverseMBestSampler())
    study.enqueue_trial({"n": 5})
    study.optimize(evaluate_or_raise, n_trials=12, catch=RuntimeError)
    assert sorted(trial.params["n"] for trial in study.trials) == list(range(12))


def test_cells_grow_while_parameters_are_tuned():
    def evaluate_trial(trial):
        return compute_score(trial.user_attrs["cell"]) - trial.suggest_float("x", 0, 0.01)

    study = run_study(
        evaluate_trial, 40, DiverseMBestSampler(PNASSpace(), max_trials=40), direction="maximize"
    )
    block_counts = {trial.user_attrs["cell"].count("|") + 1 for trial in study.trials}
    assert block_counts == {1, 2, 3, 4, 5}
    assert study.best_value > 0.65


def test_a_seed_determines_the_study_and_none_is_random():
    def sample_points(seed):
        return get_points(run_study(evaluate_quadratic, 12, DiverseMBestSampler(seed=seed)))

    seeded_points = sample_points(1)
    assert sample_points(1) == seeded_points
    assert sample_points(2) != seeded_points
    assert sample_points(None) != sample_points(None)


def test_workers_avoid_points_that_others_have_planned_but_not_yet_suggested(tmp_path):
    storage = optuna.storages.RDBStorage(f"sqlite:///{tmp_path}/study.db")
    run_study(evaluate_grid, 1, storage=storage)
    workers = [
        optuna.load_study(study_name="study", storage=storage, sampler=DiverseMBestSampler())
        for _ in range(3)
    ]
    for worker_count in (3, 3, 3, 2):
        trials = [worker.ask() for worker in workers[:worker_count]]
        for trial in trials:
            trial.suggest_int("a", 0, 3)
        for worker, trial in zip(workers, trials, strict=False):
            worker.tell(trial, evaluate_grid(trial))
    assert len(set(get_points(workers[0]))) == GRID_SIZE


@pytest.mark.parametrize("should_other_trial_finish", [False, True])
def test_workers_that_choose_the_same_point_concurrently_end_with_different_points(should_other_trial_finish):
    storage = optuna.storages.InMemoryStorage()
    waiting_workers = []

    def suggest_value(trial):
        return trial.suggest_int("n", 0, 2)

    def run_waiting_workers(parameters):
        """As the `constraint` function, this runs while the sampler is choosing a point."""
        while waiting_workers:
            worker = waiting_workers.pop()
            if should_other_trial_finish:
                worker.optimize(suggest_value, n_trials=1)
            else:
                suggest_value(worker.ask())
        return True

    for seed in range(8):
        sampler = DiverseMBestSampler(seed=seed, constraint=run_waiting_workers)
        study = optuna.create_study(storage=storage, sampler=sampler)
        study.optimize(suggest_value, n_trials=1)
        waiting_workers.append(
            optuna.load_study(study_name=study.study_name, storage=storage, sampler=DiverseMBestSampler())
        )
        suggest_value(study.ask())
        assert sorted(get_points(study)) == [(0,), (1,), (2,)]


@pytest.mark.parametrize(("objective", "trial_count"), [(evaluate_grid, GRID_SIZE), (evaluate_quadratic, 30)])
def test_a_new_sampler_for_every_trial_recovers_all_state_from_the_study(objective, trial_count):
    study = optuna.create_study()
    for _ in range(trial_count):
        study.sampler = DiverseMBestSampler()
        study.optimize(objective, n_trials=1)
    assert len(set(get_points(study))) == trial_count
    assert study.best_value < 0.05


def test_a_sampler_keeps_no_state_between_studies():
    sampler = DiverseMBestSampler()
    run_study(lambda trial: -evaluate_quadratic(trial), 20, sampler)
    expected_points = get_points(run_study(evaluate_quadratic, 15))
    assert get_points(run_study(evaluate_quadratic, 15, sampler)) == expected_points


def test_a_study_with_a_static_space_uses_one_search(created_searches):
    run_study(evaluate_quadratic, 30)
    assert len(created_searches) == 1


def test_a_study_continues_after_its_space_is_exhausted():
    assert len(set(get_points(run_study(evaluate_grid, GRID_SIZE + 3)))) == GRID_SIZE


def test_a_study_continues_while_all_trials_fail():
    study = run_study(lambda trial: evaluate_grid(trial) * math.nan, GRID_SIZE)
    assert len(set(get_points(study))) == GRID_SIZE


def test_enqueued_trials_are_observed_with_their_actual_parameters(created_searches):
    study = run_study(evaluate_quadratic, 10)
    for params in [{"x": 1.0}, {"x": 3.0, "y": 3.0}, {"y": -2.0}, {"x": 3.0, "y": 3.0}]:
        study.enqueue_trial(params)
    study.optimize(evaluate_quadratic, n_trials=5)
    observed_values = {
        tuple(result.cell.values.values()): result.value for result in created_searches[-1].results
    }
    assert observed_values == {tuple(trial.params.values()): trial.value for trial in study.trials[:-1]}


def test_a_successful_retry_replaces_the_failure(created_searches):
    study = run_study(lambda trial: evaluate_quadratic(trial) * (math.nan if trial.number == 2 else 1), 5)
    study.enqueue_trial(study.trials[2].params)
    study.optimize(evaluate_quadratic, n_trials=2)
    assert [result.ok for result in created_searches[-1].results] == [True] * 5


def test_parameters_that_a_wrapping_sampler_fixes_are_not_searched(created_searches):
    sampler = optuna.samplers.PartialFixedSampler({"y": 3.0}, DiverseMBestSampler())
    study = run_study(evaluate_quadratic, 20, sampler)
    assert list(created_searches[-1].space.dimensions) == ["x"]
    assert study.best_value < 0.01


def test_a_trial_that_violates_its_constraint_is_never_best(created_searches):
    def evaluate_with_constraint(trial):
        value = evaluate_quadratic(trial)
        trial.set_constraint("x", trial.params["x"])
        return value

    run_study(evaluate_with_constraint, 20)
    search = created_searches[-1]
    is_feasible = [not result.violation for result in search.results]
    assert set(is_feasible) == {True, False}
    assert is_feasible == [result.cell.values["x"] <= 0 for result in search.results]
    assert search.best.cell.values["x"] <= 0


def measure_distance_outside_ball(trial):
    return [math.dist(trial.params.values(), [0.7] * 4) - 0.15]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_sampler_beats_tpe_in_a_small_feasible_region():
    def collect_feasible_values(sampler_class):
        sampler = sampler_class(seed=1, constraints_func=measure_distance_outside_ball)
        study = optuna.create_study(sampler=pickle.loads(pickle.dumps(sampler)))
        study.optimize(lambda trial: sum(trial.suggest_float(name, 0, 1) for name in "abcd"), n_trials=50)
        return [trial.value for trial in study.trials if max(trial.constraints.values()) <= 0]

    feasible_values = collect_feasible_values(DiverseMBestSampler)
    tpe_values = collect_feasible_values(optuna.samplers.TPESampler)
    assert len(feasible_values) > len(tpe_values)
    assert min(feasible_values) < min([2.55, *tpe_values])


def test_without_a_space_the_constraint_function_receives_the_parameters():
    def evaluate_trial(trial):
        return trial.suggest_int("x", -50, 50) + len(trial.suggest_categorical("kind", ["a", "bb"]))

    def is_feasible(parameters):
        return parameters["x"] > 30 and parameters["kind"] == "bb"

    study = run_study(evaluate_trial, 12, DiverseMBestSampler(constraint=is_feasible))
    assert all(is_feasible(trial.params) for trial in study.trials)


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_a_pruned_trial_is_a_result_only_if_it_is_worse_than_the_median(created_searches, direction, sign):
    study = optuna.create_study(sampler=DiverseMBestSampler(), direction=direction)
    for report, final_value in [(10, 1), (30, 3), (15, None), (25, None)]:
        trial = study.ask()
        evaluate_quadratic(trial)
        trial.report(sign * report, 0)
        if final_value is None:
            study.tell(trial, state=TrialState.PRUNED)
        else:
            study.tell(trial, sign * final_value)
    evaluate_quadratic(study.ask())
    search = created_searches[-1]
    points = get_points(study)
    assert [sign * result.value for result in search.results] == [1, 3, 2.5]
    assert [tuple(job.cell.values.values()) for job in search.running] == [points[2], points[4]]


def test_pruned_trials_of_every_hyperband_bracket_are_observed(created_searches):
    def evaluate_learning_curve(trial):
        for step in range(9):
            value = evaluate_quadratic(trial) * (1 + 9 / (step + 1))
            trial.report(value, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    study = run_study(evaluate_learning_curve, 40, pruner=optuna.pruners.HyperbandPruner(1, 9))
    assert len(study.get_trials(states=[TrialState.PRUNED])) > 5
    assert len(created_searches[-1].jobs) == 40
    assert all(result.ok for result in created_searches[-1].results)
    assert study.best_value < 0.01


@pytest.mark.parametrize(
    ("reports", "expected_value"),
    [([20], 1.5), ([31], 3), ([99, 1.5], 1.5), ([0, 0, 7], 7), ([], math.nan), ([math.nan], math.nan)],
)
def test_the_final_value_of_a_pruned_trial_is_estimated_by_its_rank(reports, expected_value):
    def create_trial(reports, **fields):
        return optuna.create_trial(intermediate_values=dict(enumerate(reports)), **fields)

    complete_trials = [
        create_trial([10, 1], value=1),
        create_trial([30, 2], value=2),
        create_trial([math.nan], value=0),
        create_trial([], value=9),
    ]
    pruned_trial = create_trial(reports, state=TrialState.PRUNED)
    np.testing.assert_equal(study_sync.estimate_final_value(pruned_trial, complete_trials), expected_value)


@pytest.mark.parametrize(
    ("old_range", "new_range"), [((0, 1), (0, 5)), ((-50, 50), (2, 4)), ((-5, -1), (1, 9))]
)
def test_a_changed_range_replaces_the_old_one(old_range, new_range):
    study = run_study(lambda trial: evaluate_quadratic(trial, *old_range), 10)
    study.optimize(lambda trial: evaluate_quadratic(trial, *new_range), n_trials=25)
    inferred_space = InferredSearchSpace.from_trials(study.trials)
    assert study.best_value < 0.01
    assert inferred_space.distributions == dict.fromkeys("xy", FloatDistribution(*new_range))


def test_a_range_may_depend_on_another_parameter():
    def evaluate_trial(trial):
        x = trial.suggest_float("x", 0, 10)
        y = trial.suggest_float("y", 0, x)
        return (x - 7) ** 2 + (y - 2) ** 2

    assert run_study(evaluate_trial, 35).best_value < 0.01


def test_parameters_may_be_added_and_removed(created_searches):
    study = run_study(lambda trial: evaluate_quadratic(trial) + trial.suggest_float("old", 1, 2), 6)
    study.optimize(
        lambda trial: evaluate_quadratic(trial) + trial.suggest_float("new", -1, 1) ** 2, n_trials=35
    )
    assert set(created_searches[-1].space.dimensions) == {"x", "y", "new"}
    assert study.best_value < 0.05


def test_the_inferred_conditions_match_the_objective():
    study = run_study(evaluate_nested_conditions, 40, optuna.samplers.RandomSampler(0))
    inferred_space = InferredSearchSpace.from_trials(study.trials)
    space = inferred_space.build_space(None)
    rng = np.random.default_rng(0)
    for _ in range(100):
        active_params = {
            name: inferred_space.distributions[name].to_external_repr(value)
            for name, value in space.sample(rng).values.items()
            if value is not None
        }
        trial = optuna.trial.FixedTrial(active_params)
        evaluate_nested_conditions(trial)
        assert trial.params == active_params


def test_conditional_parameters_are_tuned():
    assert run_study(evaluate_nested_conditions, 50).best_value < 1e-3


@pytest.mark.parametrize("limits", [{"max_trials": 4}, {"budget": 4}, {"max_trials": 9, "beam": 2}])
def test_cell_constraints_hold_beyond_the_planned_trials_and_for_concurrent_trials(limits):
    space = PNASSpace()
    sampler = DiverseMBestSampler(
        space, max_params=1.2e6, constraint=lambda cell: len(cell.blocks) != 3, **limits
    )
    study = optuna.create_study(sampler=sampler)
    for _ in range(4):
        concurrent_trials = [study.ask() for _ in range(3)]
        for trial in concurrent_trials:
            study.tell(trial, compute_score(trial.user_attrs["cell"]) + trial.suggest_int("n", 0, 1))
    for trial in study.trials:
        cell = space.parse(trial.user_attrs["cell"])
        assert network_cost(cell).params <= 1.2e6
        assert len(cell.blocks) != 3


def test_a_cell_can_be_enqueued_and_growth_resumes_after_unpickling(created_searches):
    space = PNASSpace(max_blocks=3)
    enqueued_cell = str(space.roots()[7])
    study = optuna.create_study(sampler=DiverseMBestSampler(space, max_trials=12))
    study.enqueue_trial({}, user_attrs={"cell": enqueued_cell})
    for _ in range(4):
        study.sampler = pickle.loads(pickle.dumps(study.sampler))
        study.optimize(lambda trial: compute_score(trial.user_attrs["cell"]), n_trials=2)
    cell_strings = [trial.user_attrs["cell"] for trial in study.trials]
    assert cell_strings[0] == enqueued_cell
    assert [len(space.parse(cell_string).blocks) for cell_string in cell_strings[:3]] == [1, 2, 3]
    assert [str(result.cell) for result in created_searches[-1].results] == cell_strings[:-1]


def test_each_distinct_model_of_a_model_space_is_tried_before_any_repeats():
    import torch

    choices = {"width": [2, 4, 8, 16], "unused": [0, 1]}
    space = ModelSpace(lambda width, unused: torch.nn.Linear(3, width), choices, example=torch.zeros(1, 3))
    study = run_study(
        lambda trial: space.build(trial.user_attrs["cell"]).out_features, 6, DiverseMBestSampler(space)
    )
    assert sorted(trial.value for trial in study.trials[:4]) == [2, 4, 8, 16]


def evaluate_trade_off(trial, objective_count):
    """Return objectives whose Pareto set is the line y = 0.4."""
    x = trial.suggest_float("x", 0, 1)
    penalty = (trial.suggest_float("y", -1, 1) - 0.4) ** 2
    return [x + penalty, x - penalty, x**2 + penalty, x**2 - penalty][:objective_count]


@pytest.mark.parametrize("objective_count", [2, 4])
def test_a_multi_objective_study_spreads_along_the_pareto_front(objective_count):
    directions = ["minimize", "maximize"] * (objective_count // 2)
    study = run_study(partial(evaluate_trade_off, objective_count=objective_count), 40, directions=directions)
    front_positions = [trial.params["x"] for trial in study.trials if abs(trial.params["y"] - 0.4) < 0.1]
    assert len(front_positions) > 15
    assert np.ptp(front_positions) > 0.7


def test_too_many_directions_are_rejected():
    with pytest.raises(ValueError, match="up to 4 directions, got 5"):
        run_study(lambda trial: [evaluate_quadratic(trial)] * 5, 1, directions=["minimize"] * 5)
