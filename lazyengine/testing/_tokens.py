"""Visitor tokens: unsigned JWTs, since `spaces` decodes the payload of an X-IP-Token."""

import base64
import json
import time

HEADER = "x-ip-token"


def issue(visitor: str) -> str:
    # Linux has one monotonic clock for all processes, so the scheduler can tell the token's age.
    parts = {"alg": "none"}, {"visitor": visitor, "issued": time.monotonic()}
    return "".join(base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") + "." for p in parts)


def read(token: str) -> tuple[str, float] | None:
    """The visitor and the time of issue, or None if the token is not one of ours."""
    try:
        _, payload, _ = token.split(".")
        claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
        return str(claims["visitor"]), float(claims["issued"])
    except (ValueError, KeyError, TypeError):
        return None
