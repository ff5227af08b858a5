"""Migration of the records of a saved search from earlier format versions to the current one."""

from divnas_tune.core.storage.serialization import Record

_RESULT_FIELDS_IN_NOTES = ("seconds", "reports", "checkpoint")
"""The fields of a result that version 1 stored in the job's notes."""


def migrate_records(records: list[Record]) -> list[Record]:
    """Return `records`, a header followed by events, in the current format. The input is not modified."""
    migrations = (_migrate_version_1, _migrate_version_2, _migrate_version_3, _migrate_version_4)
    for migrate in migrations[records[0]["format_version"] - 1 :]:
        records = migrate(records)
    return records


def _migrate_version_1(records: list[Record]) -> list[Record]:
    """Move result fields out of the notes, and replace the `memory` records.

    A `memory` record held a planned batch, which is dropped and sampled again, and the user's requests, which are
    kept.
    """
    header, *events = records
    metadata_by_job: dict[int, Record] = {}
    results_by_job: dict[int, Record] = {}
    requested_cells = []
    for event in events:
        match event["event"]:
            case "note":
                metadata_by_job.setdefault(event["job"], {}).update(event["facts"])
            case "result":
                results_by_job[event["job"]] = dict(event)
            case "memory":
                requested_cells += event["requested"]
    for job_id, result in results_by_job.items():
        for name in _RESULT_FIELDS_IN_NOTES:
            result[name] = metadata_by_job.get(job_id, {}).pop(name, None)
    trial_events = [
        results_by_job[event["job"]] if event["event"] == "result" else event
        for event in events
        if event["event"] not in ("note", "memory")
    ]
    if _has_promotion_before_result(trial_events):
        trial_events = _interleave_results(trial_events)
    notes = [
        {"event": "note", "job": job_id, "facts": metadata}
        for job_id, metadata in metadata_by_job.items()
        if metadata
    ]
    requests = [{"event": "request", "cell": cell} for cell in dict.fromkeys(requested_cells)]
    return [{**header, "format_version": 2}, *trial_events, *notes, *requests]


def _has_promotion_before_result(events: list[Record]) -> bool:
    """Return whether a cell is promoted before it has a result. Release 0.1.0 saved all jobs before all results."""
    cells_by_job = {event["id"]: event["cell"] for event in events if event["event"] == "job"}
    evaluated_cells = set()
    for event in events:
        if event["event"] == "result":
            evaluated_cells.add(cells_by_job[event["job"]])
        elif event["event"] == "job" and event["delta"] is not None and event["cell"] not in evaluated_cells:
            return True
    return False


def _interleave_results(events: list[Record]) -> list[Record]:
    """Return `events` with each result as early as possible, after its job and after the preceding results."""
    sort_keys = []
    latest_finished_job = -1
    for event in events:
        if event["event"] == "result":
            latest_finished_job = max(latest_finished_job, event["job"])
        sort_keys.append(event["id"] if event["event"] == "job" else latest_finished_job + 0.5)
    return [events[index] for index in sorted(range(len(events)), key=sort_keys.__getitem__)]


def _migrate_version_2(records: list[Record]) -> list[Record]:
    """Add the `known` marker, and convert `limit` records, which could only change `max_trials`, to `change`."""
    header, *events = records
    options = {**header["options"], "known": False}
    return [{**header, "format_version": 3, "options": options}, *map(_migrate_version_2_event, events)]


def _migrate_version_2_event(event: Record) -> Record:
    if event["event"] == "limit":
        return {"event": "change", "options": {"max_trials": event["max_trials"]}}
    return event


def _migrate_version_3(records: list[Record]) -> list[Record]:
    """Add the `sized_by` and `network_costs` markers and `failure_kind`, and convert `constants` notes.

    Those notes listed only some of the constants that a `problem` note lists.
    """
    header, *events = records
    options = {**header["options"], "sized_by": False, "network_costs": False}
    return [{**header, "format_version": 4, "options": options}, *map(_migrate_version_3_event, events)]


def _migrate_version_3_event(event: Record) -> Record:
    if event["event"] == "result":
        return {**event, "failure_kind": None}
    if event["event"] == "note" and "constants" in event["facts"]:
        metadata = dict(event["facts"])
        metadata["problem"] = {name: [checksum] for name, checksum in metadata.pop("constants").items()}
        return {**event, "facts": metadata}
    return event


def _migrate_version_4(records: list[Record]) -> list[Record]:
    """Add the fields for learning curves and continuation, and convert the `incumbent` note to a request.

    That note reserved a full training for the cell of job 0, but only under `delta="auto"`. The command
    also overwrote `max_trials` with its plan for a deadline, and kept the user's limit in the note `most_trials`.
    """
    header, *events = records
    options = {**header["options"], "max_steps": None, "min_steps": 1, "continuation": False}
    new_fields: dict[str, Record] = {
        "job": {"resume_step": 0},
        "result": {"steps": None, "checkpoint_step": 0, "is_stopped": False, "is_final": False},
        "request": {"promote": False},
    }
    migrated_events = []
    limit_changes = []
    for event in events:
        event = {**event, **new_fields.get(event["event"], {})}
        if event["event"] == "note" and "incumbent" in event["facts"]:
            event["facts"] = dict(event["facts"])
            if event["facts"].pop("incumbent") and options["delta"] == "auto":
                cell = next(record["cell"] for record in events if record["event"] == "job")
                migrated_events.append({"event": "request", "cell": cell, "promote": True})
        if event["event"] == "note" and "most_trials" in event["facts"]:
            event["facts"] = dict(event["facts"])
            limit_changes = [
                {"event": "change", "options": {"max_trials": event["facts"].pop("most_trials")}}
            ]
        migrated_events.append(event)
    return [{**header, "format_version": 5, "options": options}, *migrated_events, *limit_changes]
