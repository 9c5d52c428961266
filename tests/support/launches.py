"""Runs an engine's kernels in Triton's interpreter, with two steps in flight as on a GPU."""

import os

import pytest

from lazyengine.backends.native.dry_run import find_variants
from lazyengine.device.base import Device
from lazyengine_kernels.runtime.launcher import Interpreter, Variant

interpreted = pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="the GPU tests cover this")


def interpret(monkeypatch):
    """For engines that are built from now on. The set that it returns fills with what they launch."""
    variants, launch = set(), Interpreter.__call__

    def note(self, kernel, grid, *arguments, **constants):
        variants.add(Variant.of(kernel, arguments, constants))
        launch(self, kernel, grid, *arguments, **constants)

    monkeypatch.setattr(Interpreter, "__call__", note)
    monkeypatch.setattr(Device, "depth", 2)
    monkeypatch.setenv("LAZYENGINE_KERNELS", "interpret")
    return variants


def foreseen(llm):
    return find_variants(llm._client.leases.model.sizes, llm._client.config.target)
