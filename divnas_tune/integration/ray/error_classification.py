"""Classifies a trial's error by the types in its exception chain.

A message is read only where its type is too general to decide, and only if a library wrote that message.
"""

import errno
import re
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from ray import cloudpickle
from ray.tune.experiment import Trial

from divnas_tune.core.jobs import Result
from divnas_tune.integration.ray.tracebacks import (
    MAX_SUMMARY_LENGTH,
    RaisedException,
    extract_last_failure,
    join_message_lines,
    parse_exception_chain,
)

CONFIG_FAILURE = "config"
"""The stored `failure_kind` of an error that the trial's config caused."""


class InfrastructureError(RuntimeError):
    """Storage, a node or Ray keeps failing. The search is intact, and can be resumed."""


class FailureKind(Enum):
    """The kinds of failure that a trial's config may not have caused, in order of precedence.

    Each value is the stored `failure_kind`.
    """

    STORAGE = "storage"
    """A disk is full or broken."""
    NODE = "node"
    """A node, its objects or its GPU are lost."""
    AMBIGUOUS = "ambiguous"
    """An error such as a broken pipe or a refused connection, which an outage and a bad config both cause."""
    CRASH = "crash"
    """The worker process crashed or was killed."""


class Failure(NamedTuple):
    """A one-line `message` of a trial's error, and its `kind`, which is None if the config caused it."""

    message: str
    kind: FailureKind | None


class _ErrorPattern(NamedTuple):
    """Regular expressions for the whole type name, and for a part of the message, of an error of `kind`."""

    kind: FailureKind
    type_pattern: str
    message_pattern: str = ""

    def matches(self, exception: RaisedException) -> bool:
        """Return whether both patterns match `exception`."""
        has_type = re.fullmatch(self.type_pattern, exception.type_name) is not None
        return has_type and re.search(self.message_pattern, exception.message) is not None


def _get_error_numbers(names: str) -> set[int]:
    return {getattr(errno, name) for name in names.split()}


_STORAGE_ERROR_NUMBERS = _get_error_numbers("ENOSPC EDQUOT EIO EROFS ESTALE")
_AMBIGUOUS_ERROR_NUMBERS = _get_error_numbers(
    "EFBIG EACCES EMFILE ENFILE EPIPE ENOTCONN ECONNABORTED ECONNRESET ECONNREFUSED ETIMEDOUT "
    "ENETDOWN ENETUNREACH EHOSTUNREACH"
)
_LIBRARY_ERRORS = [
    _ErrorPattern(FailureKind.STORAGE, r"ray\.exceptions\.(OutOfDisk|ObjectStoreFull)Error"),
    _ErrorPattern(
        FailureKind.STORAGE,
        r"RuntimeError",
        r"PytorchStreamWriter failed|inline_container\.cc.*unexpected pos",
    ),
    _ErrorPattern(FailureKind.STORAGE, r"RuntimeError", r"^Unable to set up cluster storage"),
    # NumPy's error on a full disk.
    _ErrorPattern(FailureKind.STORAGE, r"OSError", r"^\d+ requested and \d+ written"),
    _ErrorPattern(
        FailureKind.STORAGE,
        r"(sqlite3|sqlalchemy\.exc)\.OperationalError",
        r"database or disk is full|disk I/O error",
    ),
    _ErrorPattern(
        FailureKind.NODE, r"ray\.exceptions\.(NodeDied|LocalRayletDied|OwnerDied|ActorUnavailable)Error"
    ),
    _ErrorPattern(
        FailureKind.NODE,
        r"ray\.exceptions\.(Object(Lost|FetchTimedOut|Reconstruction\w+)Error|\w+GroupRemoved)",
    ),
    _ErrorPattern(FailureKind.NODE, r"ray\.train\.[\w.]*(Preemption|WorkerGroupStartupTimeout)Error"),
    _ErrorPattern(FailureKind.NODE, r"([\w.]+\.)?UnusableDeviceError"),
    _ErrorPattern(
        FailureKind.NODE,
        r"RuntimeError|torch\.([\w.]+\.)?(AcceleratorError|DeferredCudaCallError)",
        r"^(No CUDA GPUs are available|CUDA driver initialization failed|Found no NVIDIA driver"
        r"|The NVIDIA driver on your system is too old|CUDA unknown error|Unexpected error from cudaGetDeviceCount"
        r"|CUDA error: (uncorrectable (ECC|NVLink)|no CUDA-capable device|system not yet initialized"
        r"|[^.]*busy or unavailable))",
    ),
    # pyarrow's errors from cloud storage.
    _ErrorPattern(FailureKind.AMBIGUOUS, r"OSError", r"AWS Error|google::cloud::Status|Azure Error"),
    # The errors of HTTP and database clients.
    _ErrorPattern(FailureKind.AMBIGUOUS, r"[\w.]*(Connection\w*Error|Connect(Error|Timeout))"),
    _ErrorPattern(FailureKind.AMBIGUOUS, r"ray\.exceptions\.(RaySystem|RuntimeEnvSetup|Rpc)Error"),
]
_WORKER_DEATH_TYPES = re.compile(
    r"ray\.exceptions\.(ActorDied|RayActor|WorkerCrashed|OutOfMemory)Error|ray\.train\.[\w.]*WorkerHealthCheck\w+"
)
_TRAIN_ERROR_TYPES = re.compile(r"ray\.train\.[\w.]*(WorkerGroup|Controller|TrainingFailed)Error")
"""Ray Train raises these for its workers' exceptions and for their deaths alike."""
_WORKER_DIED = "its worker died"
_WORKER_DEATH_MESSAGE = re.compile(
    rf"{_WORKER_DIED}|The (actor|worker) (died|is dead)|Worker exit type|Task was killed|worker health check"
)
_NODE_LOSS_MESSAGE = re.compile(
    r"node (has died|was terminated|has been marked dead)|actor's node was|raylet (has )?died|preempt"
    r"|is (temporarily )?unavailable|reuse requires|placement group was removed",
    re.IGNORECASE,
)
_OUT_OF_MEMORY = re.compile(
    r"out of memory: |[\w.]*MemoryError\b|(RuntimeError|torch\.AcceleratorError): "
    r".*(CUDA (error: )?out of memory|can't allocate memory|not enough memory|STATUS_ALLOC_FAILED)"
    rf"|{_WORKER_DIED}: .*low on memory"
)


