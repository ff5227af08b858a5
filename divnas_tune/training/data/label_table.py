"""Parsing of a CSV label file, and detection of its image, label and split columns."""

import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from divnas_tune.training.data.directories import is_image_name
from divnas_tune.training.data.image_index import ImageIndex, normalize_integer
from divnas_tune.training.data.labels import normalize_name
from divnas_tune.training.data.split_names import parse_split_name

MAX_FILE_BYTES = 1 << 28
DELIMITERS = ",;\t|"
SAMPLED_CHARACTER_COUNT = 1 << 16
"""The length of the prefix from which the delimiter is detected."""
SAMPLED_ROW_COUNT = 1000
"""The number of evenly spaced rows from which the image column is detected."""
MAX_HEADER_ROWS = 10
"""The number of leading rows in which a header can mark the image column."""
MAX_UNCHECKED_ROWS = 10
"""In a file with more rows, mostly distinct labels are identifiers or measurements."""
MIN_AMBIGUOUS_MATCH_FRACTION = 0.9
"""A column that matches this fraction of the image column's count of images may be the real image column."""

_IMAGE_HEADER = re.compile(r"(image|img|file|photo|picture)?(name|id|path|filename)?")
_LABEL_HEADER = re.compile(r"(label|class|category|target|species|breed|diagnosis)(s|es|name|id|index)?|dx|y")
_MISSING_VALUE = re.compile(r"nan|null|#?n/a|<na>|#[a-z/0]+[!?]", re.IGNORECASE)
_ROW_NUMBER_HEADER = re.compile(r"|unnamed\d*|index|row")


class _HeaderEvidence(IntEnum):
    """How strongly a column's header suggests that the column refers to images."""

    NONE = 0
    PLAIN_ID = 1
    """The header is id, which may as well mean row numbers."""
    IMAGE_LIKE = 2


class _ColumnScore(NamedTuple):
    """The evidence that a column refers to images. Scores compare lexicographically.

    The count ranks last because row numbers match numbered images too, possibly more often than the real column.
    """

    has_extensions: bool
    header_evidence: _HeaderEvidence
    match_count: int


