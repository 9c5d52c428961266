"""The check itself, on a made-up library."""

import importlib.metadata
import sys
import types

import pytest

from lazyengine import LazyEngineError
from lazyengine.internals.names import require

LIBRARY = """
import functools

flag = False

def decorate(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

class Base:
    @decorate
    def __init__(self):
        self._queue = []

class App(Base):
    @staticmethod
    def create():
        return lambda key: f"cookie-{key}"

def schedule(client):
    def handler():
        release = client.free
        return lambda: release("a title")
    return handler
"""
NAMES = {
    "flag": "made_up:flag",
    "create": "made_up:App.create",
    "_queue": "_queue in made_up:App",
    "cookie-": "cookie- in made_up:App",
    "release": "release in made_up",
    "a title": "a title in made_up",
}


def install(source, monkeypatch):
    module = types.ModuleType("made_up")
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, "made_up", module)


@pytest.mark.parametrize("word", NAMES)
def test_a_renamed_name_is_the_only_one_reported(word, monkeypatch):
    install(LIBRARY.replace(word, "renamed"), monkeypatch)
    with pytest.raises(LazyEngineError, match=f"which lacks {NAMES[word]}[.] "):
        require("made_up", "1.0", NAMES.values())


def test_another_objects_attribute_does_not_pass_for_a_local(monkeypatch):
    install(LIBRARY, monkeypatch)
    with pytest.raises(LazyEngineError, match="which lacks free in made_up"):
        require("made_up", "1.0", ["free in made_up"])


def test_the_message_gives_the_versions():
    with pytest.raises(LazyEngineError) as caught:
        require("pytest", "1.0 to 2.0", ["pytest.gone:name"])
    assert str(caught.value).startswith(f"lazyengine {importlib.metadata.version('lazyengine')} ")
    assert f"with pytest {pytest.__version__}, which lacks pytest.gone:name." in str(caught.value)
    assert str(caught.value).endswith("tested with: 1.0 to 2.0.")
