"""The template variables of the sections that need a successful trial."""

from itertools import combinations
from typing import Any

from divnas_tune.core.constraints import get_cell_size
from divnas_tune.core.jobs import Result
from divnas_tune.report import figures
from divnas_tune.report.cell_drawing import build_diagram, draw_diagram
from divnas_tune.report.context import ReportContext
from divnas_tune.report.diversity import MAX_EMBEDDED_CELLS, compare_with_top_m_best
from divnas_tune.report.hyperparameters import Hyperparameters
from divnas_tune.report.importance import MIN_RESULT_COUNT, compute_importance
from divnas_tune.report.learning_curves import list_curves, plot_learning_curves
from divnas_tune.report.loading_code import generate_loading_code
from divnas_tune.report.plotting import render_figure
from divnas_tune.report.rank_correlation import MIN_PAIR_COUNT, compute_rung_correlations
from divnas_tune.report.rows import TrialRow, get_training_metrics
from divnas_tune.report.slice_plots import MIN_POINT_COUNT, SlicePlots
from divnas_tune.report.trials import (
    Trial,
    find_reference,
    get_rung_index,
    is_full_result,
    list_promotions,
)
from search_spaces import ModelCell
from search_spaces.config import get_cell
from search_spaces.space import BuiltinCell

MIN_EMBEDDED_CELLS = 8
MIN_PROMOTION_COUNT = 2
"""The number of promotions to a full training from which their diversity can be assessed."""

TemplateVariables = dict[str, Any]