@dataclass(frozen=True)
class LabelTable:
    """The content of the label file at `path`."""

    path: Path
    header: list[str]
    """The column names, or an empty list if the file has no header row."""
    rows: list[list[str]]
    """The data rows, padded to equal length."""
    image_column: int
    conflicting_columns: tuple[int, ...] = ()
    """Columns that are about as likely as `image_column` to refer to the images, but refer to different ones."""

    @property
    def column_count(self) -> int:
        """The length of every row."""
        return len(self.rows[0])

    def get_column(self, column: int) -> list[str]:
        """Return the value of `column` in each row."""
        return [row[column] for row in self.rows]

    def find_split_column(self) -> int | None:
        """Return the column whose values all name a split, such as train and test, if there is one."""
        label_columns = self._find_label_columns_by_header()
        for column in self._list_data_columns():
            values = set(self.get_column(column)) - {""}
            if column not in label_columns and all(
                parse_split_name(value, is_strict=True) for value in values
            ):
                return column
        return None

    def has_unambiguous_labels(self) -> bool:
        """Return whether the columns show that the file contains labels, and not other metadata."""
        if self._find_label_columns_by_header():
            return True
        columns = self._find_label_columns(None)
        if len(columns) > 1:
            return bool(self._decode_one_hot_columns(columns))
        return len(columns) == 1 and not self.header

    def read_labels(self, column_name: str | None) -> list[str]:
        """Return each row's label, or "" if it has none, from the column `column_name` or else a detected one.

        Raise ValueError if the label column is ambiguous or does not contain classes.
        """
        columns = self._find_label_columns(column_name)
        if len(columns) > 1 and (labels := self._decode_one_hot_columns(columns)):
            return labels
        labels = list(map(_normalize_label, self._choose_equivalent_column(columns)))
        if not any(labels):
            raise ValueError(
                f"the label column of {self.path} is empty; fill it, or name another with --label-column"
            )
        if column_name is None:
            self._check_labels_are_categorical(labels)
        return labels

    def check_image_column(self, label_column_name: str | None) -> None:
        """Raise ValueError if a column other than the labels may be the real image column.

        `label_column_name` is the name of the label column, if the user passed one.
        """
        if label_column_name is None:
            label_columns = self._find_label_columns_by_header()
        else:
            label_columns = self._find_columns_by_name(label_column_name)
        for column in self.conflicting_columns:
            if column not in label_columns:
                first, second = map(self._format_column_name, sorted([self.image_column, column]))
                raise ValueError(
                    f"the columns {first} and {second} of {self.path} both match the image files, but refer to "
                    "different images; name the correct column 'image' in the header row, or remove the other"
                )

    def _choose_equivalent_column(self, columns: list[int]) -> list[str]:
        """Return the values of one of `columns`. Raise ValueError unless all of them encode the same classes."""
        # A column of class names is preferred to an equivalent one of class numbers.
        candidates = sorted(map(self.get_column, columns), key=lambda values: values[0].isdecimal())
        combination_count = len(set(zip(*candidates, strict=True)))
        if not candidates or any(len(set(values)) < combination_count for values in candidates):
            raise ValueError(
                f"{self.path} has no single label column; name it with --label-column. {self._describe_columns()}"
            )
        return candidates[0]

    def _check_labels_are_categorical(self, labels: list[str]) -> None:
        """Raise ValueError if the automatically detected `labels` look like measurements or identifiers."""
        distinct_count = len(set(labels))
        is_mostly_distinct = len(labels) > MAX_UNCHECKED_ROWS and 2 * distinct_count > len(labels)
        is_measurement = not self._find_label_columns_by_header() and any(
            re.fullmatch(r"-?\d*[.,]\d+", label) for label in labels
        )
        if is_measurement or is_mostly_distinct:
            raise ValueError(
                f"{self.path} has {distinct_count:,} distinct labels, such as {labels[0]!r}, in {len(labels):,} "
                "rows; labels must be classes, so name their column with --label-column"
            )

    def _find_label_columns(self, column_name: str | None) -> list[int]:
        """Return the columns named `column_name`, or if that is None, all that may contain the labels."""
        if column_name is not None:
            return self._find_columns_by_name(column_name)
        if columns := self._find_label_columns_by_header():
            return columns
        split_column = self.find_split_column()
        return [column for column in self._list_data_columns() if column != split_column]

    def _find_label_columns_by_header(self) -> list[int]:
        """Return the columns whose header is a conventional name for labels."""
        return [
            column
            for column, name in enumerate(self.header)
            if column != self.image_column and _LABEL_HEADER.fullmatch(_normalize_header(name))
        ]

    def _find_columns_by_name(self, column_name: str) -> list[int]:
        """Return the columns named `column_name`, which is a number from 1 if the file has no header row."""
        if not self.header and column_name.isdecimal() and 1 <= int(column_name) <= self.column_count:
            return [int(column_name) - 1]
        columns = [
            column
            for column, name in enumerate(self.header)
            if normalize_name(name) == normalize_name(column_name)
        ]
        if not columns:
            raise ValueError(f"{self.path} has no column {column_name!r}. {self._describe_columns()}")
        return columns

    def _list_data_columns(self) -> list[int]:
        """Return the non-empty columns other than the image column and a data frame's row numbers."""
        return [
            column
            for column in range(self.column_count)
            if column != self.image_column
            and any(row[column] for row in self.rows)
            and not _has_row_number_header(self.header, column)
        ]

    def _decode_one_hot_columns(self, columns: list[int]) -> list[str] | None:
        """Return for each row the header of the one of `columns` that is 1, or None if they are not one-hot."""
        if not self.header:
            return None
        labels = []
        for row in self.rows:
            indicators = [normalize_integer(row[column]) for column in columns]
            if indicators.count("1") > 1 or not set(indicators) <= {"0", "1", ""}:
                return None
            if "1" in indicators:
                labels.append(self.header[columns[indicators.index("1")]])
            else:
                labels.append("")
        return labels

    def _format_column_name(self, column: int) -> str:
        return repr(self.header[column]) if self.header else str(column + 1)

    def _describe_columns(self) -> str:
        if self.header:
            return f"Its columns are {', '.join(map(repr, self.header))}"
        return "It has no header row, so its columns are numbered from 1"


def read_label_table(path: Path, index: ImageIndex) -> LabelTable | None:
    """Read the CSV file at `path`. Return None if none of its columns refers to an image in `index`."""
    rows = _read_rows(path)
    scores = _score_image_columns(rows, index)
    if not scores:
        return None
    image_column = max(scores, key=scores.__getitem__)
    header, data_rows = _separate_header(rows, image_column, index)
    conflicting_columns = tuple(
        column
        for column in scores
        if _is_ambiguous(scores[image_column], scores[column], _has_row_number_header(header, column))
        and _refer_to_different_images(data_rows, image_column, column, index)
    )
    return LabelTable(path, header, data_rows, image_column, conflicting_columns)


