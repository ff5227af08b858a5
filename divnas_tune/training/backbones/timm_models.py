"""Finds a timm model's architecture and weights, locally or on the Hugging Face Hub, and builds the model."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
HUB_WEIGHTS_NAMES = ("model.safetensors", "pytorch_model.bin")
CONFIG_NAME = "config.json"
_HEAD_PREFIXES = ("head", "classifier", "fc", "AuxLogits")
_NESTED_DOWNLOAD_PREFIXES = ("vit_small_resnet", "vit_base_resnet")
"""Architectures for which timm downloads a pretrained ResNet, even if it is given all the weights."""


@dataclass(frozen=True)
class TimmModel:
    """The arguments from which timm builds a pretrained model."""

    name: str
    architecture: str
    pretrained_config: dict[str, Any]
    """timm's `pretrained_cfg`, which has the input size, the normalization, and the weights or their location."""
    model_arguments: dict[str, Any]

    def replace_weights(self, weights: Mapping[str, Tensor], **config: Any) -> "TimmModel":
        """Return this model with `weights` as its only source of weights, and `config` in its configuration."""
        location_keys = ("source", "url", "file", "hf_hub_id", "hf_hub_filename", "custom_load")
        kept_config = {
            key: value for key, value in self.pretrained_config.items() if key not in location_keys
        }
        return replace(self, pretrained_config={**kept_config, **config, "state_dict": weights})

    def build_module(self, **arguments: Any) -> Any:
        """Return the model without a classifier, in evaluation mode. Raise ValueError for mismatched weights."""
        import timm

        with _record_mismatched_keys() as mismatches:
            module = timm.create_model(
                self.architecture,
                pretrained=True,
                pretrained_cfg=dict(self.pretrained_config),
                **{**self.model_arguments, "num_classes": 0, **arguments},
            )
        for kind, keys in mismatches.items():
            if keys:
                raise ValueError(
                    f"the weights do not match {self.architecture}: {len(keys)} {kind}, such as {min(keys)}"
                )
        return module.eval()


def resolve_source(source: str | os.PathLike[str]) -> TimmModel:
    """Return the model at the path `source`, or else the model with that name in timm or on the Hub."""
    import timm

    text, path = os.fspath(source), Path(source).expanduser()
    if path.exists():
        return _read_local_model(path)
    if not isinstance(source, str) or path.suffix in WEIGHTS_SUFFIXES or text.startswith(("/", ".", "~")):
        raise ValueError("no such file or directory")
    hub_id = text.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "/" not in hub_id:
        return _find_registered_model(hub_id)
    config, architecture, arguments = timm.models.load_model_config_from_hf(hub_id)
    return TimmModel(hub_id.rpartition("/")[2], architecture, config, arguments)


def _find_registered_model(name: str) -> TimmModel:
    import timm

    if not timm.is_model(name):
        raise ValueError(f"timm has no model named {name!r}")
    config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    return TimmModel(name, name.partition(".")[0], config.to_dict(), {})


def _read_local_model(path: Path) -> TimmModel:
    import timm
    from timm.models._hub import load_model_config_from_path

    if path.is_dir():
        name = path.resolve().name
        weights_path = next((path / file for file in HUB_WEIGHTS_NAMES if (path / file).is_file()), None)
        if weights_path is None or not (path / CONFIG_NAME).is_file():
            raise ValueError(f"the directory must contain {CONFIG_NAME} and {HUB_WEIGHTS_NAMES[0]}")
    elif path.suffix in WEIGHTS_SUFFIXES:
        name = path.absolute().parent.name if path.name in HUB_WEIGHTS_NAMES else path.stem
        weights_path = path
    else:
        raise ValueError(f"the suffix of a weights file must be one of {', '.join(WEIGHTS_SUFFIXES)}")

    try:
        config, architecture, arguments = load_model_config_from_path(weights_path.parent)
        model = TimmModel(name, architecture, config, arguments)
    except (FileNotFoundError, KeyError):  # KeyError: the configuration is not timm's.
        if not timm.is_model(weights_path.stem):
            raise ValueError(
                f"the architecture is unknown: put timm's {CONFIG_NAME} beside {weights_path.name}, "
                f"or name the file after a timm model, as in resnet18{weights_path.suffix}"
            ) from None
        model = _find_registered_model(weights_path.stem)
    if model.architecture.startswith(_NESTED_DOWNLOAD_PREFIXES):
        raise ValueError(f"timm cannot load {model.architecture} without a download")
    try:
        weights = timm.models.load_state_dict(str(weights_path), weights_only=True)
    except Exception as error:  # The type depends on the format, and on where the file is corrupt.
        raise ValueError(f"{weights_path.name} is corrupt, or contains objects other than tensors") from error
    if not weights:
        raise ValueError(f"{weights_path.name} contains no tensors")
    return model.replace_weights(weights)


@contextlib.contextmanager
def _record_mismatched_keys() -> Iterator[dict[str, set[str]]]:
    """Record the keys outside the classifier that do not match when modules created in this context load weights.

    timm loads weights non-strictly into a model without a classifier, and does not return the mismatched keys.
    """
    mismatches: dict[str, set[str]] = {"missing": set(), "unexpected": set()}
    handles = {}

    def record_keys(module: nn.Module, result: Any) -> None:
        # The root module's hook runs last, and overwrites the results of its submodules.
        children = dict(module.named_children())
        unexpected_keys = [key for key in result.unexpected_keys if key.partition(".")[0] in children]
        for kind, keys in (("missing", result.missing_keys), ("unexpected", unexpected_keys)):
            mismatches[kind] = {key for key in keys if not key.startswith(_HEAD_PREFIXES)}

    def add_hook(module: nn.Module, name: str, submodule: nn.Module) -> None:
        if module not in handles:
            handles[module] = module.register_load_state_dict_post_hook(record_keys)

    try:
        with nn.modules.module.register_module_module_registration_hook(add_hook):
            yield mismatches
    finally:
        for handle in handles.values():
            handle.remove()
