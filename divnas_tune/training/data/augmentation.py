"""Random augmentation of whole batches, on their device and without synchronizing with the host.

Every function takes and returns images of shape (count, height, width, channels), and draws independent random
parameters for each image from torch's global generator.
"""

import torch
from torch import Tensor

MAX_CROP_ASPECT_RATIO = 4 / 3


def random_shift_and_flip(
    images: Tensor, shift: float, should_flip: bool, strength: Tensor | float = 1.0
) -> Tensor:
    """Return `images` translated by up to the fraction `shift` of each side, with zero padding.

    With `should_flip`, each image is also flipped horizontally with probability 1/2. `strength`, from 0 to 1, scales
    the translations. A single gather applies both transforms.
    """
    count, height, width, channel_count = images.shape
    max_row_shift = round(shift * height)
    max_column_shift = round(shift * width)
    if not should_flip and max_row_shift == 0 and max_column_shift == 0:
        return images

    def sample_window(length: int, max_shift: int) -> Tensor:
        """Return each image's indices along one axis of the padded batch, of shape (count, length)."""
        shifts = torch.randint(-max_shift, max_shift + 1, (count, 1), device=images.device)
        starts = (shifts * strength).round().long() + max_shift
        return torch.arange(length, device=images.device) + starts

    rows = sample_window(height, max_row_shift)
    columns = sample_window(width, max_column_shift)
    if should_flip:
        is_flipped = torch.rand(count, 1, device=images.device) < 0.5
        columns = torch.where(is_flipped, columns.flip(1), columns)
    padding = (0, 0, max_column_shift, max_column_shift, max_row_shift, max_row_shift)
    padded_images = torch.nn.functional.pad(images, padding)
    _, padded_height, padded_width, _ = padded_images.shape
    batch_rows = rows + torch.arange(count, device=images.device)[:, None] * padded_height
    pixel_indices = batch_rows[:, :, None] * padded_width + columns[:, None, :]
    return padded_images.view(-1, channel_count).index_select(0, pixel_indices.flatten()).view(images.shape)


def random_erase(images: Tensor, side_fraction: Tensor, fill_color: Tensor) -> Tensor:
    """Return `images` with a random square set to `fill_color`, as in Cutout (DeVries and Taylor, 2017).

    The square spans `side_fraction` of each side of the image, and is clipped at the image's border. `fill_color`
    has shape (channels,).
    """
    count, height, width, _ = images.shape
    row_centers, column_centers = torch.rand(2, count, 1, device=images.device)

    def compute_axis_mask(length: int, centers: Tensor) -> Tensor:
        pixel_positions = (torch.arange(length, device=images.device) + 0.5) / length
        return (pixel_positions - centers).abs() < side_fraction / 2

    row_mask = compute_axis_mask(height, row_centers)
    column_mask = compute_axis_mask(width, column_centers)
    mask = row_mask[:, :, None] & column_mask[:, None, :]
    return torch.where(mask[..., None], fill_color, images)


def random_resized_crop(images: Tensor, min_area: float) -> Tensor:
    """Return a random crop of each of `images`, resized bilinearly to the original size.

    The crop's fraction of the area is uniform from `min_area` to 1, and its aspect ratio is log-uniform from 3/4 to
    4/3. A side that would exceed the image is clipped.
    """
    count, height, width, _ = images.shape
    area_draws, ratio_draws, x_draws, y_draws = torch.rand(4, count, device=images.device)
    areas = min_area + (1 - min_area) * area_draws
    aspect_ratios = MAX_CROP_ASPECT_RATIO ** (2 * ratio_draws - 1)
    crop_widths = (areas * aspect_ratios).sqrt().clamp(max=1)
    crop_heights = (areas / aspect_ratios).sqrt().clamp(max=1)

    # The coordinates of `grid_sample` run from -1 to 1 across the image.
    x_centers = (1 - crop_widths) * (2 * x_draws - 1)
    y_centers = (1 - crop_heights) * (2 * y_draws - 1)
    pixel_x = (torch.arange(width, device=images.device) * 2 + 1) / width - 1
    pixel_y = (torch.arange(height, device=images.device) * 2 + 1) / height - 1
    grid_x = (crop_widths[:, None] * pixel_x + x_centers[:, None])[:, None, :]
    grid_y = (crop_heights[:, None] * pixel_y + y_centers[:, None])[:, :, None]
    grid = torch.stack(torch.broadcast_tensors(grid_x, grid_y), dim=3)

    channels_first = images.permute(0, 3, 1, 2).float()
    crops = torch.nn.functional.grid_sample(channels_first, grid, padding_mode="border", align_corners=False)
    return crops.permute(0, 2, 3, 1).contiguous()


def color_jitter(images: Tensor, strength: Tensor | float) -> Tensor:
    """Return `images` with saturation, contrast and brightness each scaled by a factor within 1 ± `strength`."""
    factors = 1 + strength * (2 * torch.rand(3, len(images), 1, 1, 1, device=images.device) - 1)
    saturation, contrast, brightness = factors
    images = images.float()
    gray = images.mean(dim=3, keepdim=True)
    mean_gray = gray.mean(dim=(1, 2), keepdim=True)
    return brightness * (mean_gray + contrast * (gray - mean_gray + saturation * (images - gray)))


def mix_examples(images: Tensor, probabilities: Tensor, max_weight: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return `images` and their class `probabilities`, each blended with its predecessor in the batch.

    This is mixup (Zhang et al., 2018), with a weight that is uniform from 0 to `max_weight`.
    """
    weights = max_weight * torch.rand(len(images), 1, device=images.device)
    images = images.float()
    probabilities = probabilities.float()
    return (
        torch.lerp(images, images.roll(1, 0), weights[:, :, None, None]),
        torch.lerp(probabilities, probabilities.roll(1, 0), weights),
    )
