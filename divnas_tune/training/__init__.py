"""Datasets, training recipes and the training loop. This package depends on neither the search nor Ray."""

from typing import TYPE_CHECKING

from divnas_tune.training.backbones.attachment import attach_backbone
from divnas_tune.training.data.dataset import Dataset, load_dataset
from divnas_tune.training.data.splits import Split
from divnas_tune.training.recipes import RECIPES, Recipe
from divnas_tune.utils.lazy_imports import lazy_attributes

if TYPE_CHECKING:
    from divnas_tune.training.export.exporters import export_onnx as export_onnx
    from divnas_tune.training.export.exporters import export_program as export_program
    from divnas_tune.training.export.latency import latency_ms as latency_ms
    from divnas_tune.training.model import Model as Model
    from divnas_tune.training.model import load_model as load_model
    from divnas_tune.training.trainer import Training as Training
    from divnas_tune.training.trainer import train as train

# These attributes need torch, so each is imported from its submodule on first access.
_LAZY_ATTRIBUTE_MODULES = {
    "Model": "model",
    "Training": "trainer",
    "export_onnx": "export.exporters",
    "export_program": "export.exporters",
    "latency_ms": "export.latency",
    "load_model": "model",
    "train": "trainer",
}
__all__ = ["RECIPES", "Dataset", "Recipe", "Split", "attach_backbone", "load_dataset"]
__all__ += list(_LAZY_ATTRIBUTE_MODULES)
if not TYPE_CHECKING:
    __getattr__ = lazy_attributes(__name__, _LAZY_ATTRIBUTE_MODULES)
