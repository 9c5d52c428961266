"""Constraints that are within the limit on size, and cost far more than any real one."""

ENDLESS_TO_COMPILE = {"regex": "a?" * 60_000}
AMBIGUOUS = {"grammar": "start: s\ns: s s | s s s | /[a-z ]/"}
WIDE = {"json": {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(3000)}}}
