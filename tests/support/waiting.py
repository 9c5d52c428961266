import time


def eventually(condition):
    """Wait for what another process or thread brings about, and return it."""
    deadline = time.perf_counter() + 60  # some tests put time.monotonic() forward
    while not (value := condition()):
        assert time.perf_counter() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value
