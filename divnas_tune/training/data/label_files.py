"""Assignment of a directory's images to classes and splits by CSV label files."""

import filecmp
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from divnas_tune.training.data.directories import HIDDEN_PREFIXES, is_image_name, list_subdirectories
from divnas_tune.training.data.image_index import ImageIndex
from divnas_tune.training.data.label_table import LabelTable, read_label_table
from divnas_tune.training.data.labels import normalize_name
from divnas_tune.training.data.messages import LoadMessages
from divnas_tune.training.data.split_discovery import SplitDiscovery
from divnas_tune.training.data.split_names import AMBIGUOUS_SPLIT_NAMES, TEST, TRAIN, parse_split_name

MAX_COMPARED_MATCHES = 8
"""The number of files matching one reference that are inspected to detect names that several splits share."""
_SHARD_NAME = re.compile(r".*(part|shard|batch|chunk|fold|images?|imgs?)[\W_]*\d+", re.IGNORECASE)
_METADATA_DIRECTORY_NAMES = ("annotations", "labels", "meta", "metadata")
_OFFICE_LOCK_PREFIX = "~$"


class ListedImages(NamedTuple):
    """The files of one split by class. `origin` names their label files or directory in messages."""

    origin: str
    files_by_class: dict[str, list[str]]

    def list_files(self) -> list[str]:
        """Return the files of all classes."""
        return [file for files in self.files_by_class.values() for file in files]


class _Annotation(NamedTuple):
    """What a label file states about one image."""

    label: str
    split_name: str | None
    """The split, if the label file states one."""
    label_file: Path


def find_label_files(directories: Iterable[Path]) -> list[Path]:
    """Return the CSV files in `directories`, and recursively in their split, metadata and sole subdirectories."""
    paths = []
    for directory in directories:
        paths += [directory / name for name in sorted(os.listdir(directory)) if _is_label_file_name(name)]
        children = [child for child in list_subdirectories(directory) if not child.is_symlink()]
        paths += find_label_files(
            child
            for child in children
            if len(children) == 1
            or parse_split_name(child.name)
            or child.name.lower() in _METADATA_DIRECTORY_NAMES
        )
    return list({path.resolve(): path for path in paths if path.is_file()}.values())


