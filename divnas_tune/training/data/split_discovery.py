"""Classification of a data set's directories into splits and classes, and listing of their image files."""

import os
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from divnas_tune.training.data.directories import (
    HIDDEN_PREFIXES,
    contains_images,
    is_image_name,
    list_subdirectories,
)
from divnas_tune.training.data.labels import normalize_name
from divnas_tune.training.data.messages import LoadMessages
from divnas_tune.training.data.split_names import (
    AMBIGUOUS_SPLIT_NAMES,
    TEST,
    TRAIN,
    VALIDATION,
    parse_split_name,
)

_HELD_OUT_OPTIONS = {VALIDATION: "--val", TEST: "--test"}
_MASK_DIRECTORY_NAMES = ("mask", "masks", "labels", "annotations", "segmentations")

ClassDirectories = dict[str, list[Path]]
"""The directories of each class, by class name."""


class SplitDiscovery:
    """Finds the splits and classes of a directory tree, and records in `messages` what it leaves out.

    `held_out_paths` maps a split's name to the path that the user passed for it. Those paths are excluded from
    every other split, wherever they are.
    """

    def __init__(self, held_out_paths: Mapping[str, Path], messages: LoadMessages) -> None:
        self._held_out_paths = held_out_paths
        self._excluded_paths = {path.resolve() for path in held_out_paths.values()}
        self._has_external_split = bool(held_out_paths)
        """Whether an option or a label file provides a held-out split."""
        self._messages = messages

    def find_splits(self, root: Path) -> dict[str, ClassDirectories]:
        """Return the class directories of the training split of `root`, and of each held-out split that it has.

        Raise ValueError, with the options that resolve it, if the layout is ambiguous.
        """
        root = self._skip_wrappers(root)
        children = self._list_children(root)
        nested_classes = {
            child: self.find_classes(child) if parse_split_name(child.name) else {} for child in children
        }
        train_directories = [
            child
            for child in children
            if parse_split_name(child.name) == TRAIN and len(nested_classes[child]) > 1
        ]
        if train_directories:
            train_directory = _require_single(
                train_directories, "--dataset", _format_held_out_options(children)
            )
            return self._find_sibling_splits(root, train_directory, children)
        if splits := self._find_splits_within_classes(root, children):
            return splits
        return self._find_splits_among_classes(root, nested_classes)

    def find_classes(self, directory: Path, class_names: Collection[str] = ()) -> ClassDirectories:
        """Return each subdirectory of `directory` as a class. One that is in `class_names` is never a wrapper."""
        return {
            child.name: [child] for child in self._list_children(self._skip_wrappers(directory, class_names))
        }

    def list_images(self, directory: Path) -> list[str]:
        """Return every image file below `directory`."""
        return list(self._walk_images(directory, Counter(), {os.path.realpath(directory)}))

    def list_images_by_class(self, classes: ClassDirectories) -> dict[str, list[str]]:
        """Return the image files of each of `classes`, and report the files that are left out."""
        parents = {
            directories[0].parent for name, directories in classes.items() if directories[0].name == name
        }
        for parent in parents:
            self._report_unclassified_images(parent)
        skipped_extensions: Counter[str] = Counter()
        files_by_class = {
            name: [
                file
                for directory in directories
                for file in self._walk_images(directory, skipped_extensions, {os.path.realpath(directory)})
            ]
            for name, directories in classes.items()
        }
        if skipped_extensions:
            listing = ", ".join(
                extension or "no extension" for extension, _ in skipped_extensions.most_common(5)
            )
            self._messages.add_note(
                f"Left out {skipped_extensions.total():,} files that are not in a supported image format ({listing})."
            )
        return files_by_class

    def exclude_listed_splits(self, directories: Iterable[Path]) -> None:
        """Exclude `directories`, which contain the held-out images that label files list, from every other split."""
        self._excluded_paths |= {directory.resolve() for directory in directories}
        self._has_external_split = True

    def _find_sibling_splits(
        self, root: Path, train_directory: Path, children: list[Path]
    ) -> dict[str, ClassDirectories]:
        """Return the splits of a layout such as train/cats and test/cats."""
        classes = self.find_classes(train_directory)
        siblings = [child for child in children if child != train_directory]
        held_out_directories = [
            sibling for sibling in siblings if parse_split_name(sibling.name) in (VALIDATION, TEST)
        ]
        labeled_directories = [
            directory
            for directory in held_out_directories
            if _normalize_names(classes) & _normalize_names(self.find_classes(directory, classes))
        ]
        if held_out_directories and not labeled_directories and not self._has_external_split:
            raise ValueError(
                f"{held_out_directories[-1]} has no directories named after the classes in {train_directory}; "
                "sort its images into them, list them in a --labels file, "
                f"or leave it out with --dataset {_quote_path(train_directory)}"
            )
        if not held_out_directories and all(path.parent != root.resolve() for path in self._excluded_paths):
            self._check_train_is_not_a_class(train_directory, siblings, classes)
        for sibling in siblings:
            if sibling not in labeled_directories and self._has_images_below(sibling):
                if sibling in held_out_directories:
                    self._messages.add_warning(f"Left out {sibling}: its images have no class directories.")
                else:
                    self._messages.add_warning(f"Left out {sibling}: its name is not that of a split.")
        self._report_unclassified_images(root)
        return {TRAIN: classes, **self._find_held_out_classes(labeled_directories, classes)}

    def _find_splits_within_classes(self, root: Path, children: list[Path]) -> dict[str, ClassDirectories]:
        """Return the splits of a layout such as cats/train and cats/test, or an empty dictionary for another."""
        split_names = {
            child: {
                directory: parse_split_name(directory.name, is_strict=True)
                for directory in self._list_children(child)
            }
            for child in children
        }
        if not any({VALIDATION, TEST} & set(names.values()) for names in split_names.values()):
            return {}
        splits: dict[str, ClassDirectories] = {}
        for class_directory, names in split_names.items():
            if TRAIN not in names.values() or None in names.values() or contains_images(class_directory):
                raise ValueError(
                    f"the classes in {root} seem to be divided into splits, but {class_directory.name} has no train "
                    "directory, or has other directories or images; divide every class in the same way, "
                    "or merge the splits with --layout classes"
                )
            for directory, split_name in names.items():
                assert split_name is not None
                if split_name in self._held_out_paths:
                    self._messages.add_note(
                        f"Left out each class's {directory.name} directory: "
                        f"{self._held_out_paths[split_name]} replaces it."
                    )
                splits.setdefault(split_name, {}).setdefault(class_directory.name, []).append(directory)
        self._report_unclassified_images(root)
        return splits

    def _find_splits_among_classes(
        self, root: Path, nested_classes: Mapping[Path, ClassDirectories]
    ) -> dict[str, ClassDirectories]:
        """Return the splits of a layout such as cats, dogs and optionally test/cats.

        `nested_classes` maps each child of `root` to the classes inside it, which are empty unless it is named like
        a split.
        """
        children = list(nested_classes)
        if len(children) > 1 and all(len(classes) > 1 for classes in nested_classes.values()):
            raise ValueError(
                f"{root} has no directory of training images; "
                f"choose one, as in --dataset {_quote_path(children[-1])} --test {_quote_path(children[0])}"
            )
        child_names = _normalize_names(child.name for child in children)
        held_out_directories = []
        class_directories = []
        for child in children:
            sibling_names = child_names - {normalize_name(child.name)}
            if sibling_names & _normalize_names(nested_classes[child]):
                held_out_directories.append(child)
            else:
                self._check_class_is_not_a_copy(child, sibling_names)
                class_directories.append(child)
        _check_class_names(root, class_directories)
        self._check_class_level(root, class_directories)
        classes = {directory.name: [directory] for directory in class_directories}
        return {TRAIN: classes, **self._find_held_out_classes(held_out_directories, classes)}

    def _find_held_out_classes(
        self, directories: list[Path], class_names: Collection[str]
    ) -> dict[str, ClassDirectories]:
        """Return the classes in the held-out `directories` by split, except for splits that the user replaced."""
        splits = {}
        for split_name, option in _HELD_OUT_OPTIONS.items():
            candidates = [
                directory for directory in directories if parse_split_name(directory.name) == split_name
            ]
            if split_name in self._held_out_paths:
                for directory in candidates:
                    self._messages.add_note(
                        f"Left out {directory}: {self._held_out_paths[split_name]} replaces it."
                    )
            elif candidates:
                splits[split_name] = self.find_classes(_require_single(candidates, option), class_names)
        return splits

    def _check_train_is_not_a_class(
        self, train_directory: Path, siblings: list[Path], classes: ClassDirectories
    ) -> None:
        """Raise ValueError if `train_directory` may be a class with subdirectories, as train is beside bus."""
        is_plain_split_name = parse_split_name(train_directory.name, is_strict=True) is not None
        for sibling in siblings:
            if self._may_be_a_class(sibling, classes) or not is_plain_split_name:
                raise ValueError(
                    f"{train_directory} may be the training split, or a class like {sibling.name}; pass "
                    f"--dataset {_quote_path(train_directory)} for the first, or --layout classes for the second"
                )

    def _may_be_a_class(self, directory: Path, classes: ClassDirectories) -> bool:
        """Return whether `directory` is no split and has images, but no subdirectory named after one of `classes`."""
        if _normalize_names(classes) & _normalize_names(self.find_classes(directory)):
            return False
        return parse_split_name(directory.name) is None and self._has_images_below(directory)

    def _check_class_is_not_a_copy(self, directory: Path, sibling_names: set[str]) -> None:
        """Raise ValueError if `directory` has a subdirectory for each of its several `sibling_names`."""
        if len(sibling_names) > 1 and sibling_names <= _normalize_names(self.find_classes(directory)):
            argument = _quote_path(directory)
            raise ValueError(
                f"{directory} has a directory for each class beside it, so it may be a copy of them or another split; "
                f"move it out, or pass --dataset {argument}, or --test {argument}, or --layout classes"
            )

    def _check_class_level(self, root: Path, class_directories: list[Path]) -> None:
        """Raise ValueError if `class_directories` share subdirectory names, which may be the real classes."""
        nested_names = [
            set() if contains_images(directory) else _normalize_names(self.find_classes(directory))
            for directory in class_directories
        ]
        if len(class_directories) < 2:
            return
        shared_names = sorted(set.intersection(*nested_names) - set(_MASK_DIRECTORY_NAMES))
        if len(shared_names) > 1:
            first, second = class_directories[:2]
            raise ValueError(
                f"every directory in {root} contains {shared_names[0]} and {shared_names[1]}, so either level may be "
                f"the classes. If those are, pass --dataset {_quote_path(first)} --test {_quote_path(second)}, "
                f"or the reverse; if {first.name} and {second.name} are, pass --layout classes"
            )

    def _skip_wrappers(self, directory: Path, class_names: Collection[str] = ()) -> Path:
        """Descend from `directory` through single subdirectories, which extracting an archive often creates."""
        children = self._list_children(directory)
        if len(children) != 1:
            return directory
        child = children[0]
        if normalize_name(child.name) in _normalize_names(class_names) or contains_images(child):
            return directory
        is_cycle = directory.resolve().is_relative_to(child.resolve())
        if is_cycle or not self._list_children(child):
            return directory
        return self._skip_wrappers(child, class_names)

    def _list_children(self, directory: Path) -> list[Path]:
        """Return the subdirectories of `directory` that are not excluded."""
        return [
            child for child in list_subdirectories(directory) if child.resolve() not in self._excluded_paths
        ]

    def _has_images_below(self, directory: Path) -> bool:
        return any(self._walk_images(directory, Counter(), set()))

    def _report_unclassified_images(self, directory: Path) -> None:
        image_count = sum(map(is_image_name, os.listdir(directory)))
        if image_count:
            self._messages.add_warning(
                f"Left out {image_count:,} images that are directly in {directory}, and so have no class."
            )

    def _walk_images(self, root: Path, skipped_extensions: Counter[str], visited: set[str]) -> Iterator[str]:
        """Yield the image files below `root` in sorted order, and count other files in `skipped_extensions`.

        `visited` holds the real paths of the directories entered so far, and is updated.
        """

        def walk_directory(directory: Path) -> Iterator[str]:
            children = list_subdirectories(directory)
            for name in sorted(set(os.listdir(directory)) - {child.name for child in children}):
                if is_image_name(name):
                    yield os.path.join(directory, name)
                elif not name.startswith(HIDDEN_PREFIXES):
                    skipped_extensions[os.path.splitext(name)[1].lower()] += 1
            for child in children:
                if self._should_enter(child, root, visited):
                    yield from walk_directory(child)

        return walk_directory(root)

    def _should_enter(self, directory: Path, root: Path, visited: set[str]) -> bool:
        """Return whether the walk from `root` descends into `directory`, and if so add it to `visited`."""
        real_path = directory.resolve()
        if real_path in self._excluded_paths:
            return False
        if directory.name.lower() in _MASK_DIRECTORY_NAMES and any(
            sibling.name.lower() == "images" for sibling in list_subdirectories(directory.parent)
        ):
            self._messages.add_warning(
                f"Left out the {directory.name} directories beside an images directory."
            )
            return False
        # The real parent of `root` differs from the parent of its real path if `root` is a link.
        real_parent = root.parent.resolve()
        if str(real_path) in visited or real_path in (
            *root.resolve().parents,
            real_parent,
            *real_parent.parents,
        ):
            self._messages.add_note(f"Left out {directory}: a symbolic link leads to it twice.")
            return False
        visited.add(str(real_path))
        return True


