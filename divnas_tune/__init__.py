"""Diverse progressive architecture search for Ray Tune.

Names load on first use, so that importing `Search` loads neither Ray nor torch.
"""

from typing import TYPE_CHECKING

from divnas_tune.utils.lazy_imports import lazy_attributes

if TYPE_CHECKING:
    from divnas_tune.core.encoding.distance import distance as distance
    from divnas_tune.core.encoding.distance import distance_matrix as distance_matrix
    from divnas_tune.core.encoding.encoders import distance_percentiles as distance_percentiles
    from divnas_tune.core.jobs import Job as Job
    from divnas_tune.core.jobs import Result as Result
    from divnas_tune.core.sampling.selection import delta_structures as delta_structures
    from divnas_tune.core.sampling.selection import diverse_m_best as diverse_m_best
    from divnas_tune.core.search import Search as Search
    from divnas_tune.core.search import SearchFailed as SearchFailed
    from divnas_tune.core.storage.serialization import StateError as StateError
    from divnas_tune.core.surrogates.predictors import Predictor as Predictor
    from divnas_tune.integration.optuna.sampler import DiverseMBestSampler as DiverseMBestSampler
    from divnas_tune.integration.optuna.study_export import to_study as to_study
    from divnas_tune.integration.ray.domains import cells as cells
    from divnas_tune.integration.ray.experiment_results import load_results as load_results
    from divnas_tune.integration.ray.local_ray import local_ray as local_ray
    from divnas_tune.integration.ray.scheduler import DiversePromotionScheduler as DiversePromotionScheduler
    from divnas_tune.integration.ray.searcher import DiverseMBestSearcher as DiverseMBestSearcher
    from divnas_tune.integration.ray.training.trainable import trainable as trainable
    from divnas_tune.report.page import write_report as write_report

_MODULES = {
    "DiverseMBestSampler": "integration.optuna.sampler",
    "DiverseMBestSearcher": "integration.ray.searcher",
    "DiversePromotionScheduler": "integration.ray.scheduler",
    "Job": "core.jobs",
    "Predictor": "core.surrogates.predictors",
    "Result": "core.jobs",
    "Search": "core.search",
    "SearchFailed": "core.search",
    "StateError": "core.storage.serialization",
    "cells": "integration.ray.domains",
    "delta_structures": "core.sampling.selection",
    "distance": "core.encoding.distance",
    "distance_matrix": "core.encoding.distance",
    "distance_percentiles": "core.encoding.encoders",
    "diverse_m_best": "core.sampling.selection",
    "load_results": "integration.ray.experiment_results",
    "local_ray": "integration.ray.local_ray",
    "to_study": "integration.optuna.study_export",
    "trainable": "integration.ray.training.trainable",
    "write_report": "report.page",
}
__all__ = list(_MODULES)
if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __getattr__ = lazy_attributes(__name__, _MODULES)


def __dir__() -> list[str]:
    """Return the public names, which are not module globals before their first use."""
    return __all__
