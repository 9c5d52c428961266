"""What the families keep between turns, and how much device memory that takes."""

import pytest
import torch

from lazyengine import LLM
from lazyengine.backends.native.sizes import NativeSizes
from lazyengine.core.scheduler import Scheduler
from lazyengine.device.base import Device
from lazyengine.engine.config import EngineConfig
from lazyengine.host.kv_store import BlockStore
from lazyengine.models.hf_config import describe
from tests.support.published_shapes import PUBLISHED
from tests.support.tiny import answer, random_tokens, save_tiny
from tests.support.tiny_families import FAMILIES


@pytest.fixture
def build(tmp_path, monkeypatch):
    """A model and its engine, which runs two steps ahead as on a GPU."""
    monkeypatch.setenv("LAZYENGINE_DEVICE", "cpu")
    monkeypatch.setattr(Device, "depth", 2)

    def build(name, **options):
        family, settings = FAMILIES[name]
        model = save_tiny(tmp_path, family, **settings)
        return LLM(tmp_path, skip_tokenizer_init=True, **options), model

    return build


@pytest.mark.parametrize(("name", "reused"), [("qwen3.5", 128), ("gemma4-unified", 191)])
def test_a_turn_goes_on_from_a_history_without_the_reasoning(build, name, reused):
    llm, model = build(name, kv_offloading_size=150_000 / 2**30)  # too little for all of the reasoning
    # The prompt ends by opening the reasoning, across a block's boundary. The template drops that later.
    history, opening = random_tokens(191), [1, 2]
    with llm.lease():
        answer(llm, model, [history + opening], 200)
    (second,) = answer(llm, model, [history + random_tokens(30, seed=1)], 3)
    assert second.leases[0].cold
    assert second.num_cached_tokens == reused


def test_a_state_is_kept_where_prompts_branch(build):
    llm, model = build("qwen3.5")
    system = random_tokens(70)
    outputs = [answer(llm, model, [system + random_tokens(100, seed=seed)], 1)[0] for seed in (1, 2, 3)]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 64]


def test_sliding_layers_hold_only_their_window(build, monkeypatch):
    llm, model = build("gemma3-text", kv_offloading_size=0)
    used, commit = [], Scheduler.commit

    def watched(self, step, outcome):
        if step.is_decode:
            used.append({group.window: group.pool.used for group in self.cache.groups})
        commit(self, step, outcome)

    monkeypatch.setattr(Scheduler, "commit", watched)
    answer(llm, model, [random_tokens(1000)], 5)
    assert used[0] == {70: 3, 0: 16}


def test_short_sequences_are_not_held_to_a_long_one_s_share_of_states(build, monkeypatch):
    llm, model = build("qwen3.5", kv_cache_memory_bytes=2 << 20)
    sizes, commit = [], Scheduler.commit
    monkeypatch.setattr(
        Scheduler, "commit", lambda *given: (sizes.append(len(given[1].spans)), commit(*given))
    )
    answer(llm, model, [random_tokens(3, seed=seed) for seed in range(30)], 2)
    assert max(sizes) == 30


def test_a_longrope_sequence_shares_no_keys_with_a_short_one(build):
    llm, model = build("phi3-longrope")
    outputs = [answer(llm, model, [random_tokens(200)[:length]], 1)[0] for length in (100, 101, 90, 130)]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 89, 101]


def published(name):
    return NativeSizes(describe(name, PUBLISHED[name]), EngineConfig(torch.bfloat16, 32768, 90, None))


@pytest.mark.parametrize(("name", "counts"), [("qwen3.5-9b", [682, 54]), ("gemma-4-12b", [136, 1365])])
def test_large_states_and_windows_leave_the_store_room_for_long_prefixes(name, counts):
    sizes = published(name)
    store = BlockStore(4 << 30, sizes.page_bytes, 64, sizes.store_shares)
    assert store.counts == counts
    assert store.offset(1, 0) == store.segment(0, counts[0] - 1)[1]
    assert store.segment(1, counts[1] - 1)[1] == len(store.arena) <= 4 << 30


def test_a_step_is_charged_for_the_experts_that_it_reads():
    cost = published("qwen3-30b-a3b").cost()
    assert cost.weight_bytes == pytest.approx(6.1e9, rel=0.01)
    assert cost.weight_bytes + cost.idle_bytes == pytest.approx(61e9, rel=0.01)
    assert 8 < cost.steps(1, 64, 0) / cost.steps(1, 1, 0) < 11
