"""Authors work on macOS and Windows, which lack much of what a Space has."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.support.tiny import save_tiny

ROOT = Path(__file__).parents[2]
SCRIPT = """
import json, mmap, os, sys

for name in ("triton", "fcntl"):
    sys.modules[name] = None
for name in ("memfd_create", "fork", "forkpty", "sched_getaffinity"):
    vars(os).pop(name, None)

import torch  # its build for Linux needs these

for name in ("MAP_ANONYMOUS", "MAP_PRIVATE", "MAP_SHARED", "PROT_READ", "PROT_WRITE"):
    vars(mmap).pop(name, None)

from lazyengine import *
from lazyengine.backends import loading
from lazyengine.device import base

base.available_bytes = loading.available_bytes = lambda: None  # there is no /proc
llm, params = LLM(sys.argv[1]), SamplingParams(temperature=0, max_tokens=6)
messages = [{"role": "user", "content": "Hi"}]
with llm.lease():
    (first,) = llm.chat(messages, params)
(second,) = llm.chat(messages, params)
chat_interface(llm)
llm.close()
answers = [output.outputs[0].token_ids for output in (first, second)]
print(json.dumps([first.prompt_token_ids, answers, second.num_cached_tokens]))
"""


def test_it_answers_without_triton_memfd_fcntl_or_fork(tmp_path):
    model = save_tiny(tmp_path, tokenizer=True, tie_word_embeddings=False)
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "kernels")))
    environment = os.environ | {"LAZYENGINE_DEVICE": "cpu", "PYTHONPATH": paths}
    run = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], env=environment, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    prompt, answers, cached = json.loads(run.stdout)
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=6)
    assert answers == [expected[0, len(prompt) :].tolist()] * 2
    assert cached == len(prompt) - 1
