"""Each package imports only from the packages below it."""

import ast

import pytest

from tests.helpers import ROOT_DIRECTORY

ALLOWED_PACKAGES = {
    "search_spaces": [],
    "divnas_tune.utils": [],
    "divnas_tune.training": ["search_spaces", "divnas_tune.utils"],
    "divnas_tune.core": ["search_spaces", "divnas_tune.utils"],
    "divnas_tune.report": ["search_spaces", "divnas_tune.utils", "divnas_tune.core"],
    "divnas_tune.integration.optuna": ["search_spaces", "divnas_tune.utils", "divnas_tune.core", "optuna"],
    "divnas_tune.integration.ray": [
        *("search_spaces", "divnas_tune.utils", "divnas_tune.core", "divnas_tune.training", "ray"),
    ],
    "divnas_tune.pipeline": [
        *("search_spaces", "divnas_tune.utils", "divnas_tune.core", "divnas_tune.training", "ray"),
        *("divnas_tune.report", "divnas_tune.integration.ray"),
    ],
}
"""For each package, what it may import of this project, Ray and Optuna."""
RESTRICTED_ROOTS = ("divnas_tune", "search_spaces", "ray", "optuna")
FORBIDDEN_INNER_IMPORTS = {
    "divnas_tune.core.encoding": ["surrogates", "acquisition.functions", "sampling", "scheduling", "storage"],
    "divnas_tune.core.surrogates": ["sampling", "scheduling", "storage"],
    "divnas_tune.core.acquisition": ["sampling", "scheduling", "storage"],
    "divnas_tune.core.scheduling": ["sampling", "surrogates", "encoding", "storage"],
    "divnas_tune.core.sampling": ["storage"],
    "divnas_tune.core.storage": ["sampling", "scheduling", "surrogates"],
    "divnas_tune.training.data": ["trainer", "train_step", "model", "recipes", "export"],
}
"""For each inner package, the siblings that it must not import."""


def list_imports(package):
    """Return the relative path and the dotted name of everything that a module of `package` imports."""
    imports = []
    for path in (ROOT_DIRECTORY / package.replace(".", "/")).rglob("*.py"):
        relative_path = path.relative_to(ROOT_DIRECTORY).as_posix()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imports += [(relative_path, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                imports += [(relative_path, f"{node.module}.{alias.name}") for alias in node.names]
    assert imports
    return imports


def is_inside(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("package", ALLOWED_PACKAGES)
def test_a_package_imports_only_lower_layers(package):
    violations = [
        (path, name)
        for path, name in list_imports(package)
        if is_inside(name, RESTRICTED_ROOTS) and not is_inside(name, [package, *ALLOWED_PACKAGES[package]])
    ]
    assert violations == []


@pytest.mark.parametrize("package", FORBIDDEN_INNER_IMPORTS)
def test_an_inner_package_does_not_import_its_users(package):
    parent = package.rpartition(".")[0]
    forbidden = [f"{parent}.{name}" for name in FORBIDDEN_INNER_IMPORTS[package]]
    assert [(path, name) for path, name in list_imports(package) if is_inside(name, forbidden)] == []


def test_the_pipeline_does_not_depend_on_argparse():
    assert [
        path for path, name in list_imports("divnas_tune.pipeline") if is_inside(name, ["argparse"])
    ] == []


def test_only_one_module_imports_private_names_of_ray():
    paths = {
        path
        for path, name in list_imports("divnas_tune")
        if name.startswith("ray.") and any(marker in name for marker in ("._", ".impl.", ".execution."))
    }
    assert paths == {"divnas_tune/integration/ray/internals.py"}


def test_no_module_imports_the_former_paths_that_pickles_use():
    assert [
        path for path, name in list_imports("divnas_tune") if is_inside(name, ["divnas_tune.adapters"])
    ] == []
