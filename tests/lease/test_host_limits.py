"""A host with too little memory, and the doctor's report."""

import json
import re
import shutil
from pathlib import Path

import pytest

from lazyengine import OutOfMemory, SamplingParams
from lazyengine.backends import loading
from lazyengine.cli import doctor
from lazyengine.host import spill
from lazyengine.host.gpu import Card
from tests.support.tiny import LLAMA_8B

GIB = 1 << 30
PARAMS = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture
def host(monkeypatch):
    return lambda size: monkeypatch.setattr(loading, "available_bytes", lambda: size)


def test_the_block_store_shrinks_to_fit(host, caplog):
    host(20 * GIB)
    assert loading.place_on_host(16 * GIB, GIB) == (None, GIB) and not caplog.text
    assert loading.place_on_host(18 * GIB, None) == (None, GIB) and not caplog.text
    assert loading.place_on_host(16 * GIB, 64 * GIB) == (None, 2 * GIB)
    assert "cut to 2.00 GiB" in caplog.text


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("lease", ["inline", "process"])
def test_weights_that_do_not_fit_go_in_a_file(build, host, tmp_path, monkeypatch, caplog, lease):
    expected = build().generate([1, 2], PARAMS)[0].outputs
    host(100_000)
    monkeypatch.setattr(spill, "find_folder", lambda size: tmp_path)
    llm = build(lease=lease, kv_offloading_size=None)
    assert f"in a file under {tmp_path}" in caplog.text
    assert str(tmp_path) in Path("/proc/self/maps").read_text() and not list(tmp_path.iterdir())
    assert llm.generate([1, 2], PARAMS)[0].outputs == expected


def test_with_no_disk_either_they_are_refused(build, host, monkeypatch):
    host(100_000)
    monkeypatch.setattr(spill, "find_folder", lambda size: None)
    with pytest.raises(OutOfMemory, match=r"need [\d,]+ bytes of host memory, and 100,000 are available"):
        build()


def test_the_file_needs_a_real_disk_with_room(tmp_path, monkeypatch):
    temporary, cache, mounts = tmp_path / "tmp", tmp_path / "cache", tmp_path / "mounts"
    temporary.mkdir()
    cache.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    monkeypatch.setattr(spill.constants, "HF_HOME", str(cache))
    mounts.write_text("overlay / overlay rw 0 0\n")
    assert spill.find_folder(1, mounts) == temporary
    assert spill.find_folder(2 * shutil.disk_usage(tmp_path).total, mounts) is None
    mounts.write_text(f"overlay / overlay rw 0 0\ntmpfs {temporary} tmpfs rw 0 0\n")
    assert spill.find_folder(1, mounts) == cache


def rows(model):
    return {line[:14].strip(): line[14:] for line in doctor.report(model).splitlines()}


@pytest.mark.parametrize(
    ("capability", "free_gib", "kernels", "model", "fits"),
    [
        (90, 79, "Triton, compiled for sm_90", "bfloat16", "yes, with 131,072 of its 131,072"),
        (89, 20, "Triton, compiled for sm_89", "bfloat16", "yes, with 3"),
        (75, 14, "torch ops on the GPU: the GPU is sm_75", "float16", "no"),
    ],
)
def test_the_doctor_needs_only_a_config(
    host, tmp_path, monkeypatch, capability, free_gib, kernels, model, fits
):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    host(64 * GIB)
    monkeypatch.setattr(doctor, "_card", lambda: Card("A card", capability, 12080, 80 * GIB, free_gib * GIB))
    found = rows(str(tmp_path))
    assert found["GPU"] == f"A card, sm_{capability}, {free_gib}.0 GiB free of 80.0 GiB, driver for CUDA 12.8"
    assert found["Lease"] == "process" and found["Kernels"].startswith(kernels)
    assert found["Model"].endswith(f"15.0 GiB in {model}") and found["Fits"].startswith(fits)


def test_the_doctor_suggests_a_quantization_and_judges_it(host, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    host(64 * GIB)
    monkeypatch.setattr(doctor, "_card", lambda: Card("A card", 89, 12080, 12 * GIB, 12 * GIB))
    assert "Try --quantization" in doctor.report(str(tmp_path))
    assert re.search(r"5.4 GiB in int4.*Fits +yes", doctor.report(str(tmp_path), "int4"), re.DOTALL)


def test_the_doctor_reports_a_bad_model_below_the_machine(monkeypatch):
    monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")
    found = rows("./no-such-model")
    assert found["Lease"] == "inline" and found["torch"] and "no folder" in found["Problem"]
