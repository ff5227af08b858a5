"""Recognition of the names that data sets use for their training, validation and test splits."""

import re

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"

AMBIGUOUS_SPLIT_NAMES = ("train", "training", "valid", "dev", "evaluation")
"""Words that are as likely to name a class as a split, as in bus and train, or valid and invalid."""

_SPLIT_PATTERNS = {
    TRAIN: "train|training|trainval",
    VALIDATION: "val|valid|validate|validation|dev|eval|evaluation",
    TEST: "test|tests|testing|holdout",
}
_STOP_WORD_PATTERN = "set|sets|data|dataset|images|imgs|img|split|folder"


def parse_split_name(name: str, *, is_strict: bool = False) -> str | None:
    """Return the split that `name` denotes, as in Training, seg_test or val2017, or None if it denotes none.

    With `is_strict`, `name` may contain no other significant word, which rules out test_tube.
    """
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word for word in words if not re.fullmatch(_STOP_WORD_PATTERN, word)]
    if is_strict and len(words) != 1:
        return None
    split_names = {
        split_name
        for split_name, pattern in _SPLIT_PATTERNS.items()
        for word in words
        if re.fullmatch(f"({pattern})({_STOP_WORD_PATTERN})?", word)
    }
    return split_names.pop() if len(split_names) == 1 else None