def _read_rows(path: Path) -> list[list[str]]:
    """Return the non-empty rows of the CSV file at `path`, with stripped values and padded to equal length."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB; keep only its image and label columns"
        )
    try:
        content = path.read_text("utf-8-sig")
        prefix = content[:SAMPLED_CHARACTER_COUNT]
        delimiter = max(DELIMITERS, key=lambda candidate: _count_aligned_rows(prefix, candidate))
        rows = _parse_rows(content, delimiter)
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"cannot read {path} ({error}); save it as CSV in UTF-8") from error
    column_count = max(map(len, rows), default=0)
    return [row + [""] * (column_count - len(row)) for row in rows]


def _parse_rows(content: str, delimiter: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True)
    stripped_rows = (list(map(str.strip, row)) for row in reader)
    return list(filter(any, stripped_rows))


def _count_aligned_rows(content: str, delimiter: str) -> int:
    """Return how many rows of `content` have the most common length above 1, when split at `delimiter`."""
    length_counts = Counter(len(row) for row in _parse_rows(content, delimiter) if len(row) > 1)
    return max(length_counts.values(), default=0)


def _score_image_columns(rows: list[list[str]], index: ImageIndex) -> dict[int, _ColumnScore]:
    """Return the score of each column that has file extensions, or over half as many matches as the best one."""
    sampled_columns = zip(*_sample_rows(rows), strict=True)
    matches = [set(filter(index.find_files, values)) for values in sampled_columns]
    max_match_count = max(map(len, matches), default=0)
    scores = {}
    for column, references in enumerate(matches):
        has_extensions = any(map(is_image_name, references))
        if has_extensions or 2 * len(references) > max_match_count:
            scores[column] = _ColumnScore(
                has_extensions, _find_header_evidence(rows, column), len(references)
            )
    return scores


def _sample_rows(rows: list[list[str]]) -> list[list[str]]:
    return rows[:: 1 + len(rows) // SAMPLED_ROW_COUNT]


def _find_header_evidence(rows: list[list[str]], column: int) -> _HeaderEvidence:
    """Return the strongest evidence among the leading values of `column`, any of which may be its header."""
    names = {_normalize_header(row[column]) for row in rows[:MAX_HEADER_ROWS]}
    if any(map(_IMAGE_HEADER.fullmatch, names - {"", "id"})):
        return _HeaderEvidence.IMAGE_LIKE
    if "id" in names:
        return _HeaderEvidence.PLAIN_ID
    return _HeaderEvidence.NONE


def _is_ambiguous(best: _ColumnScore, other: _ColumnScore, is_other_row_numbers: bool) -> bool:
    """Return whether neither extensions, headers nor match counts clearly favor the column `best` over `other`."""
    if best.has_extensions:
        return False
    if best.header_evidence > other.header_evidence and (
        best.header_evidence is _HeaderEvidence.IMAGE_LIKE or is_other_row_numbers
    ):
        return False
    return other.match_count >= MIN_AMBIGUOUS_MATCH_FRACTION * best.match_count


def _refer_to_different_images(rows: list[list[str]], first: int, second: int, index: ImageIndex) -> bool:
    """Return whether the columns `first` and `second` both match images in a sampled row, but different ones."""
    for row in _sample_rows(rows):
        first_files = index.find_files(row[first])
        second_files = index.find_files(row[second])
        if first_files and second_files and first_files != second_files:
            return True
    return False


def _separate_header(
    rows: list[list[str]], image_column: int, index: ImageIndex
) -> tuple[list[str], list[list[str]]]:
    """Return the header, which is empty if `rows` have none, and the data rows without repetitions of it."""
    first_match_index = next(
        row_index for row_index, row in enumerate(rows) if index.find_files(row[image_column])
    )
    header_index = _find_header_row(rows[:first_match_index], image_column)
    if header_index is None:
        return [], rows[first_match_index:]
    header = rows[header_index]
    return header, [row for row in rows[header_index + 1 :] if row != header]


def _find_header_row(leading_rows: list[list[str]], image_column: int) -> int | None:
    """Return the index of the header among `leading_rows`, which may also be titles and rows of missing images."""

    def score_row(row_index: int) -> tuple[int, int]:
        names = [_normalize_header(value) for value in leading_rows[row_index] if value]
        conventional_names = [
            name for name in names if _LABEL_HEADER.fullmatch(name) or _IMAGE_HEADER.fullmatch(name)
        ]
        return len(conventional_names), len(names)

    candidates = [
        row_index
        for row_index, row in enumerate(leading_rows)
        if len(row) - row.count("") > 1 and not is_image_name(row[image_column])
    ]
    return max(candidates, key=score_row, default=None)


def _has_row_number_header(header: list[str], column: int) -> bool:
    """Return whether `header` names `column` as a data frame names its row numbers."""
    return bool(header) and _ROW_NUMBER_HEADER.fullmatch(_normalize_header(header[column])) is not None


def _normalize_label(value: str) -> str:
    """Return the canonical spelling of the label `value`, or "" if it marks a missing value."""
    label = unicodedata.normalize("NFKC", value).strip("\0 ")
    if _MISSING_VALUE.fullmatch(label):
        return ""
    if re.fullmatch(r"\d(\.\d+)?[Ee]\+\d\d", label):  # numpy.savetxt writes every number in this notation.
        label = f"{float(label):.15g}"
    return normalize_integer(label)


def _normalize_header(name: str) -> str:
    return re.sub(r"[\W_]", "", normalize_name(name))
