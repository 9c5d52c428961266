"""What a chat Space does without us: `transformers.generate` inside `@spaces.GPU`.

python -m benchmarks.compare.transformers_peer 8b|1b|tiny

`spaces` packs the weights into the temporary folder. Point TMPDIR at RAM to keep the disk out of it.
"""

import queue
import sys
import threading
import time

from benchmarks.support.records import Figures
from benchmarks.support.turns import await_turn
from benchmarks.support.workloads import ANSWER, LONG, SAMPLED, SHORT, config, prompt
from lazyengine.testing import simulate

figures = Figures(f"transformers {sys.argv[1]}")
simulator = simulate(cold=True)

import spaces  # noqa: E402
import torch  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM  # noqa: E402


class Streamer(queue.Queue):
    def end(self) -> None:
        self.put(None)


def random_model(shape: str) -> torch.nn.Module:
    settings = AutoConfig.for_model(**config(shape), eos_token_id=None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(settings)
    noise = (torch.randn(10_000_019) * 0.02).bfloat16()
    for weight in model.parameters():
        for part in weight.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] if weight.ndim > 1 else torch.ones(len(part)))
    return model.eval()


# Left on, torch 2.11's cuDNN attention held the 1B to 14 tokens/s on an H100: too easy a peer.
torch.backends.cuda.enable_cudnn_sdp(False)
model = random_model(sys.argv[1]).to("cuda")


@spaces.GPU(duration=120)
def reply(tokens: list[int], length: int):
    streamer = Streamer()
    options = {"max_new_tokens": length, "do_sample": True, "streamer": streamer, **SAMPLED}
    ids = torch.tensor([tokens], device=simulator.device)
    threading.Thread(target=model.generate, args=(ids,), kwargs=options).start()
    streamer.get()  # the prompt
    while (token := streamer.get(timeout=100)) is not None:
        yield int(token)


def arrivals(length: int, answer: int) -> list[float]:
    tokens, start = prompt(length), time.perf_counter()
    return [time.perf_counter() - start for _ in reply(tokens, answer)]


spaces.zero.startup()  # what `launch()` does: pack the weights and report to the scheduler
simulator.configure(cold=False)
await_turn()
figures.emit("cold_first_s", arrivals(SHORT, ANSWER)[0])
figures.emit("cold_gpu_s", simulator.leases()[-1].held_s)
times = arrivals(SHORT, 64)
figures.emit("warm_first_512_s", times[0])
figures.emit("rate", (len(times) - 1) / (times[-1] - times[0]))
arrivals(LONG, 1)
figures.emit("warm_first_8192_s", arrivals(LONG, 1)[0])