def describe_origin(classes: ClassDirectories) -> str:
    """Return the path of the split that has `classes`, such as data/train or data/*/train, for messages."""
    class_name, directories = next(iter(classes.items()))
    directory = directories[0]
    if directory.name == class_name:
        return str(directory.parent)
    return str(directory.parent.parent / "*" / directory.name)


def _check_class_names(root: Path, class_directories: list[Path]) -> None:
    """Raise ValueError if the names of `class_directories` suggest that they are splits."""
    names = [
        directory.name for directory in class_directories if parse_split_name(directory.name, is_strict=True)
    ]
    if len(names) > 1 or (names and names[0].lower() not in AMBIGUOUS_SPLIT_NAMES):
        raise ValueError(
            f"{' and '.join(names)} in {root} may be splits or classes. A split needs a directory for each class: "
            "sort its images into them, or move it out. For classes, pass --layout classes"
        )


def _require_single(candidates: list[Path], option: str, other_options: str = "") -> Path:
    """Return the only one of `candidates`, or raise ValueError that suggests `option` and `other_options`."""
    if len(candidates) > 1:
        raise ValueError(
            f"{candidates[0]} and {candidates[1].name} denote the same split; "
            f"choose one, as in {option} {_quote_path(candidates[0])}{other_options}"
        )
    return candidates[0]


def _format_held_out_options(directories: list[Path]) -> str:
    """Return the command-line options, each after a space, that select the held-out splits among `directories`."""
    return "".join(
        f" {option} {_quote_path(directory)}"
        for directory in directories
        for split_name, option in _HELD_OUT_OPTIONS.items()
        if parse_split_name(directory.name) == split_name
    )


def _normalize_names(names: Iterable[str]) -> set[str]:
    return set(map(normalize_name, names))


def _quote_path(path: Path) -> str:
    return shlex.quote(str(path))
