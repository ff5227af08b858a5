"""How long a timed training runs near a deadline. The planner predicts with this rule, and the trials follow it."""

MIN_FULL_DURATION_FRACTION = 0.5
"""A full training is not worth starting with less than this fraction of its planned duration."""
MIN_TRAINING_SECONDS = 0.2


def fit_duration_to_deadline(planned_seconds: float, remaining_seconds: float, *, is_full: bool) -> float:
    """Return the duration of a training of `planned_seconds` that starts `remaining_seconds` before the deadline.

    It is cut to end at the deadline. If `is_full`, it is also extended to the deadline when the time after it would
    be too short for another full training.
    """
    max_seconds = planned_seconds
    if is_full:
        max_seconds += MIN_FULL_DURATION_FRACTION * planned_seconds
    seconds = remaining_seconds if remaining_seconds < max_seconds else planned_seconds
    return max(MIN_TRAINING_SECONDS, seconds)
