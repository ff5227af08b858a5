"""Classification metrics of a model's logits."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

METRICS = ("accuracy", "balanced_accuracy", "loss")


def compute_metrics(logits: Tensor, labels: Tensor, is_balanced: bool = False) -> dict[str, float]:
    """Return each of `METRICS` for `logits` of shape (count, classes) and `labels` of shape (count,).

    The balanced accuracy is the mean recall of the classes that occur in `labels`. The loss is the mean
    cross-entropy, and with `is_balanced` it also gives those classes equal weights. The values are copied from
    the device in one transfer.
    """
    is_correct = (logits.argmax(dim=1) == labels).double()
    losses = cross_entropy(logits.float(), labels, reduction="none").double()
    class_sizes = is_correct.new_zeros(logits.shape[1]).index_add(0, labels, torch.ones_like(is_correct))
    present_class_count = class_sizes.count_nonzero()

    # Sum within each class first. With a weight for each image, rounding would make equal results differ and
    # could put a perfect result above 1.
    recalls = torch.zeros_like(class_sizes).index_add(0, labels, is_correct) / class_sizes.clamp(min=1)
    balanced_accuracy = recalls.sum() / present_class_count

    if is_balanced:
        image_weights = 1 / (class_sizes[labels] * present_class_count)
        loss = losses @ image_weights
    else:
        loss = losses.mean()
    values = torch.stack([is_correct.mean(), balanced_accuracy, loss]).tolist()
    return dict(zip(METRICS, values, strict=True))
