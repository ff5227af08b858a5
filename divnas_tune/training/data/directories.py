"""Listing of directories, and recognition of image files by name."""

import os
from pathlib import Path

IMAGE_EXTENSIONS = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg"),
    *(".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
"""The prefixes of hidden files, and of directories that operating systems and file servers create."""


def is_image_name(name: str) -> bool:
    """Return whether the file name `name` has an image extension and is not hidden."""
    return name.lower().endswith(IMAGE_EXTENSIONS) and not name.startswith(".")


def contains_images(directory: Path) -> bool:
    """Return whether `directory` directly contains an image file."""
    with os.scandir(directory) as entries:
        return any(is_image_name(entry.name) for entry in entries)


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted visible subdirectories of `directory`. Raise ValueError if it contains a broken link."""
    with os.scandir(directory) as entries:
        visible_entries = [entry for entry in entries if not entry.name.startswith(HIDDEN_PREFIXES)]
    for entry in visible_entries:
        # The target may be a class, a split or an image on a drive that is not mounted.
        if entry.is_symlink() and not os.path.exists(entry):
            raise ValueError(f"{entry.path} is a broken symbolic link; restore its target, or remove it")
    return sorted(Path(entry) for entry in visible_entries if entry.is_dir())
