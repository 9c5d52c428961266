"""A Triton that lacks a private name of ours is refused before anything is compiled."""

import importlib.metadata

import pytest
import torch
import triton

from lazyengine import LazyEngineError
from lazyengine.backends.loading import precompile
from lazyengine.engine.config import EngineConfig
from lazyengine.internals.names import version
from lazyengine_kernels.runtime.launcher import Target

ON_A_GPU = EngineConfig(torch.bfloat16, 8192, 90, Target(90))


def test_the_installed_triton_has_every_name():
    assert precompile(ON_A_GPU, lambda target: set()) == {}


def test_a_missing_name_fails_with_both_versions(monkeypatch):
    monkeypatch.delattr(triton.compiler, "ASTSource")
    with pytest.raises(LazyEngineError) as caught:
        precompile(ON_A_GPU, lambda target: set())
    message = str(caught.value)
    assert f"lazyengine {version('lazyengine')} " in message
    assert f"triton {importlib.metadata.version('triton')}," in message
    assert "triton.compiler:ASTSource" in message
    assert "3.4 to 3.9" in message


def test_the_cpu_needs_none_of_them(monkeypatch):
    monkeypatch.delattr(triton.compiler, "ASTSource")
    assert precompile(EngineConfig(torch.float32, 8192, None, None), lambda target: set()) == {}
