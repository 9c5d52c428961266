"""The simulator of the tests in tests/zerogpu. Importing this puts the process in ZeroGPU mode for good."""

from lazyengine.testing import simulate

sim = simulate()