class LabelFileReader:
    """Assigns the images below `root` to classes and splits, from one or more label files.

    `held_out_directories` maps a split's name to the directory that the user passed for it, and `column_name` is
    the label column that the user named, if any. `discovery` lists the images, and `messages` receives the notes.
    """

    def __init__(
        self,
        root: Path,
        held_out_directories: Mapping[str, Path],
        column_name: str | None,
        discovery: SplitDiscovery,
        messages: LoadMessages,
    ) -> None:
        self._column_name = column_name
        self._messages = messages
        relative_paths = {file: os.path.relpath(file, root) for file in discovery.list_images(root)}
        layout = _interpret_directories(relative_paths)
        self._directory_splits = layout.splits
        self._directory_classes = layout.classes
        self._explicit_splits: dict[str, str] = {}
        """The split of each file in `held_out_directories`, which no label file can override."""
        for split_name, directory in held_out_directories.items():
            paths = {
                file: os.path.relpath(file, directory.parent) for file in discovery.list_images(directory)
            }
            self._explicit_splits |= dict.fromkeys(paths, split_name)
            self._directory_classes |= _interpret_directories(paths).classes
            relative_paths |= paths
        self._directory_splits |= self._explicit_splits
        self._index = ImageIndex(relative_paths, root.absolute().name)
        self._annotations: dict[str, _Annotation] = {}
        self._closed_splits: set[str] = set()
        """The splits that the explicit label file covers. Discovered files cannot add to them."""

    def read_explicit_file(self, path: Path) -> None:
        """Read the label file at `path`, which the user passed. Call this before `read_discovered_file`."""
        table = read_label_table(path, self._index)
        if table is None:
            example = Path(next(iter(self._directory_splits), "a.jpg")).name
            raise ValueError(f"no column of {path} names the data set's images, such as {example!r}")
        self._add_table(table, table.read_labels(self._column_name))
        self._closed_splits = {
            self._get_split(file, annotation) for file, annotation in self._annotations.items()
        }

    def read_discovered_file(self, path: Path) -> None:
        """Read the CSV file at `path`, which is beside the images, if it clearly lists their classes."""
        if _infer_file_split(path) in self._closed_splits:
            return
        try:
            table = read_label_table(path, self._index)
            if table is None:
                self._messages.add_note(f"Left out {path}: it does not list the images.")
            elif labels := self._read_discovered_labels(table):
                self._add_table(table, labels)
        except ValueError as error:
            raise ValueError(
                f"{error}. To use the directories as classes and ignore that file, pass --layout classes"
            ) from error

    def build_splits(self) -> dict[str, ListedImages]:
        """Return the splits of which the label files list any image, by name, and warn of unlabeled images."""
        class_names = _unify_spellings(annotation.label for annotation in self._annotations.values())
        files: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        label_files: defaultdict[str, set[str]] = defaultdict(set)
        for file, annotation in sorted(self._annotations.items()):
            split_name = self._get_split(file, annotation)
            files[split_name][class_names[annotation.label]].append(file)
            label_files[split_name].add(str(annotation.label_file))
        self._report_unlabeled_images(training_classes=list(files.get(TRAIN, ())))
        return {
            split_name: ListedImages(
                " and ".join(sorted(label_files[split_name])), dict(sorted(files_by_class.items()))
            )
            for split_name, files_by_class in files.items()
        }

    def _get_split(self, file: str, annotation: _Annotation) -> str:
        return self._explicit_splits.get(file) or annotation.split_name or self._directory_splits[file]

    def _report_unlabeled_images(self, training_classes: list[str]) -> None:
        """Warn of images that get no class. `training_classes` are those of the listed training images, if any."""
        checked_splits = {self._directory_splits[file] for file in self._annotations}
        if training_classes:
            # A split that no label file lists is read from its class directories, if it has any.
            normalized_classes = set(map(normalize_name, training_classes))
            splits_with_class_directories = {
                split_name
                for file, split_name in self._directory_splits.items()
                if normalize_name(self._directory_classes[file]) in normalized_classes
            }
            checked_splits |= set(self._directory_splits.values()) - splits_with_class_directories
        unlabeled_files = [
            file for file in self._list_split_files(checked_splits) if file not in self._annotations
        ]
        if unlabeled_files:
            self._messages.add_warning(
                f"Left out {len(unlabeled_files):,} images that have no label, such as {unlabeled_files[0]}."
            )

    def _list_split_files(self, split_names: set[str]) -> list[str]:
        """Return the files that their directories assign to one of `split_names`."""
        return [file for file, split_name in self._directory_splits.items() if split_name in split_names]

    def _read_discovered_labels(self, table: LabelTable) -> list[str] | None:
        """Return a label for each row of the discovered `table`, or None if the table is to be ignored.

        Class directories take precedence, unless the table covers a majority of their images and either labels them
        differently or assigns them to splits.
        """
        matches = [self._index.find_files(reference) for reference in table.get_column(table.image_column)]
        # An ambiguous reference can match many files, so each distinct list of matches is read once.
        distinct_matches = {id(files): files for files in matches}.values()
        matched_files = {file for files in distinct_matches for file in files}
        split_files = self._list_split_files({self._directory_splits[file] for file in matched_files})
        has_class_directories = len({self._directory_classes[file] for file in split_files}) > 1
        if not has_class_directories:
            return None if self._is_unlabeled_listing(table) else table.read_labels(self._column_name)
        directory_labels = [self._directory_classes[files[0]] if len(files) == 1 else "" for files in matches]
        labels = None
        if 2 * len(matched_files) > len(split_files):
            labels = self._read_labels_with_fallback(table, directory_labels)
        if labels is None:
            self._messages.add_warning(
                f"Left out {table.path}: the directories define the classes. Pass it as --labels to read it instead."
            )
            return None
        return self._reconcile_with_directories(table, labels, directory_labels)

    def _has_unambiguous_labels(self, table: LabelTable) -> bool:
        return bool(self._column_name) or table.has_unambiguous_labels()

    def _is_unlabeled_listing(self, table: LabelTable) -> bool:
        """Return whether `table` only lists images, or is a test file with several columns of other metadata."""
        is_test_metadata = parse_split_name(table.path.stem) == TEST and table.column_count > 2
        return (table.column_count == 1 or is_test_metadata) and not self._has_unambiguous_labels(table)

    def _read_labels_with_fallback(self, table: LabelTable, directory_labels: list[str]) -> list[str] | None:
        """Return the labels of `table`. If it has none, return `directory_labels` if it assigns splits, or None."""
        try:
            return table.read_labels(self._column_name)
        except ValueError:
            if self._has_unambiguous_labels(table):
                raise
            return None if table.find_split_column() is None else directory_labels

    def _reconcile_with_directories(
        self, table: LabelTable, labels: list[str], directory_labels: list[str]
    ) -> list[str] | None:
        """Return the `labels` of `table`, or None if it adds nothing to `directory_labels`."""
        if _is_bijection(labels, directory_labels):
            return None if table.find_split_column() is None else labels
        if not self._has_unambiguous_labels(table):
            raise ValueError(
                f"the classes may be the directories or a column of {table.path}; to use it, pass it as --labels"
            )
        return labels

    def _add_table(self, table: LabelTable, labels: list[str]) -> None:
        """Annotate the image of each row of `table` with its entry in `labels`, and warn of missing images."""
        table.check_image_column(self._column_name)
        split_column = table.find_split_column()
        file_split = _infer_file_split(table.path)
        table_split = parse_split_name(table.path.stem)
        if table_split == TRAIN:
            table_split = (
                None  # train.csv often lists every labeled image, so its name overrides no directory's.
            )
        has_name_collisions = self._has_name_collisions(table)
        missing_references = []
        for row, label in zip(table.rows, labels, strict=True):
            reference = row[table.image_column]
            row_split = None if split_column is None else parse_split_name(row[split_column])
            file = self._resolve_reference(reference, row_split or file_split, table.path)
            if not label:
                continue
            # If splits share file names, a row whose image is missing must not label another split's image.
            must_match_split = has_name_collisions and row_split is None
            if file is None or (must_match_split and self._directory_splits[file] != file_split):
                missing_references.append(reference)
            else:
                self._add_annotation(file, _Annotation(label, row_split or table_split, table.path))
        self._messages.add_note(f"The labels come from {table.path}.")
        if missing_references:
            self._messages.add_warning(
                f"Left out {len(missing_references):,} rows of {table.path} whose image is missing, "
                f"such as {missing_references[0]!r}."
            )

    def _has_name_collisions(self, table: LabelTable) -> bool:
        """Return whether a reference in `table` matches images of several splits."""
        for reference in table.get_column(table.image_column):
            files = self._index.find_files(reference)[:MAX_COMPARED_MATCHES]
            if len({self._directory_splits[file] for file in files}) > 1:
                return True
        return False

    def _resolve_reference(self, reference: str, split_name: str, table_path: Path) -> str | None:
        """Return the file that `reference` in `table_path` denotes, or None if it is missing.

        Raise ValueError if several files with different content match equally well.
        """
        matches = self._index.find_files(reference)
        if len(matches) > 1:
            matches = self._narrow_matches(matches, reference, split_name, table_path)
        if not matches:
            return None
        if not all(filecmp.cmp(matches[0], match) for match in matches[1:]):
            raise ValueError(
                f"{reference!r} in {table_path} may be {matches[0]} or {matches[1]}; "
                "list each image with its directory"
            )
        return matches[0]

    def _narrow_matches(
        self, matches: list[str], reference: str, split_name: str, table_path: Path
    ) -> list[str]:
        """Prefer `matches` below the directory of `table_path`, then in `split_name`, then spelled as `reference`."""
        name = reference.replace("\\", "/").rpartition("/")[2]
        preferences = [
            lambda file: file.startswith(os.path.join(table_path.parent, "")),
            lambda file: self._directory_splits[file] == split_name,
            lambda file: os.path.basename(file) == name or Path(file).stem == name,
            lambda file: (
                is_image_name(name) and normalize_name(os.path.basename(file)) == normalize_name(name)
            ),
        ]
        for is_preferred in preferences:
            if preferred_matches := list(filter(is_preferred, matches)):
                matches = preferred_matches
        return matches

    def _add_annotation(self, file: str, annotation: _Annotation) -> None:
        """Record `annotation` for `file`, unless its split is closed. Raise ValueError if an earlier one conflicts."""
        if self._get_split(file, annotation) in self._closed_splits:
            return
        previous = self._annotations.setdefault(file, annotation)
        label_files = " and ".join(dict.fromkeys([str(previous.label_file), str(annotation.label_file)]))
        if normalize_name(previous.label) != normalize_name(annotation.label):
            raise ValueError(
                f"{file} has the labels {previous.label!r} and {annotation.label!r} in {label_files}; "
                "give each image one class, or choose one file with --labels"
            )
        if previous.split_name and annotation.split_name and previous.split_name != annotation.split_name:
            raise ValueError(
                f"{file} is in the {previous.split_name} and the {annotation.split_name} split of {label_files}; "
                "keep one"
            )
        self._annotations[file] = previous._replace(split_name=previous.split_name or annotation.split_name)


