"""Reads the chain of exceptions from the text that Tune stores for a failed trial.

Pickling drops an exception's cause and context, so Ray's formatted traceback is the only record of the chain.
"""

import builtins
import re
from dataclasses import dataclass

MAX_SUMMARY_LENGTH = 500
_COLOR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_GROUP_PREFIX = re.compile(r"^ *[|+] ", re.MULTILINE)
"""The margin of the tracebacks inside an `ExceptionGroup`."""
_TRACEBACK_LINE = re.compile(
    r'\s+File ".*", line \d+|.*Traceback \(most recent call last\):$|.*\(\) \(pid=\d+'
)
_EXCEPTION_LINE = re.compile(r"(?P<type_name>[A-Za-z_][\w.<>]*)(\([\w.]+\))?(: ?(?P<message>.*))?")
_ACTOR_IDENTIFIER_LINE = re.compile(r"\t(class_name|actor_id|pid|name|namespace|ip): ")
_CHAIN_SEPARATOR = re.compile(r"The above exception|During handling of the above exception|\s*\+?-+")


@dataclass
class RaisedException:
    """One exception of a chain. `type_name` is as a traceback prints it, such as `ray.exceptions.NodeDiedError`."""

    type_name: str
    message: str
    exception_type: type | None = None
    """The class itself, where it is known."""

    def is_instance(self, base: type) -> bool:
        """Return whether the exception is known to derive from the built-in class `base`."""
        exception_type = self.exception_type or getattr(builtins, self.type_name, None)
        return isinstance(exception_type, type) and issubclass(exception_type, base)

    def __str__(self) -> str:
        return f"{self.type_name}: {self.message}".removesuffix(": ")[:MAX_SUMMARY_LENGTH]


def extract_last_failure(error_text: str) -> str:
    """Return the last entry of `error_text`, a trial's `error.txt`. Each of Tune's retries appends an entry."""
    entries = re.split(r"^Failure # \d+ \(occurred at .*\)\n", error_text, flags=re.MULTILINE)
    return _COLOR_CODE.sub("", entries[-1])


def parse_exception_chain(traceback_text: str) -> list[RaisedException]:
    """Return the exceptions in `traceback_text`, innermost first. Ray's reports of a dead worker hold none."""
    chain: list[RaisedException] = []
    is_expecting_exception = True
    is_in_message = False
    for line in _GROUP_PREFIX.sub("", traceback_text).splitlines():
        if is_expecting_exception and (match := _EXCEPTION_LINE.fullmatch(line)):
            chain.append(RaisedException(match["type_name"], (match["message"] or "").strip()))
            is_expecting_exception = False
            is_in_message = True
        elif _TRACEBACK_LINE.match(line) or _CHAIN_SEPARATOR.match(line):
            is_expecting_exception = True
            is_in_message = False
        elif is_in_message:
            chain[-1].message = join_message_lines([chain[-1].message, line])
        elif line and not line[0].isspace():
            is_expecting_exception = False
    return chain


def join_message_lines(lines: list[str]) -> str:
    """Return `lines` as one line, without the identifiers that Ray lists for an actor."""
    return " ".join(line.strip() for line in lines if line.strip() and not _ACTOR_IDENTIFIER_LINE.match(line))
