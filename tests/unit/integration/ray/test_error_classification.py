"""Infrastructure failures are distinguished from the errors that a config causes."""

import pytest

from divnas_tune.integration.ray.error_classification import FailureKind, classify_error, summarize_error

TRACEBACK = 'ray::ImplicitFunc.train() (pid=1)\n  File "train.py", line 3, in train\n'
TRAIN_ERROR = "ray.train.WorkerGroupError: Training failed due to worker errors:\n[Rank 0 Error Snippet]:\n"


@pytest.mark.parametrize(
    ("error_text", "expected_kind"),
    [
        (TRACEBACK + "OSError: [Errno 122] Disk quota exceeded: 'model.pt'", FailureKind.STORAGE),
        (
            TRACEBACK + "SafetensorError: I/O error: No space left on device (os error 28)",
            FailureKind.STORAGE,
        ),
        (
            TRACEBACK + "RuntimeError: [enforce fail at inline_container.cc:626] . unexpected pos 64 vs 0",
            FailureKind.STORAGE,
        ),
        (TRACEBACK + "OSError: When uploading part: AWS Error NETWORK_CONNECTION", FailureKind.AMBIGUOUS),
        (
            TRACEBACK + "OSError: [Errno 5] Input/output error\n\nThe above exception...\nKeyError: 'x'",
            FailureKind.STORAGE,
        ),
        (TRACEBACK + "ray.exceptions.OwnerDiedError: Failed to retrieve object 00ff", FailureKind.NODE),
        (
            "The actor died unexpectedly.\nThe actor died because its node has died. Node Id: 1",
            FailureKind.NODE,
        ),
        (
            "Task was killed due to the node running low on memory.\nRefer to the documentation",
            FailureKind.CRASH,
        ),
        ("", FailureKind.CRASH),
        (TRACEBACK + '    raise ValueError("No space left on device")\nValueError: the node has died', None),
        (TRACEBACK + "FileNotFoundError: [Errno 2] No such file or directory: 'resnet9.pt'", None),
        (TRACEBACK + "torch.OutOfMemoryError: CUDA out of memory", None),
        (TRACEBACK + "Exception: the kernel is unavailable, and the worker died of preemption", None),
        (
            TRACEBACK
            + "train.<locals>.Unsupported: No space left on device in layer 3\nOSError: [Errno 28] x",
            None,
        ),
        (TRACEBACK + "AssertionError", None),
        (TRACEBACK + "RuntimeError: No CUDA GPUs are available", FailureKind.NODE),
        (
            TRACEBACK + "torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered",
            FailureKind.NODE,
        ),
        (TRACEBACK + "torch.AcceleratorError: CUDA error: device-side assert triggered", None),
        (
            TRACEBACK
            + TRAIN_ERROR
            + "A worker health check failed.\nThe actor died because its node has died.",
            FailureKind.NODE,
        ),
        (
            TRACEBACK + TRAIN_ERROR + "A worker health check failed.\nWorker exit type: SYSTEM_ERROR",
            FailureKind.CRASH,
        ),
        (TRACEBACK + TRAIN_ERROR + "Traceback (most recent call last):\nValueError: the node has died", None),
        (
            TRACEBACK + TRAIN_ERROR + "Traceback (most recent call last):\nOSError: [Errno 28] Full",
            FailureKind.STORAGE,
        ),
    ],
)
def test_the_summary_of_an_error_file_determines_its_kind(error_text, expected_kind):
    message = summarize_error(f"Failure # 1 (occurred at noon)\n{error_text}\n")
    assert classify_error(message) is expected_kind


@pytest.mark.parametrize(
    ("message", "expected_kind"),
    [
        ("OSError: 1000000 requested and 124984 written", FailureKind.STORAGE),
        ("sqlite3.OperationalError: database or disk is full", FailureKind.STORAGE),
        ("requests.exceptions.ConnectionError: the server went away", FailureKind.AMBIGUOUS),
        ("BrokenPipeError: [Errno 32] Broken pipe", FailureKind.AMBIGUOUS),
        ("ValueError: Connection refused between layers 2 and 3", None),
    ],
)
def test_a_stored_message_is_classified_by_its_exception_type(message, expected_kind):
    assert classify_error(message) is expected_kind