def _is_label_file_name(name: str) -> bool:
    if name.startswith((*HIDDEN_PREFIXES, _OFFICE_LOCK_PREFIX)):
        return False
    # A competition's sample submission lists the test images with placeholder labels.
    return name.lower().endswith((".csv", ".tsv")) and "submission" not in name.lower()


def _infer_file_split(path: Path) -> str:
    """Return the split that the name of the label file `path` or of its directory denotes, by default `TRAIN`."""
    return parse_split_name(path.stem) or parse_split_name(path.parent.name) or TRAIN


def _is_bijection(labels: list[str], other_labels: list[str]) -> bool:
    """Return whether `labels` and `other_labels` correspond one to one, in the rows where neither is empty."""
    pairs = {pair for pair in zip(labels, other_labels, strict=True) if all(pair)}
    return len(pairs) == len({label for label, _ in pairs}) == len({label for _, label in pairs})


def _unify_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Map each of `labels` to the most frequent one that differs from it only in letter case.

    Single letters, such as a and A, remain distinct classes.
    """
    counts = Counter(labels)
    preferred_spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        preferred_spellings.setdefault(normalize_name(label), label)
    return {
        label: label if len(label) == 1 else preferred_spellings[normalize_name(label)] for label in counts
    }


class _DirectoryLayout(NamedTuple):
    """The split and the class that each image file would have without a label file."""

    splits: dict[str, str]
    classes: dict[str, str]
    """The name of each file's class directory, or "" if it is in none."""


