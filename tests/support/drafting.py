"""Random models copy nothing, so tests of what becomes of drafts choose the proposals themselves."""

from lazyengine.core.speculation import PromptLookup, Proposal

NGRAM = {"method": "ngram"}


def guess_from(monkeypatch, outputs, wrong_every=7):
    """Engines now propose these answers, but for a wrong token at regular places."""
    texts = [output.prompt_token_ids + answer.token_ids for output in outputs for answer in output.outputs]

    def propose(self, tokens, count):
        text = next((text for text in texts if text[: len(tokens)] == tokens), [])
        places = range(len(tokens), len(tokens) + count)
        # Past an answer's end there are proposals too, which the engine must cut short by itself.
        return [Proposal(text[at] ^ (at % wrong_every == 0) if at < len(text) else 1, 1.0) for at in places]

    monkeypatch.setattr(PromptLookup, "propose", propose)


def tally(output):
    """The drafts of a call that were accepted, and those that were not."""
    accepted = sum(lease.accepted_tokens for lease in output.leases)
    return accepted, sum(lease.draft_tokens for lease in output.leases) - accepted