class SectionBuilder:
    """Builds the sections about `context`, whose `trials` have `rows` and whose best result is `best_result`.

    A figure or a section with too few trials to show anything is None or empty.
    """

    def __init__(
        self, context: ReportContext, trials: list[Trial], rows: list[TrialRow], best_result: Result
    ) -> None:
        self._context = context
        self._search = context.search
        self._metric_name = context.metric_names[0]
        self._rows = rows
        self._best_result = best_result
        self._trial_numbers = {job.id: trial.number for trial in trials for job in trial.jobs}
        self._latest_results = {trial.number: trial.result for trial in trials if trial.result}
        self._reference = find_reference(self._search)
        self._hyperparameters = Hyperparameters(self._search.space)
        self._omitted_sections: list[str] = []

    def build_variables(self) -> TemplateVariables:
        """Return the variables of all these sections."""
        return {
            "reference": self._reference,
            "trial_numbers": self._trial_numbers,
            **self._build_best_trial_variables(),
            **self._build_front_variables(),
            **self._build_progress_variables(),
            **self._build_curve_variables(),
            **self._build_hyperparameter_variables(),
            **self._build_correlation_variables(),
            **self._build_diversity_variables(),
            "omitted_sections": self._omitted_sections,
        }

    def _build_best_trial_variables(self) -> TemplateVariables:
        search = self._search
        best_result = self._best_result
        cell = get_cell(best_result.cell)
        # The loading code builds the full network, even if the best result is a short one.
        parameter_count = get_training_metrics(search, best_result.job).get("full_params")
        if not parameter_count:
            parameter_count = get_cell_size(search.space, best_result.cell, search.options.network)
        diagram = None if cell is None else build_diagram(cell)
        scores = self._reference.scores
        score = scores.get(str(best_result.cell)) if best_result.job.steps > self._reference.steps else None
        return {
            "is_best_result_full": is_full_result(search, best_result),
            "best_cell": None if isinstance(cell, ModelCell) else cell,
            "best_cell_image": None if diagram is None else render_figure(draw_diagram, diagram),
            "best_parameter_count": parameter_count,
            "best_hyperparameters": self._hyperparameters.describe_candidate(best_result.cell),
            "best_reference_rank": None
            if score is None
            else 1 + sum(other > score for other in scores.values()),
            "best_reference_tie_count": sum(other == score for other in scores.values()) - 1,
            "loading_code": generate_loading_code(self._context, best_result),
            "is_standard_size": isinstance(cell, BuiltinCell) and not search.options.network,
        }

    def _build_front_variables(self) -> TemplateVariables:
        search = self._search
        names = self._context.metric_names
        rung_index = get_rung_index(search, self._best_result)
        rung_results = [result for result in search.results if get_rung_index(search, result) == rung_index]
        objective_pairs = combinations(range(len(names)), 2) if len(rung_results) > 1 else ()
        return {
            "front_plots": [
                {
                    "title": f"{names[y_index]} against {names[x_index]}",
                    "image": render_figure(
                        figures.plot_pareto_front, search, rung_results, (x_index, y_index), names
                    ),
                }
                for y_index, x_index in objective_pairs
            ],
        }

    def _build_progress_variables(self) -> TemplateVariables:
        search = self._search
        metric_name = self._metric_name
        results = {number: result for number, result in self._latest_results.items() if result.ok}
        if len(results) < MIN_POINT_COUNT:
            self._omitted_sections.append(
                f"the plots of the results, from {MIN_POINT_COUNT} successful trials"
            )
            return {"history_image": None}
        if search.space.levels > 1:
            level_image = render_figure(
                figures.plot_results_by_level, search, list(results.values()), self._reference, metric_name
            )
        else:
            level_image = render_figure(figures.plot_results_by_trial, search, results, metric_name)
        sizes = {number: size for number in results if (size := self._rows[number].params)}
        size_image = None
        if len(set(sizes.values())) > 1:
            sized_results = [results[number] for number in sizes]
            size_image = render_figure(
                figures.plot_results_by_size, search, sized_results, list(sizes.values()), metric_name
            )
        return {
            "history_image": render_figure(figures.plot_optimization_history, search, metric_name),
            "level_image": level_image,
            "size_image": size_image,
        }

    def _build_curve_variables(self) -> TemplateVariables:
        search = self._search
        curves = [] if self._context.is_time_limited else list_curves(search)
        has_line = any(len(curve.points) > 1 for curve in curves)
        return {
            "curve_image": render_figure(plot_learning_curves, search, curves, self._metric_name)
            if has_line
            else None,
            "has_reports": any(map(search.get_curve, search.jobs)),
        }

    def _build_hyperparameter_variables(self) -> TemplateVariables:
        hyperparameters = self._hyperparameters
        if hyperparameters.space is None:
            return {"importances": {}, "slice_images": {}, "display_names": {}}
        importances = {
            index: importance
            for index in range(len(self._context.metric_names))
            if (importance := compute_importance(self._search, index))
        }
        if not importances:
            self._omitted_sections.append(
                f"the importances, from {MIN_RESULT_COUNT} results that are not all equal"
            )
        results = list(self._latest_results.values())
        slice_images = {}
        if any(result.ok for result in results):
            plots = SlicePlots(self._search, results, hyperparameters, self._metric_name)
            names = importances[0].fractions if 0 in importances else hyperparameters.space.dimensions
            slice_images = {
                name: image for name in names if name is not None and (image := plots.render_plot(name))
            }
        return {
            "importances": importances,
            "slice_images": slice_images,
            "display_names": hyperparameters.display_names,
        }

    def _build_correlation_variables(self) -> TemplateVariables:
        all_correlations = compute_rung_correlations(self._search)
        correlations = [
            correlation for correlation in all_correlations if correlation.pair_count >= MIN_PAIR_COUNT
        ]
        if not correlations:
            if all_correlations:
                self._omitted_sections.append(
                    f"the correlation between short and full trainings, from {MIN_PAIR_COUNT} full trainings"
                )
            return {"correlations": []}
        main_correlation = min(
            correlations, key=lambda correlation: abs(correlation.steps - self._reference.steps)
        )
        return {
            "correlations": correlations,
            "main_correlation": main_correlation,
            "correlation_image": render_figure(
                figures.plot_rank_correlation, main_correlation, self._metric_name
            ),
        }

    def _build_diversity_variables(self) -> TemplateVariables:
        search = self._search
        comparison = compare_with_top_m_best(search)
        has_comparison = len(comparison.promoted_cells) >= MIN_PROMOTION_COUNT
        if not has_comparison and len(search.options.steps) > 1:
            self._omitted_sections.append(
                f"the comparison with Top M-Best, from {MIN_PROMOTION_COUNT} promotions"
            )
        embedding_image = delta_image = None
        if len(self._reference.scores) >= MIN_EMBEDDED_CELLS:
            embedding_image = render_figure(figures.plot_cell_embedding, search, self._reference, comparison)
        promotions = [job for _, job in list_promotions(search) if job.delta is not None]
        if len(promotions) >= MIN_POINT_COUNT and any(job.delta for job in promotions):
            delta_image = render_figure(figures.plot_delta_history, search, promotions, self._trial_numbers)
        return {
            "comparison": comparison if has_comparison else None,
            "max_embedded_cells": MAX_EMBEDDED_CELLS,
            "embedding_image": embedding_image,
            "delta_image": delta_image,
        }
