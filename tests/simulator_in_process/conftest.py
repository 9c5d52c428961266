"""Surroundings in which the simulator could do harm or go astray, were it not for its precautions.

They are why these tests cannot share the process of tests/zerogpu, which needs the user's Hub cache. They
also close the simulator, and need `spaces` not to have packed its tensors yet.
"""

import os
import socket

from tests.support.own_process import use_private_tmpdir


def pytest_collection(session):
    """This runs before the tests are imported, and not in pytest-xdist's controller."""
    home = use_private_tmpdir(session.config) / "scratch-home"
    home.mkdir()
    # Nothing listens at the proxy's address, so a request that went there would fail.
    deaf = socket.socket()
    deaf.bind(("127.0.0.1", 0))
    session.config.add_cleanup(deaf.close)
    os.environ.update(HOME=str(home), http_proxy=f"http://127.0.0.1:{deaf.getsockname()[1]}", no_proxy="")
