"""A Space's answers under the real `spaces` on a real GPU, pickled for test_changed_import.py to judge."""

import pickle
import sys
import threading
from pathlib import Path

from lazyengine.testing import simulate

simulator = simulate(cold=True)

import spaces  # noqa: E402
import torch  # noqa: E402

from lazyengine.host.gpu import cuda_started  # noqa: E402
from lazyengine.internals.spaces import tensors_in_memory  # noqa: E402
from lazyengine.transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer  # noqa: E402
from lazyengine.transformers._model import engine_of  # noqa: E402

folder, results_file = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
model = (
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda").to("cuda").eval()
)
TEXTS = ["the quick brown fox", "jumps"]
LONG = {"max_new_tokens": 40, "eos_token_id": None}


def encode(texts):
    return tokenizer(texts, padding=True, return_tensors="pt")


def streamed(device):
    """The criterion compares the ids with a tensor of its own on the GPU, while the engine decodes."""
    length = torch.tensor([len(TEXTS[0]) + 25]).to("cuda")
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    criteria = [lambda ids, scores: (ids >= 0).sum(1) >= length]
    arguments = {**encode(TEXTS[:1]).to(device), **LONG, "streamer": streamer, "stopping_criteria": criteria}
    threading.Thread(target=model.generate, kwargs=arguments).start()
    return "".join(streamer)


def sampled(text):
    """No other call starts with the text, so no cached block changes how its logits are rounded."""
    return model.generate(**encode([text]).to(model.device), do_sample=True, **LONG).tolist()


@spaces.GPU(duration=60)
def everything():
    results = {"streamed": [streamed("cuda"), streamed(model.device)], "unseeded": sampled("any")}
    for name, device in (("cuda", "cuda"), ("model.device", model.device)):
        inputs = encode(TEXTS).to(device)
        ids = model.generate(**inputs, **LONG)
        results[name] = ids.tolist()
        assert ids.device == inputs.input_ids.device
    torch.manual_seed(3)
    return results | {"seeded": sampled("seeded")}


results = {"workers": []}
for _ in range(2):
    results["workers"].append(everything())
    engine_of(model).llm.reset_prefix_cache()
results["own lease"] = model.generate(**encode(TEXTS), **LONG).tolist()
results |= {"packed": len(tensors_in_memory()), "cuda started": cuda_started()}
results["leases"] = [(lease.cold, lease.outcome) for lease in simulator.leases()]
Path(results_file).write_bytes(pickle.dumps(results))
