"""The import paths inside pickles that releases up to 0.5.0 wrote, such as a Tune experiment's `tuner.pkl`.

It exists only so that those files load. New code imports from `divnas_tune`.
"""

import sys
from types import ModuleType

from divnas_tune.utils.lazy_imports import lazy_attributes

_PICKLED_CLASSES = {
    "domains": {"Cells": "ray.domains"},
    "ledger": {"TrialResult": "ray.trial_registry"},
    "optuna_adapter": {"DiverseMBestSampler": "optuna.sampler"},
    "scheduler": {"DiversePromotionScheduler": "ray.scheduler"},
    "searcher": {"DiverseMBestSearcher": "ray.searcher"},
}
"""For each former module, its pickled classes and the modules of `divnas_tune.integration` that hold them now."""

for _module_name, _locations in _PICKLED_CLASSES.items():
    _module = ModuleType(f"{__name__}.{_module_name}")
    vars(_module)["__getattr__"] = lazy_attributes("divnas_tune.integration", _locations)
    sys.modules[_module.__name__] = _module
