"""How the views reach the engines that an author gives them."""

from typing import Any

from lazyengine.frontend.engine_client import EngineClient
from lazyengine.llm import LLM, client_of
from lazyengine.validation import as_list


def clients_of(given: Any) -> list[EngineClient]:
    """The clients of an LLM, or of a list of them. Empty if ``given`` is anything else."""
    llms = as_list(given)
    return [client_of(llm) for llm in llms] if all(isinstance(llm, LLM) for llm in llms) else []
