import os


def refusing_fork(times):
    """`os.fork` as filelock's audit hook makes it behave while other threads fork."""
    fork, refusals = os.fork, iter(range(times))

    def refusing():
        if next(refusals, None) is not None:
            raise RuntimeError("os.fork is unsafe while filelock is changing descriptor ownership")
        return fork()

    return refusing
