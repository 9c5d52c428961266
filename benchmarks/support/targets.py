"""Compares figures with their targets."""

import math
import sys


class Targets:
    def __init__(self) -> None:
        self._missed: list[str] = []

    def check(self, name: str, value: float, least: float = -math.inf, most: float = math.inf) -> None:
        met = least <= value <= most
        target = f"at least {least:g}" if math.isfinite(least) else f"at most {most:g}"
        print(f"{name} is {value:g}, and should be {target}: {'met' if met else 'MISSED'}", flush=True)
        if not met:
            self._missed.append(name)

    def exit_if_missed(self) -> None:
        if self._missed:
            sys.exit(f"Missed: {', '.join(self._missed)}")
