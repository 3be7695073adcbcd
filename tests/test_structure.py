"""Rules on the code's own shape that the import linter cannot state."""

import ast

from eaglekit.engines.catalogue import ENGINE_NAMES
from tests.support.paths import ROOT


def nodes(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            yield path.relative_to(ROOT), node


def is_engine_name(node):
    return isinstance(node, ast.Constant) and str(node.value).partition("@")[0] in ENGINE_NAMES


def test_only_engines_knows_an_engines_name():
    """A running server is found out by its protocol, and two layouts are named after engines."""
    knowing = {path.as_posix() for path, node in nodes("eaglekit") if is_engine_name(node)}
    outside = {path for path in knowing if not path.startswith("eaglekit/engines/")}
    assert outside == {"eaglekit/recording/server/client.py", "eaglekit/drafters/layouts/table.py"}


def test_no_test_module_is_imported():
    imported = [
        (path, f"{getattr(node, 'module', '')}.{alias.name}")
        for path, node in nodes("tests")
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    assert any("tests.support" in name for _, name in imported)
    assert [(path, name) for path, name in imported if ".test_" in name or "conftest" in name] == []
