"""Writes the HTML report of a search without changing the user's home directory."""

from pathlib import Path

from divnas_tune.utils.environment import override_environment
from divnas_tune.utils.files import REPORT_NAME
from divnas_tune.utils.temporary_directory import create_scratch_directory


def write_report_page(source: Path, destination: Path | None = None) -> Path:
    """Write the report of the search at `source`, a directory or a journal, and return the page's path.

    `destination` is a file or an existing directory. The default is `report.html` in the search's directory.
    """
    if destination is None:
        destination = (source.parent if source.is_file() else source) / REPORT_NAME
    elif destination.is_dir():
        destination /= REPORT_NAME
    # By default, Matplotlib scans the system's fonts and caches the list in the home directory.
    with (
        create_scratch_directory() as scratch_directory,
        override_environment(
            {"MPLCONFIGDIR": str(scratch_directory), "MPL_IGNORE_SYSTEM_FONTS": "1", "MPLBACKEND": "svg"}
        ),
    ):
        from divnas_tune.report.page import write_report

        return write_report(source, destination)
