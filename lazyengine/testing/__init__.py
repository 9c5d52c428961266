"""ZeroGPU on your own machine: the real ``spaces`` package against a scheduler on loopback.

Importing this imports neither ``spaces`` nor Gradio nor torch, because ``simulate`` has to run first.
"""

from lazyengine.testing._records import Lease
from lazyengine.testing._simulator import Simulator, simulate
from lazyengine.testing._space import Space, run_space

__all__ = ["Lease", "Simulator", "Space", "run_space", "simulate"]
