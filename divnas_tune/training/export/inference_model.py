"""The form of a model that is exported, and whose latency is measured."""

import copy

import torch
from torch import Tensor, nn

from divnas_tune.training.model import Model
from divnas_tune.training.resizing import enlarge_images


class InferenceModel(nn.Module):
    """A copy of `model` in evaluation mode, with the same logits and a cheaper input normalization.

    ONNX Runtime does not vectorize a broadcast over a last dimension of three channels, which can take longer than a
    small network. The mean is therefore repeated to a whole row of pixels, and the division by the standard
    deviation is folded into the first convolution. The mean cannot be folded, because that convolution pads with 0.

    It takes images of `model.input_shape`, so it may enlarge them, but never reduces them.
    """

    row_mean: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = copy.deepcopy(model.network)
        self.backbone = copy.deepcopy(model.backbone)
        self._enlarged_size = None if model.scaled_size == model.input_shape[:2] else model.scaled_size
        self.register_buffer("row_mean", model.mean.repeat(model.input_shape[1], 1))
        if self.backbone:
            input_weights = self.backbone.input_scale
        else:
            input_weights = next(
                layer for layer in self.network.modules() if isinstance(layer, nn.Conv2d)
            ).weight
        with torch.no_grad():
            input_weights /= model.std[:, None, None]
        # torch's serializer warns about weights in the channels-last memory format.
        for parameter in self.parameters():
            parameter.data = parameter.data.contiguous()
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of unnormalized `images` of shape (count, height, width, channels)."""
        inputs = (images - self.row_mean).permute(0, 3, 1, 2)
        if self._enlarged_size:
            inputs = enlarge_images(inputs, self._enlarged_size)
        return self.network(self.backbone(inputs)[0] if self.backbone else inputs)
