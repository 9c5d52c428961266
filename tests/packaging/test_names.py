"""A search for a name finds one thing, and a folder says what it is for."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILES = [file for package in ("lazyengine", "kernels") for file in (ROOT / package).rglob("*.py")]


def test_no_two_classes_share_a_name():
    nodes = (node for file in FILES for node in ast.parse(file.read_bytes()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_each_folder_states_its_job():
    headers = {file.parent / "__init__.py" for file in FILES}
    assert [header for header in headers if not ast.get_docstring(ast.parse(header.read_bytes()))] == []
