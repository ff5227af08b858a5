"""The records that follow the header of a saved search: jobs, reports, results, notes, requests and changes.

Every stored key is spelled out, so that renaming an attribute cannot change the format.
"""

import math
from collections.abc import Mapping
from typing import Any

from divnas_tune.core.history import History
from divnas_tune.core.jobs import Batch, Job, Report, Result
from divnas_tune.core.result_validation import build_report, build_result
from divnas_tune.core.storage.serialization import Record
from search_spaces import Space


def serialize_history(history: History, notes: Mapping[int, Mapping[str, Any]]) -> list[Record]:
    """Return the records that rebuild `history` and the `notes` of its jobs. A job's reports precede its result."""
    records = []
    for event in history.events:
        if isinstance(event, Result):
            records += [*_serialize_curve(history, event.job.id), serialize_result(event)]
        else:
            records.append(
                serialize_job(event, history.last_batch if event.id == history.last_batch_job_id else None)
            )
    for rung in history.rungs:
        for job_id in rung.running_jobs:
            records += _serialize_curve(history, job_id)
    records += [serialize_note(job_id, metadata) for job_id, metadata in notes.items()]
    records += [serialize_request(str(cell), promote=False) for cell in history.requested_cells]
    records += [serialize_request(cell_string, promote=True) for cell_string in history.reserved_cell_strings]
    return records


def _serialize_curve(history: History, job_id: int) -> list[Record]:
    curve = history.curves.get(job_id, [])
    is_stopped = job_id in history.stopped_job_ids
    return [serialize_report(job_id, report, is_stopped and report is curve[-1]) for report in curve]


def serialize_job(job: Job, batch: Batch | None) -> Record:
    """Return the record of `job`, including `batch` if one was sampled for it."""
    record: Record = {
        "event": "job",
        "cell": str(job.cell),
        "id": job.id,
        "steps": job.steps,
        "rung": job.rung,
        "level": job.level,
        "delta": job.delta,
        "trust": job.trust,
        "given": job.given,
        "resume_step": job.resume_step,
    }
    if batch:
        record["batch"] = {
            "level": batch.level,
            "cells": list(map(str, batch.cells)),
            "promising": list(map(str, batch.runner_up_cells)),
            "trust": batch.rung_correlation,
        }
    return record


def deserialize_job(record: Record, space: Space) -> Job:
    """Return the job in the job record `record`, with its cell parsed by `space`."""
    return Job(
        cell=space.parse(record["cell"]),
        id=record["id"],
        steps=record["steps"],
        rung=record["rung"],
        level=record["level"],
        delta=record["delta"],
        trust=record["trust"],
        given=record["given"],
        resume_step=record["resume_step"],
    )


def deserialize_batch(record: Record, space: Space) -> Batch | None:
    """Return the batch in the job record `record`, with its cells parsed by `space`, or None if it has none."""
    batch_record = record.get("batch")
    if not batch_record:
        return None
    return Batch(
        level=batch_record["level"],
        cells=list(map(space.parse, batch_record["cells"])),
        runner_up_cells=list(map(space.parse, batch_record["promising"])),
        rung_correlation=batch_record["trust"],
    )


def serialize_report(job_id: int, report: Report, should_stop: bool) -> Record:
    """Return the record of `report` for the job `job_id`. `should_stop` is whether the job was told to stop."""
    values = [None if math.isnan(value) else value for value in report.values]
    record: Record = {"event": "report", "job": job_id, "step": report.step, "values": values}
    if should_stop:
        record["stop"] = True
    return record


def deserialize_report(record: Record, objective_count: int) -> Report:
    """Return the validated report in `record`, for a search with `objective_count` objectives."""
    return build_report(record["step"], record["values"], objective_count)


def serialize_revision(job_id: int, error: str | None, failure_kind: str | None) -> Record:
    """Return the record that fails the finished job `job_id` with `error`, or requeues it if `error` is None."""
    return {"event": "revision", "job": job_id, "error": error, "failure_kind": failure_kind}


def serialize_result(result: Result) -> Record:
    """Return the record of `result`. Its value is None for a failure, and a list for several objectives."""
    value = None
    if result.ok:
        value = list(result.values) if len(result.values) > 1 else result.value
    record: Record = {
        "event": "result",
        "job": result.job.id,
        "value": value,
        "cost": result.cost,
        "error": result.error,
        "seconds": result.seconds,
        "reports": result.reports,
        "checkpoint": result.checkpoint,
        "failure_kind": result.failure_kind,
        "steps": result.steps,
        "checkpoint_step": result.checkpoint_step,
        "is_stopped": result.is_stopped,
        "is_final": result.is_final,
    }
    if result.constraints:
        record["constraints"] = dict(result.constraints)
    return record


def deserialize_result(record: Record, job: Job, objective_count: int) -> Result:
    """Return the validated result of `job` in `record`, for a search with `objective_count` objectives."""
    return build_result(
        job,
        record["value"],
        objective_count,
        cost=record["cost"],
        steps=record["steps"],
        checkpoint_step=record["checkpoint_step"],
        is_stopped=record["is_stopped"],
        is_final=record["is_final"],
        error=record["error"],
        seconds=record["seconds"],
        reports=record["reports"],
        checkpoint=record["checkpoint"],
        failure_kind=record["failure_kind"],
        constraints=record.get("constraints"),
    )


def serialize_note(job_id: int, metadata: Mapping[str, Any]) -> Record:
    """Return the record that attaches `metadata` to the job `job_id`."""
    return {"event": "note", "job": job_id, "facts": metadata}


def serialize_request(cell_string: str, promote: bool) -> Record:
    """Return the record of a call to `Search.request` for the cell `cell_string`, with its `promote` argument."""
    return {"event": "request", "cell": cell_string, "promote": promote}


def serialize_change(changed_options: Mapping[str, Any]) -> Record:
    """Return the record of a call to `Search.change` that set `changed_options`."""
    return {"event": "change", "options": changed_options}
