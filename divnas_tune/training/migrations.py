"""Reads the model files and finds the checkpoints that older versions wrote."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from divnas_tune.training.data import legacy_v1
from divnas_tune.training.data.dataset import Dataset
from divnas_tune.utils.files import file_exists

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem


def migrate_model_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return a model file's safetensors `metadata` with the entries that its format version lacks.

    Version 1 has no `scale` in its description. It gets the pixel range of version-1 datasets, with the range of the
    training images unknown. Versions 1 and 2 have no `record`, and get an empty one.
    """
    migrated_metadata = {"record": "{}", **metadata}
    description = json.loads(metadata["model"])
    if "scale" not in description:
        description["scale"] = replace(legacy_v1.PIXEL_RANGE, range=None).to_dict()
        migrated_metadata["model"] = json.dumps(description)
    return migrated_metadata


def find_version_1_checkpoint(
    data: Dataset, build_path: Callable[[str], str], filesystem: FileSystem | None
) -> str | None:
    """Return the path in `filesystem` of a training's version-1 checkpoint, or None if there is none.

    `build_path` maps a dataset fingerprint to the checkpoint's path. A version-1 checkpoint differs from a current
    one in how the fingerprint of `data`, and so its file name, was computed.
    """
    path = build_path(legacy_v1.compute_fingerprint(data))
    return path if file_exists(filesystem, path) else None
