"""A Gradio server in this process, and its visitors under the simulator."""

import contextlib

from gradio_client import Client

from tests.support.simulator import sim


@contextlib.contextmanager
def serving(demo):
    try:
        yield demo.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True, ssr_mode=False)[1]
    finally:
        demo.close(verbose=False)


def visit(url, name):
    headers = {"X-IP-Token": sim.token(name)}
    return contextlib.closing(Client(url, headers=headers, verbose=False, analytics_enabled=False))
