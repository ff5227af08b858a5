"""Starts a Ray instance on this machine that listens only on loopback and makes no outbound connection."""

import logging
import os
import secrets
import site
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from divnas_tune.integration.ray.internals import LOOPBACK_OPTIONS, reload_loopback_settings
from divnas_tune.utils import processes
from divnas_tune.utils.environment import override_environment
from divnas_tune.utils.temporary_directory import create_scratch_directory


@contextmanager
def apply_offline_settings() -> Iterator[dict[str, str]]:
    """Set the environment variables that keep Ray offline, and yield those to set only while its processes start."""
    with ExitStack() as stack:
        # Socket paths are limited to about 100 characters, and macOS's default temporary directory uses half.
        parent_directory = os.environ.get("RAY_TMPDIR") or ("/tmp" if os.name == "posix" else None)
        scratch_directory = str(stack.enter_context(create_scratch_directory(parent_directory)))
        variables = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled:",
            "RAY_TMPDIR": scratch_directory,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Otherwise Ray writes a token into the home directory.
        }
        stack.enter_context(override_environment(variables))
        stack.enter_context(reload_loopback_settings())
        # Without this file in its home directory, Ray queries the cloud providers' metadata addresses.
        Path(scratch_directory, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            "HOME": scratch_directory,
            "USERPROFILE": scratch_directory,
            "PYTHONUSERBASE": site.getuserbase(),
        }


@contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Run a private Ray instance for the duration of a `with` block. `options` go to `ray.init`."""
    if ray.is_initialized():
        raise RuntimeError(
            "Ray is already running in this process; use it as it is, or call ray.shutdown() first"
        )
    runtime_env = dict(options.pop("runtime_env", None) or {})
    home_variables = dict.fromkeys(["HOME", "USERPROFILE"], str(Path.home()))
    runtime_env["env_vars"] = {**home_variables, **runtime_env.get("env_vars", {})}
    defaults = {"include_dashboard": False, "logging_level": logging.WARNING, **LOOPBACK_OPTIONS}
    with apply_offline_settings() as startup_variables, ExitStack() as stack:
        stack.enter_context(_run_reaper(startup_variables["HOME"]))
        stack.callback(ray.shutdown)
        with override_environment(startup_variables):
            ray.init(address="local", runtime_env=runtime_env, **{**defaults, **options})
        yield


@contextmanager
def _run_reaper(scratch_directory: str) -> Iterator[None]:
    """Kill the Ray processes that use `scratch_directory` when the block ends, or when this process dies.

    Ray's agents outlive a killed driver, so a child process handles that case. After an interrupted start or
    shutdown, Ray cannot find its processes either.
    """
    command = [sys.executable, "-P", processes.__file__, scratch_directory]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as reaper_process:
        try:
            yield
        finally:
            reaper_process.kill()  # A forked child may hold the reaper's standard input open.
            processes.kill_ray_processes(scratch_directory)
