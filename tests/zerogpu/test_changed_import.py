"""The apps in `apps/` under the real `spaces`: as they are written for transformers, and with our import."""

import contextvars
import gc
import inspect
import re
import threading
from pathlib import Path

import pytest
import torch

from lazyengine import LLM, InvalidRequest, SamplingParams
from lazyengine.internals.spaces import tensors_in_memory
from lazyengine.transformers import AutoModelForCausalLM, AutoTokenizer, PeftModel, TextIteratorStreamer
from tests.support.leases import aside
from tests.support.letters import save_letters
from tests.support.simulator import sim
from tests.support.tiny_adapters import RECIPES, save_adapter
from tests.support.tiny_towers import TOWERS, save_seeing

APPS = {path.stem: path for path in sorted(Path(__file__).with_name("apps").glob("*.py"))}
MESSAGE = "tell me a story"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By the environment variable that names each."""
    root = tmp_path_factory.mktemp("apps")
    found = {name: root / name for name in ("TEXT_MODEL", "GPT2_MODEL", "VISION_MODEL", "POET", "SQL")}

    def save():
        base, _ = save_letters(found["TEXT_MODEL"], hidden_size=128, intermediate_size=128)
        save_letters(found["GPT2_MODEL"], "gpt2")
        for name, recipe in RECIPES.items():
            save_adapter(base, found[name.upper()], **recipe)

    aside(save)
    return found


@pytest.fixture
def visit(folders, monkeypatch):
    """Starts an app, and returns its answer and how many tensors it has given `spaces` to pack."""
    for name, folder in folders.items():
        monkeypatch.setenv(name, str(folder))

    def run(name, changed):
        source = APPS[name].read_text()
        if changed:
            source = re.sub(r"(?m)^from (transformers|peft) ", "from lazyengine.transformers ", source)
            source = source.replace("\nimport transformers\n", "\nfrom lazyengine import transformers\n")
        earlier = len(tensors_in_memory())
        app = {"__name__": name}
        try:
            exec(compile(source, APPS[name], "exec"), app)
            answer = app["respond"](MESSAGE)
            return list(answer) if inspect.isgenerator(answer) else answer, len(tensors_in_memory()) - earlier
        finally:
            app.clear()  # `spaces` keeps the function for good, and would move its model into every worker
            if not changed:
                gc.collect()

    return run


@pytest.mark.parametrize("name", APPS)
def test_an_app_gives_the_same_answer_with_each_import(visit, folders, leases, name):
    if name == "vision":
        aside(lambda: save_seeing(folders["VISION_MODEL"], TOWERS["idefics3"]))
    expected, _ = visit(name, changed=False)
    answer, packed = visit(name, changed=True)
    assert answer == expected
    assert packed == (1 if name == "merged_adapter" else 0)  # its own STOP_IDS
    assert [lease.outcome for lease in leases()] == ["done"] * 2
    if name == "streaming_chat":
        assert answer[-1].endswith("[stopped]")
    elif name == "tool_loop":
        assert [message["role"] for message in answer].count("tool") == 3


def test_four_bits_with_adapters_are_our_int4_with_live_adapters(visit, folders, monkeypatch, caplog):
    monkeypatch.setenv("IN_4_BITS", "1")
    answers, packed = visit("peft_switching", changed=True)
    assert sum("bitsandbytes" in record.getMessage() for record in caplog.records) == 1
    modules = {name: folders[name.upper()] for name in RECIPES}
    llm = LLM(folders["TEXT_MODEL"], quantization="int4", lora_modules=modules)
    params = SamplingParams(temperature=0, max_tokens=8)
    outputs = llm.generate([MESSAGE] * 3, params, lora_request=[None, "sql", "poet"], use_tqdm=False)
    llm.close()
    assert list(answers.values()) == [[each.prompt_token_ids + each.outputs[0].token_ids] for each in outputs]
    assert len({str(ids) for ids in answers.values()}) == 3
    assert packed == 0


@pytest.fixture(scope="module")
def model(folders):
    return AutoModelForCausalLM.from_pretrained(folders["TEXT_MODEL"], device_map="cuda")


def test_without_a_decorator_it_takes_its_own_lease_and_survives_a_kill(model, folders, leases, kill_at):
    tokenizer = AutoTokenizer.from_pretrained(folders["TEXT_MODEL"])
    arguments = {**tokenizer(MESSAGE, return_tensors="pt").to("cuda"), "eos_token_id": None}
    with sim.visitor("ann"):
        ids = model.generate(**arguments)
        assert ids.device.type == "cuda"
        kill_at(8)
        streamer = TextIteratorStreamer(tokenizer, timeout=120)
        arguments = {"input_ids": arguments["input_ids"].cpu(), "eos_token_id": None, "streamer": streamer}
        thread = threading.Thread(
            target=contextvars.copy_context().run, args=[model.generate], kwargs=arguments
        )
        thread.start()
        assert "".join(streamer) == tokenizer.decode(ids[0].tolist())
        thread.join()
    assert [(lease.visitor, lease.outcome) for lease in leases()] == [
        ("ann", outcome) for outcome in ("done", "failed", "done")
    ]


def test_fresh_workers_sample_alike_only_once_torch_is_seeded(model, monkeypatch):
    import spaces

    # Other tests have seeded this process.
    monkeypatch.setattr("lazyengine.transformers._settings._SEED_AT_IMPORT", 2**63)
    torch.manual_seed(2**63)

    @spaces.GPU
    def sample():
        arguments = {"inputs": torch.tensor([[5]]), "do_sample": True, "eos_token_id": None}
        unseeded = model.generate(**arguments).tolist()
        torch.manual_seed(7)
        return unseeded, model.generate(**arguments).tolist()

    first, second = sample(), sample()
    assert first[0] != second[0]
    assert first[1] == second[1]


def test_what_would_load_weights_in_a_worker_is_refused_and_harms_nothing(model, folders):
    import spaces

    @spaces.GPU
    def load():
        for attempt in (
            lambda: AutoModelForCausalLM.from_pretrained(folders["TEXT_MODEL"]),
            lambda: PeftModel.from_pretrained(model, folders["POET"]),
            model.half,
        ):
            with pytest.raises(InvalidRequest, match="Move that line to the top level"):
                attempt()
        return list(model.generate(torch.tensor([[5]]), max_new_tokens=2, eos_token_id=None).shape)

    assert load() == [1, 3]
