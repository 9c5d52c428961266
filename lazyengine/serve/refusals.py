"""Errors as OpenAI's clients expect them."""

from __future__ import annotations

import json
import logging
import math
import traceback
from collections.abc import Mapping

from starlette.responses import Response

from lazyengine.errors import InvalidRequest, LazyEngineError, LeaseLost, LeaseRefused, OutOfMemory

logger = logging.getLogger("lazyengine")

# For a refusal in which ZeroGPU names no wait.
_RETRY_AFTER_S = 60
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class Refusal(Exception):
    """A request that is answered with an error. ``param`` is the field at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @classmethod
    def of(cls, error: Exception) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if isinstance(error, InvalidRequest):
            return cls(400, str(error))
        if isinstance(error, LeaseRefused):
            wait = {"Retry-After": str(math.ceil(error.retry_after or _RETRY_AFTER_S))}
            if error.retry_after is not None or "exceeded" in error.title:
                return cls(429, str(error), code="insufficient_quota", headers=wait)
            return cls(503, str(error), code="lease_refused", headers=wait)
        if isinstance(error, LeaseLost | OutOfMemory):
            return cls(
                503, str(error), code="lease_lost" if isinstance(error, LeaseLost) else "out_of_memory"
            )
        # An exception's message may quote a prompt, so the log gets only its type and place.
        cause = error.__cause__ or error
        place = "".join(traceback.format_tb(cause.__traceback__ or error.__traceback__))
        logger.error("A request failed with %s:\n%s", type(cause).__name__, place)
        return cls(500, str(error) if isinstance(error, LazyEngineError) else "The server failed.")

    def body(self) -> bytes:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error}).encode()

    def response(self) -> Response:
        return Response(self.body(), self.status, self.headers, "application/json")
