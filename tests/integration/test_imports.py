"""Large libraries are imported only where they are needed."""

import pytest

from tests.helpers import run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("code", "absent_modules"),
    [
        (
            "from divnas_tune import Search; from search_spaces import *; Search(PNASSpace()).ask()",
            "ray torch",
        ),
        ("from divnas_tune import DiverseMBestSearcher", "torch PIL divnas_tune.training"),
        ("from divnas_tune.training import *", "ray"),
        ("import divnas_tune.cli.commands.search", "torch matplotlib"),
        ("from divnas_tune import write_report; import divnas_tune.cli.commands.distance", "ray torch"),
        (
            "from divnas_tune.cli.main import build_parser; build_parser().format_help()",
            "ray torch numpy psutil",
        ),
    ],
)
def test_an_import_does_not_load_unneeded_libraries(code, absent_modules):
    loaded_modules = run_python(f"{code}\nimport sys; print(*sys.modules)").split()
    assert set(absent_modules.split()).intersection(loaded_modules) == set()
