from typing import Any, NamedTuple

import pytest

from lazyengine.transformers import AutoModelForCausalLM
from tests.support.letters import save_letters


class Pair(NamedTuple):
    """One model, as each library loads it."""

    folder: Any
    ours: Any
    theirs: Any
    tokenizer: Any


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("letters")
    theirs, tokenizer = save_letters(folder)
    tokenizer.padding_side = "left"
    return Pair(folder, AutoModelForCausalLM.from_pretrained(folder), theirs, tokenizer)
