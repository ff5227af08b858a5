"""Converts parsed command lines to the pipeline's request records."""

import argparse
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from divnas_tune.cli.parsing import parse_optional_path
from divnas_tune.pipeline.requests import (
    DatasetRequest,
    ResourceRequest,
    ResumeRequest,
    SearchRequest,
    TrainRequest,
)
from divnas_tune.training import Recipe


def build_search_request(args: argparse.Namespace) -> SearchRequest:
    """Return the request for the `args` of `divnas search`."""
    return SearchRequest(
        output_directory=parse_optional_path(args.out),
        dataset=_build_dataset_request(args),
        resources=_build_resource_request(args),
        time_limit=args.time,
        started_at=args.started_at,
        metric=args.metric.replace("-", "_"),
        trade_off=args.trade_off,
        backbone=args.backbone,
        resolution=args.resolution,
        recipe_family=args.recipe,
        space_name=args.space,
        max_blocks=args.max_blocks,
        steps=args.steps,
        max_trials=args.trials,
        budget=args.budget,
        promotions=args.promotions,
        delta=args.delta,
        predictor=args.predictor,
        beam=args.beam,
        max_params=args.max_params,
        max_multiply_adds=args.max_multiply_adds,
        max_latency_ms=args.max_latency_ms,
        seed=args.seed,
        recipe_overrides=_collect_options(args, ("width", "depth", "stride", "cut", "batch_size")),
    )


def build_resume_request(args: argparse.Namespace) -> ResumeRequest:
    """Return the request for the `args` of `divnas resume`."""
    return ResumeRequest(
        output_directory=Path(args.out).expanduser(),
        resources=_build_resource_request(args),
        time_limit=args.time,
        started_at=args.started_at,
        additional_trials=args.trials,
    )


def build_train_request(args: argparse.Namespace) -> TrainRequest:
    """Return the request for the `args` of `divnas train`."""
    return TrainRequest(
        cell=args.cell,
        output_directory=parse_optional_path(args.out),
        dataset=_build_dataset_request(args),
        backbone=args.backbone,
        recipe_name=args.recipe,
        recipe_overrides=_collect_options(args, (field.name for field in fields(Recipe))),
        steps=args.steps,
        time_limit=args.time,
        started_at=args.started_at,
        seed=args.seed,
        device=args.device,
        worker_count=args.workers,
    )


def _build_dataset_request(args: argparse.Namespace) -> DatasetRequest:
    return DatasetRequest(
        source=args.dataset,
        test=args.test,
        validation=args.val,
        root=args.data_root,
        labels=args.labels,
        flip=args.flip,
        image_size=args.image_size,
        layout=args.layout,
        label_column=args.label_column,
    )


def _build_resource_request(args: argparse.Namespace) -> ResourceRequest:
    return ResourceRequest(
        address=args.address, cpus_per_trial=args.cpus_per_trial, gpus_per_trial=args.gpus_per_trial
    )


def _collect_options(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the values of those options among `names` that the command line sets."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}