def _interpret_directories(relative_paths: Mapping[str, str]) -> _DirectoryLayout:
    """Infer each file's split and class from its directories. `relative_paths` maps it to its path below the root."""
    parents = {file: Path(path).parent.parts for file, path in relative_paths.items()}
    distinct_parents = set(parents.values())
    splits_by_name = _find_split_directories({name for parent in distinct_parents for name in parent})
    class_paths = {
        parent: tuple(
            name for name in parent if name not in splits_by_name and not _SHARD_NAME.fullmatch(name)
        )
        for parent in distinct_parents
    }
    # Leading directories that all paths share are wrappers, and the first one after them is the class.
    levels = zip(*class_paths.values(), strict=False)
    class_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    layout = _DirectoryLayout(splits={}, classes={})
    for file, parent in parents.items():
        layout.splits[file] = next((splits_by_name[name] for name in parent if name in splits_by_name), TRAIN)
        class_path = class_paths[parent]
        layout.classes[file] = class_path[class_depth] if class_depth < len(class_path) else ""
    return layout


def _find_split_directories(names: set[str]) -> dict[str, str]:
    """Map those of the directory `names` that denote a split to that split.

    Unless one of them denotes the training split, only names that cannot be a class count.
    """
    has_train_directory = any(parse_split_name(name) == TRAIN for name in names)
    splits_by_name = {}
    for name in names:
        split_name = parse_split_name(name, is_strict=not has_train_directory)
        if split_name and (has_train_directory or name.lower() not in AMBIGUOUS_SPLIT_NAMES):
            splits_by_name[name] = split_name
    return splits_by_name
