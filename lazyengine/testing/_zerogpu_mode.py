"""Putting this process in ZeroGPU mode, which `spaces` decides once, when it is imported."""

import contextlib
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from multiprocessing.context import ForkProcess
from typing import Any

from lazyengine.testing._card import ABSENT, SimulatedCard, find_card
from lazyengine.testing._control import LOOPBACK, Link
from lazyengine.testing._processes import die_with_scheduler

DURATION_FACTOR = 1.5  # as on today's `large` GPU

_card: SimulatedCard | None = None  # set once `spaces` has been imported by us


def check_possible() -> None:
    if _card is None and "spaces" in sys.modules:
        raise RuntimeError(
            "`spaces` is already imported, and it chooses ZeroGPU mode only on import. Call simulate() "
            "before importing spaces, gradio or the engine, or use run_space(), which starts a new process."
        )


def enter(link: Link) -> None:
    """Send this process's `@spaces.GPU` calls to the scheduler behind ``link``."""
    global _card
    offload_dir = os.path.join(link.folder, "tensors")
    os.environ.update(
        SPACES_ZERO_GPU="true",
        SPACES_ZERO_DEVICE_API_URL=link.url,
        ZEROGPU_V2="true",
        # `spaces` empties the first, and deletes the weight files that match the second.
        ZEROGPU_OFFLOAD_DIR=offload_dir,
        ZEROGPU_MMAP_AUTOPRUNE_PATTERN=os.path.join(link.folder, "nothing"),
        GRADIO_ANALYTICS_ENABLED="False",
        HF_HUB_DISABLE_TELEMETRY="1",
    )
    _bypass_proxies()
    if _card is None:
        _card = _import_spaces()

    from spaces.config import Config
    from spaces.zero import wrappers

    class WorkerProcess(ForkProcess):
        def run(self) -> None:
            # The scheduler cannot kill a worker that has not reported to it yet.
            die_with_scheduler(link.lifeline)
            super().run()

    Config.zero_device_api_url, Config.zerogpu_offload_dir = link.url, offload_dir
    wrappers.Process = WorkerProcess
    link.ask("facts", gpu_uuid=_card.uuid)


def _bypass_proxies() -> None:
    exempt = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    if exempt != "*" and LOOPBACK not in exempt.split(","):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},{LOOPBACK}".lstrip(",")))


def _import_spaces() -> SimulatedCard:
    import torch

    built_for = torch.version.cuda
    card = (find_card() if built_for else None) or ABSENT
    if built_for is None:  # `spaces` expects three things that a CPU build of torch lacks
        vars(torch.version)["cuda"] = "12.8"
        vars(torch._C)["_cuda_init"] = None
        vars(torch.cuda)["_is_in_bad_fork"] = bool
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Error while reading infos from Nvidia driver")
            from spaces.zero import config, wrappers
    finally:
        torch.version.cuda = built_for

    config.get_config()["duration_factor"] = DURATION_FACTOR
    vars(wrappers)["debug"] = lambda *args: None  # two lines of pipe numbers for every fork
    _report(card)
    _hang_up_on_leaving_queue()
    if card is ABSENT:
        from lazyengine.testing import _cpu_worker

        os.environ["LAZYENGINE_DEVICE"] = "cpu"
        _cpu_worker.install()
    return card


def _report(card: SimulatedCard) -> None:
    """Kernels are compiled in the main process, for the capability that `spaces` reports there."""
    from spaces.zero.torch import patching

    vars(patching).update(CUDA_DEVICE_NAME=card.name, CUDA_DEVICE_CAPABILITY=card.capability)
    major, minor = card.capability
    vars(patching.CUDA_DEVICE_PROPERTIES).update(name=card.name, major=major, minor=minor)


def _hang_up_on_leaving_queue() -> None:
    """Workers inherit the sockets of queued calls, so closing one would not tell the scheduler."""
    from spaces.zero import api

    read_events = api.sse_stream

    def sse_stream(response: Any) -> Iterator[Any]:
        connection = response.extensions["network_stream"].get_extra_info("socket")
        events = read_events(response)
        try:
            for event in events:  # noqa: UP028 (`yield from` would close the socket before our shutdown)
                yield event
        finally:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            events.close()

    vars(api)["sse_stream"] = sse_stream
