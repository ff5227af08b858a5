"""Runs a gradient update as a CUDA graph.

These networks consist of hundreds of small kernels, so launch overhead would dominate in eager mode.
"""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

WARMUP_UPDATE_COUNT = 3

type UpdateFunction = Callable[[Tensor, Tensor], Tensor]
"""Takes a batch's images and labels, updates the weights, and returns the loss."""


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream that all trainings on `device` share, because cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(device)


class CUDAGraphRunner:
    """Runs `update` eagerly for a few warmup calls, then captures it as a CUDA graph on `device` and replays that.

    If the capture fails, it warns and continues in eager mode. `update` must not synchronize with the host, and
    must read everything that changes between calls from tensors.
    """

    def __init__(self, update: UpdateFunction, device: torch.device) -> None:
        self._update = update
        self._device = device
        self._call_count = 0
        self._stream = _get_side_stream(torch.cuda.current_stream(device).device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        """Run one update on `images` and `labels`, and return its loss."""
        self._call_count += 1
        if self._call_count <= WARMUP_UPDATE_COUNT:
            return self._run_warmup_update(images, labels)
        if self._call_count == WARMUP_UPDATE_COUNT + 1:
            self._capture_graph(images.clone(), labels.clone())
        if self.graph is None:
            return self._update(images, labels)
        self._static_images.copy_(images)
        self._static_labels.copy_(labels)
        self.graph.replay()
        return self._static_loss

    def _run_warmup_update(self, images: Tensor, labels: Tensor) -> Tensor:
        """Run a real update on the side stream, as torch requires before a capture.

        Warmup also creates the optimizer's state and selects the kernels, which a capture cannot do.
        """
        current_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current_stream)
        with torch.cuda.stream(self._stream):
            loss = self._update(images, labels)
        current_stream.wait_stream(self._stream)
        return loss

    def _capture_graph(self, images: Tensor, labels: Tensor) -> None:
        """Capture the update with `images` and `labels` as its static inputs.

        A capture runs no kernel, so a failure leaves the weights unchanged.
        """
        graph = torch.cuda.CUDAGraph()
        current_stream = torch.cuda.current_stream(self._device)
        generator = torch.cuda.default_generators[current_stream.device_index]
        saved_generator_state = generator.clone_state()
        try:
            # Ray's threads may call CUDA during the capture, which the default error mode forbids.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._static_loss = self._update(images, labels)
        except RuntimeError as error:
            # A failed capture leaves the side stream selected and the generator in its capturing state.
            torch.cuda.set_stream(current_stream)
            generator.graphsafe_set_state(saved_generator_state)
            warnings.warn(f"training without a CUDA graph, which is slower: {error}", stacklevel=2)
            return
        self.graph = graph
        self._static_images = images
        self._static_labels = labels
