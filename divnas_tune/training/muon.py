"""The Muon optimizer (Jordan et al., 2024): momentum SGD with orthogonalized updates for convolution weights.

torch's implementation accepts only matrices, processes them one at a time, and computes in bfloat16 even on a CPU
that emulates it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""The coefficients (a, b, c) of the authors' quintic Newton-Schulz iteration."""
NEWTON_SCHULZ_ITERATIONS = 3
NON_CONVOLUTION_RATE_MULTIPLIER = 2.0
"""The learning rate multiplier of normalization layers and the classifier, whose updates are not orthogonalized."""


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return `matrices`, of shape (count, rows, columns), with the same singular vectors and singular values near 1.

    Each matrix X is divided by its Frobenius norm, and then refined by the Newton-Schulz iteration
    X <- a X + (b G + c G^2) X, where G = X X^T. A tall matrix is transposed first, which keeps G small.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    estimate = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = estimate @ estimate.mT
        gram_polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        estimate = torch.baddbmm(estimate, gram_polynomial, estimate, beta=a)
    return estimate


class Muon:
    """Applies Muon updates, with Nesterov momentum and decoupled `weight_decay`, to `parameters`.

    `learning_rate` is a tensor and a step never synchronizes with the host, so a CUDA graph can capture it. `dtype`
    is the precision of the orthogonalization. The caller must set `state[parameter]["momentum_buffer"]` for each
    parameter before the first step.

    This is not a `torch.optim.Optimizer`, because constructing one imports torch's compiler, which costs each new
    worker seconds.
    """

    def __init__(
        self, parameters: Sequence[Tensor], learning_rate: Tensor, weight_decay: float, dtype: torch.dtype
    ) -> None:
        self._parameters = parameters
        self._learning_rate = learning_rate
        self._weight_decay = weight_decay
        self._dtype = dtype
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)
        self._relative_rates: dict[Tensor, float] = {}

    def mark_as_pretrained(self, parameters: Iterable[Tensor], relative_rate: float) -> None:
        """Give each update of `parameters` the norm `relative_rate * learning_rate` times that of the parameter.

        The scale of pretrained weights differs widely between models and layers, so no absolute rate suits all. They
        get no weight decay, and no orthogonalization, which would double the time of a wide backbone's update.
        """
        self._relative_rates = dict.fromkeys(parameters, relative_rate)

    def zero_grad(self) -> None:
        """Reset every parameter's gradient to None, as `torch.optim.Optimizer.zero_grad` does."""
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient. The gradients are overwritten with the updates."""
        weights = [parameter for parameter in self._parameters if parameter.grad is not None]
        updates = [weight.grad for weight in weights if weight.grad is not None]
        momentum_buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_mul_(momentum_buffers, MOMENTUM)
        torch._foreach_add_(momentum_buffers, updates)
        torch._foreach_add_(updates, momentum_buffers, alpha=MOMENTUM)

        convolution_updates_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        other_updates: list[Tensor] = []
        new_weights: list[Tensor] = []
        new_weight_updates: list[Tensor] = []
        for weight, update in zip(weights, updates, strict=True):
            if relative_rate := self._relative_rates.get(weight):
                update *= relative_rate * weight.norm() / (update.norm() + 1e-20)
                continue
            new_weights.append(weight)
            new_weight_updates.append(update)
            if update.ndim == 4:
                convolution_updates_by_shape[update.shape].append(update)
            else:
                other_updates.append(update)
        # Batching the updates of equal shape saves most of the kernel launches.
        for convolution_updates in convolution_updates_by_shape.values():
            self._orthogonalize_in_place(convolution_updates)
        torch._foreach_mul_(other_updates, NON_CONVOLUTION_RATE_MULTIPLIER)

        torch._foreach_add_(new_weight_updates, new_weights, alpha=self._weight_decay)
        torch._foreach_mul_(updates, self._learning_rate)
        torch._foreach_sub_(weights, updates)

    def _orthogonalize_in_place(self, updates: list[Tensor]) -> None:
        """Orthogonalize `updates`, which all have one shape (out_channels, in_channels, height, width)."""
        _, in_channels, height, width = updates[0].shape
        # In the channels-last memory format, each of these matrices is a view with one row for each filter.
        matrices = torch.stack([update.permute(0, 2, 3, 1).flatten(1) for update in updates])
        matrices = orthogonalize(matrices.to(self._dtype))
        # Scale tall matrices so that every row has a norm of about 1.
        matrices = matrices * max(1, matrices.shape[1] / matrices.shape[2]) ** 0.5
        filters = matrices.to(updates[0].dtype).unflatten(2, (height, width, in_channels))
        torch._foreach_copy_(updates, filters.permute(0, 1, 4, 2, 3).unbind())