def classify_failure(error_text: str, exception_type: type | None = None) -> Failure:
    """Classify `error_text`, the content of a trial's `error.txt`.

    `exception_type` is the class of the last exception, if known. The message is that of the exception which
    decides the kind, or else of the last one.
    """
    last_failure = extract_last_failure(error_text)
    chain = parse_exception_chain(last_failure)
    if not chain:  # An exception in the trial always has a type, so Ray wrote this text.
        reason = join_message_lines(last_failure.splitlines()) or "Ray gave no reason"
        return Failure(f"{_WORKER_DIED}: {reason}"[:MAX_SUMMARY_LENGTH], _classify_worker_death(reason))
    if exception_type and chain[-1].type_name.endswith(exception_type.__name__):
        chain[-1].exception_type = exception_type
    for kind in FailureKind:
        for exception in reversed(chain):
            if _classify_exception(exception) is kind:
                return Failure(str(exception), kind)
    return Failure(str(chain[-1]), None)


def read_failure(trial: Trial) -> Failure:
    """Classify the last error of `trial` from the files that Tune has just written on this machine."""
    # `trial.get_error` reads the copy in storage, which is not there until the next snapshot.
    path = Path(trial.error_file) if trial.error_file else None
    exception_type = None
    with suppress(Exception):  # Not every error is pickled, and not every pickled error loads.
        exception_type = type(cloudpickle.loads(Path(trial.pickled_error_file or "").read_bytes()).cause)
    return classify_failure(path.read_text() if path and path.exists() else "", exception_type)


def summarize_error(error_text: str) -> str:
    """Return the one-line message for `error_text`, the content of a trial's `error.txt`."""
    return classify_failure(error_text).message


def classify_error(message: str | None) -> FailureKind | None:
    """Classify a one-line `message` that an older journal stores without its kind. None if the config caused it."""
    if message and _WORKER_DEATH_MESSAGE.match(message):
        return _classify_worker_death(message)
    chain = parse_exception_chain(message or "")
    return _classify_exception(chain[0]) if chain else None


def is_infrastructure_failure(result: Result) -> bool:
    """Return whether the failed `result` may have a cause other than its config, so that a resume runs it again."""
    if result.failure_kind is None:
        return classify_error(result.error) is not None
    return result.failure_kind != CONFIG_FAILURE


def is_out_of_memory_error(message: str | None) -> bool:
    """Return whether `message`, which starts with the exception's type, reports a failed allocation."""
    return bool(_OUT_OF_MEMORY.match(message or ""))


def _classify_exception(exception: RaisedException) -> FailureKind | None:
    error_number = _find_error_number(exception)
    if error_number in _STORAGE_ERROR_NUMBERS:
        return FailureKind.STORAGE
    for pattern in _LIBRARY_ERRORS:
        if pattern.matches(exception):
            return pattern.kind
    if error_number in _AMBIGUOUS_ERROR_NUMBERS or exception.is_instance(ConnectionError):
        return FailureKind.AMBIGUOUS
    is_train_error = _TRAIN_ERROR_TYPES.fullmatch(exception.type_name)
    if _WORKER_DEATH_TYPES.fullmatch(exception.type_name) or (
        is_train_error and _WORKER_DEATH_MESSAGE.search(exception.message)
    ):
        return _classify_worker_death(exception.message)
    return None


def _find_error_number(exception: RaisedException) -> int | None:
    """Return the `errno` as `OSError`, pyarrow or a Rust extension such as safetensors formats it."""
    if exception.is_instance(Exception) and not exception.is_instance(OSError):
        pattern = r".*\(os error (\d+)\)"
    else:
        pattern = r"\[Errno (\d+)\]|.*\[errno (\d+)\]|.*\(os error (\d+)\)"
    match = re.match(pattern, exception.message)
    return int(next(filter(None, match.groups()))) if match else None


def _classify_worker_death(reason: str) -> FailureKind:
    """Ray uses one exception type for every death, and gives the cause only in the message `reason`."""
    if "low on memory" in reason:
        return FailureKind.CRASH
    return FailureKind.NODE if _NODE_LOSS_MESSAGE.search(reason) else FailureKind.CRASH
