"""The standard PyTorch training loop with which the `training` and `learning` benchmarks compare `train`."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from divnas_tune.training import Dataset, Recipe, Split
from divnas_tune.training.muon import MOMENTUM
from divnas_tune.training.train_step import compute_loss
from search_spaces import Cell, build_network

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"


class _TransformedImages(torch.utils.data.Dataset):
    """The images of `split`, augmented and normalized one at a time by torchvision's transforms."""

    def __init__(self, split: Split, dataset: Dataset, shift: float = 0.0, should_flip: bool = False) -> None:
        transform_steps = []
        if shift:
            padding = round(shift * dataset.image_size[0])
            transform_steps.append(transforms.RandomCrop(dataset.image_size, padding=padding))
        if should_flip:
            transform_steps.append(transforms.RandomHorizontalFlip())
        mean = np.divide(dataset.mean, 255).tolist()
        std = np.divide(dataset.std, 255).tolist()
        transform_steps += [transforms.ToTensor(), transforms.Normalize(mean, std)]
        self._images = np.asarray(split.images)
        self._labels = split.labels
        self._transform = transforms.Compose(transform_steps)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._transform(Image.fromarray(self._images[index].squeeze())), self._labels[index]


def describe_hardware() -> str:
    """Return the name of the device on which the benchmarks train."""
    return torch.cuda.get_device_name() if HAS_GPU else "One CPU core"


def _count_correct(network: torch.nn.Module, loader: DataLoader) -> int:
    network.eval()
    correct_count = 0
    with torch.no_grad():
        for images, labels in loader:
            predictions = network(images.to(DEVICE)).argmax(dim=1).cpu()
            correct_count += (predictions == labels).sum().item()
    return correct_count


def run_reference_trial(cell: Cell, dataset: Dataset, recipe: Recipe, epoch_count: int, seed: int) -> float:
    """Train `cell` on `dataset` for `epoch_count` epochs, and return the last validation accuracy.

    The network and the hyperparameters are those of `recipe`. The loop uses a `DataLoader`, float32 and the default
    memory format, and it validates after every epoch, as `train` does.
    """
    torch.manual_seed(seed)
    network = build_network(cell, **recipe.get_network_options(dataset)).to(DEVICE)
    loader_options: dict[str, Any] = {}
    if HAS_GPU:
        loader_options = {"num_workers": 2, "pin_memory": True, "persistent_workers": True}
    train_images = _TransformedImages(dataset.train, dataset, recipe.shift, dataset.flip)
    train_loader = DataLoader(train_images, recipe.batch_size, shuffle=True, drop_last=True, **loader_options)
    validation_images = _TransformedImages(dataset.validation, dataset)
    validation_loader = DataLoader(validation_images, recipe.batch_size, **loader_options)
    optimizer = torch.optim.SGD(
        network.parameters(), recipe.learning_rate, MOMENTUM, weight_decay=recipe.weight_decay
    )
    lr_scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epoch_count * len(train_loader))
    for _ in range(epoch_count):
        network.train()
        for images, labels in train_loader:
            optimizer.zero_grad()
            compute_loss(network(images.to(DEVICE)), labels.to(DEVICE), recipe).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), recipe.clip_norm)
            optimizer.step()
            lr_scheduler.step()
        correct_count = _count_correct(network, validation_loader)
    return correct_count / len(dataset.validation)
