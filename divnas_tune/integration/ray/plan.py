"""The line that describes a search's plan when a run starts."""

from divnas_tune.core.search import Search


def describe_plan(search: Search, remaining_seconds: float | None) -> str:
    """Return one line on the trials that `search` expects to run, within `remaining_seconds` if that is given."""
    options = search.options
    full_steps = options.steps[-1]
    rung_list = ", ".join(map(str, options.steps))
    if remaining_seconds is not None:  # The counts depend on durations that have not been measured yet.
        limit = f"up to {options.max_trials} trials" if options.max_trials else "as many trials as fit"
        plan = f"{limit} in {remaining_seconds:.0f} s"
        if len(options.steps) > 1:
            plan += f", with rungs at {rung_list} steps"
    elif len(options.steps) == 1:
        plan = _format_count(search.planned[full_steps], "trial")
    elif options.max_steps:
        plan = (
            f"{_format_count(search.planned[options.steps[0]], 'trial')} with rungs at {rung_list} steps; "
            f"about {search.planned[full_steps]} will train to the end"
        )
    else:
        plan = ", ".join(
            f"{_format_count(count, 'trial')} of {_format_count(steps, 'step')}"
            for steps, count in search.planned.items()
        )
    finished_count = len(search.results)
    progress = f" (resuming after {_format_count(finished_count, 'result')})" if finished_count else ""
    return f"DiverseMBestSearcher plans {plan}{progress}."


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
