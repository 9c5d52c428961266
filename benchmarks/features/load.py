"""How long `LLM(...)` takes from files on disk with an empty kernel cache, and its peak host memory.

python -m benchmarks.features.load 8b|1b|tiny [bf16] [fp8] [int4] [nvfp4]
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from benchmarks.support.records import Figures
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import config, write_config
from lazyengine import LLM
from lazyengine.models.hf_config import describe
from lazyengine.models.weight_map import list_weights


def write_checkpoint(folder: str, shape: str) -> None:
    """A file for each tensor."""
    files, noise = {}, (0.02 * torch.randn(1 << 20)).bfloat16()
    for weight in list_weights(describe(shape, config(shape)), torch.bfloat16, 1):
        for name, rows in weight.parts:
            files[name], size = f"{name}.safetensors", torch.Size((rows, *weight.shape[1:]))
            tensor = noise.repeat(-(-size.numel() // len(noise)))[: size.numel()].view(size)
            save_file({name: tensor}, Path(folder, files[name]))
    os.sync()
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def load(folder: str, shape: str, form: str) -> None:
    quantization = None if form == "bf16" else form
    figures = Figures(f"lazyengine {shape}:{form}" if quantization else f"lazyengine {shape}")
    for path in Path(folder).glob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    os.environ["TRITON_CACHE_DIR"] = str(Path(folder, form).absolute())
    before = psutil.Process().memory_info().rss
    start, spent = time.perf_counter(), time.process_time()
    llm = LLM(folder, skip_tokenizer_init=True, quantization=quantization)
    figures.emit("load_s", time.perf_counter() - start, cpu_s=round(time.process_time() - spent))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    size = llm._client.leases.model.weights.layout.size
    without_libraries = round((peak - before) / size, 3)
    figures.emit("peak_over_weights", peak / size, without_libraries=without_libraries, bytes=size)


def apart(function, *arguments: str) -> None:
    """Each in a process of its own, which has its own peak."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as folder:
        apart(write_checkpoint, write_config(folder, sys.argv[1], 131072), sys.argv[1])
        await_turn()
        for form in sys.argv[2:] or ["bf16"]:
            apart(load, folder, sys.argv[1], form)
