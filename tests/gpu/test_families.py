"""Each family in bf16 at a published model's width, with one layer of each kind."""

import pytest

from tests.support.gpu_subjects import build_subject, check_every_path
from tests.support.published_shapes import PUBLISHED

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", [*PUBLISHED][::-1])
def test_bf16_is_as_accurate_as_transformers(name, tmp_path):
    check_every_path(build_subject(name, tmp_path))


@pytest.mark.parametrize("name", ["qwen3.5-35b-a3b", "gemma-4-26b-a4b"])
def test_with_the_tiles_of_sm_120(name, tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYENGINE_KERNELS", "portable")
    check_every_path(build_subject(name, tmp_path))
