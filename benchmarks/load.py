"""How long `LLM(...)` takes from files on disk with an empty kernel cache, and its peak host memory.

python benchmarks/load.py 8b|1b
"""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from workloads import config, emit, write_config

from lazyengine import LLM
from lazyengine.models.families import describe


def write_checkpoint(folder: str, shape: str) -> int:
    """A file for each tensor, dropped from the page cache. Returns the bytes written."""
    files, size = {}, 0
    for weight in describe(shape, config(shape)).weights(torch.bfloat16, 1):
        for name, rows in weight.parts:
            files[name] = f"{name}.safetensors"
            tensor = torch.full((rows, *weight.shape[1:]), 0.01, dtype=torch.bfloat16)
            save_file({name: tensor}, Path(folder, files[name]))
            size += tensor.nbytes
    os.sync()
    for name in files.values():
        with Path(folder, name).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return size


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as folder:
        size = write_checkpoint(write_config(folder, sys.argv[1], 131072), sys.argv[1])
        os.environ["TRITON_CACHE_DIR"] = str(Path(folder, "kernels").absolute())
        before, start = psutil.Process().memory_info().rss, time.perf_counter()
        llm = LLM(folder, skip_tokenizer_init=True)
        emit("build_s", time.perf_counter() - start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        emit("peak_over_weights", peak / size, without_libraries=round((peak - before) / size, 3))
