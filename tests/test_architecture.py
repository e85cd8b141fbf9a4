"""The shape that docs/architecture.md describes: layers, folders, and who may know what."""

import ast
import graphlib
import importlib.util
import re

import pytest

from tests.support.scripts import ROOT

# From the top. A module may import its own entry and those of lower rows, and no other of its own row.
LAYERS = [
    "__main__",
    "_commands _doctor joblib ray",
    "__init__",
    "_ray _worker_main",
    "_executor",
    "_submitter",
    "_features",
    "_pool _worker",
    "_launch _device",
    "_checkpoint _distributed",
    "_code",
    "_serialize",
    "_shm",
    "_protocol",
    "_os _scheduler",
    "_options _warnings",
    "_errors _ids _internals _ipython _stored_names _table _worker_info",
]
ROWS = {entry: row for row, entries in enumerate(LAYERS) for entry in entries.split()}
# A worker on a cluster's node imports the caller's modules through this.
ALLOWED = {("gpupool._worker_main.startup", "gpupool._ray.node.remote_importer")}
MOST_FILES = 15

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "gpupool").rglob("*.py"))
}
TREES = {module: ast.parse(path.read_bytes()) for module, path in FILES.items()}


def imported_by(module):
    """Each module that it imports, inside functions and for type checking too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(FILES[module].parent.relative_to(ROOT).parts)
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{source}.{alias.name}" if f"{source}.{alias.name}" in FILES else source


IMPORTS = sorted({(module, other) for module in FILES for other in imported_by(module) if other in FILES})


def entry_of(module):
    return (*module.split("."), "__init__")[1]


def test_every_entry_of_the_package_has_a_layer():
    assert {entry_of(module) for module in FILES} == set(ROWS)


def test_imports_run_downwards():
    crossing = [(one, other) for one, other in IMPORTS if entry_of(one) != entry_of(other)]
    assert len(crossing) > 100
    assert {pair for pair in crossing if ROWS[entry_of(pair[0])] >= ROWS[entry_of(pair[1])]} == ALLOWED


def test_there_is_no_circle_of_imports():
    graph = graphlib.TopologicalSorter()
    for module, other in IMPORTS:
        graph.add(module, other)
    assert len(list(graph.static_order())) > 100


def test_no_feature_imports_another():
    features = [(one, other) for one, other in IMPORTS if entry_of(one) == entry_of(other) == "_features"]
    assert features and [pair for pair in features if pair[0].split(".")[2] != pair[1].split(".")[2]] == []


def test_the_callers_modules_and_the_workers_never_import_each_other():
    def side(module):
        parts = set(module.split("."))
        return "caller" if parts & {"caller", "_pool"} else "worker" if parts & {"worker", "_worker", "node"} else None

    crossing = {(one, other) for one, other in IMPORTS if {side(one), side(other)} == {"caller", "worker"}}
    assert crossing == {("gpupool._ray.caller.reservation", "gpupool._ray.node.actor")}  # to name the actor's class


def test_the_scheduler_imports_no_threads_clocks_sockets_or_torch():
    pure = {"__future__", "bisect", "collections", "dataclasses", "enum", "heapq", "itertools", "math", "typing"}
    used = {other for module in FILES if entry_of(module) == "_scheduler" for other in imported_by(module)}
    outside = {other.partition(".")[0] for other in used if not other.startswith("gpupool._scheduler")}
    assert outside and outside <= pure


def modules_matching(pattern):
    return {module for module, path in FILES.items() if re.search(pattern, path.read_text("utf-8"))}


def test_only_these_folders_ask_which_system_this_is():
    asking = modules_matching(r"sys\.platform|os\.name|PORTABLE|hasattr\((os|signal|socket|select)\b|\bwin32\b")
    asking.remove("gpupool._ray.node.shared_cache")  # only to refuse any but Linux
    assert {entry_of(module) for module in asking} == {"_os", "_launch", "_worker_main"}


def test_other_packages_private_names_are_used_in_one_folder():
    packages = "atexit|cloudpickle|copyreg|multiprocessing|np|parametrize|random|subprocess|threading|torch|warnings"
    using = modules_matching(rf"(?<![\w.])({packages})(\.[a-z]+)*\._[A-Za-z]|from (?!gpupool)[\w.]+ import .*\b_[a-z]")
    assert {entry_of(module) for module in using} == {"_internals"}


@pytest.mark.parametrize("top", ["gpupool", "tests"])
def test_no_folder_has_too_many_files(top):
    folders = {path.parent for path in (ROOT / top).rglob("*.py")}
    counts = {folder: sum(path.name != "__init__.py" for path in folder.glob("*.py")) for folder in folders}
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def test_every_module_and_every_class_with_several_methods_says_what_it_is():
    silent = [module for module, tree in TREES.items() if not ast.get_docstring(tree)]
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            methods = isinstance(node, ast.ClassDef) and sum(isinstance(one, ast.FunctionDef) for one in node.body)
            if methods > 1 and not ast.get_docstring(node):
                silent.append(f"{module}.{node.name}")
    assert silent == []
