"""Conversion of Ray Tune domains and Optuna distributions to dimensions.

Their classes are recognized by name, so that neither library is imported.
"""

import math
from typing import Any

from search_spaces.dimensions import Condition, Normal, Number

_MODULE_PREFIXES = ("ray.tune.", "optuna.", "divnas_tune.")


def is_instance_by_name(value: Any, *class_names: str) -> bool:
    """Return whether `value` is an instance of a class in `class_names`.

    This applies to the classes of `ray.tune.search.sample` and `optuna.distributions`, and to `Cells`.
    """
    return any(
        base.__name__ in class_names and base.__module__.startswith(_MODULE_PREFIXES)
        for base in type(value).__mro__
    )


def get_categorical_options(node: Any) -> list[Any] | None:
    """Return the options if `node` is a Tune choice, a grid search or a categorical distribution, else None."""
    if isinstance(node, dict) and list(node) == ["grid_search"]:
        return list(node["grid_search"])
    if is_instance_by_name(node, "CategoricalDistribution"):
        return list(node.choices)
    return node.categories if is_instance_by_name(node, "Categorical") else None


def convert_numeric_domain(domain: Any, when: Condition | None) -> Number | Normal:
    """Return the dimension with the values that Tune or Optuna samples from `domain`, and the condition `when`."""
    if is_instance_by_name(domain, "BaseDistribution"):
        is_integer = is_instance_by_name(domain, "IntDistribution")
        return Number(domain.low, domain.high, domain.log, domain.step, is_integer, when=when)
    sampler = domain.get_sampler()
    step = None
    if is_instance_by_name(sampler, "Quantized"):
        step = sampler.q
        sampler = sampler.get_sampler()
    float_step = float(step) if step else step
    if is_instance_by_name(sampler, "Normal"):
        return Normal(float(sampler.mean), float(sampler.sd), float_step, when=when)
    is_log = is_instance_by_name(sampler, "LogUniform")
    if not is_instance_by_name(domain, "Integer"):
        return Number(float(domain.lower), float(domain.upper), is_log, float_step, when=when)
    step = int(step or 1)
    low = math.ceil(domain.lower / step) * step
    high = math.floor(domain.upper / step) * step
    if step == 1:  # Tune excludes the upper bound of an integer range unless its step is above 1.
        high -= 1
    return Number(low, high, is_log, step, integer=True, when=when)
