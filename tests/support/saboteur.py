"""Kills the worker of each lease at a seeded random moment, from before it exists to after its last save."""

import ctypes
import itertools
import os
import random
import signal
import threading
from collections import Counter

from spaces.utils import SimpleQueue
from spaces.zero import client, wrappers

from lazyengine.core.scheduler import Scheduler
from lazyengine.device.base import Device
from lazyengine.host import kv_store
from lazyengine.worker import worker
from lazyengine.worker.loop import Loop
from lazyengine.worker.running_job import RunningJob
from tests.support.simulator import sim

# A worker dies on entering one of these, in one of its first so many calls.
SITES = {
    "starting": (wrappers, "worker_init", 1),
    "attaching": (worker, "open_device", 1),
    "restoring": (Device, "copy_in", 3),
    "in a step": (Scheduler, "commit", 60),
    "holding the table's lock": (kv_store, "_find", 8),
    "half way through a block": (Device, "copy_out", 3),
    "before publishing a block": (kv_store.StoreClient, "publish", 3),
    "between two frames": (SimpleQueue, "put", 30),
    "in the final save": (Loop, "_is_saved", 1),
    "before its report": (RunningJob, "done", 1),
}
MOMENTS = ["before it exists", "before it is sent its arguments", "before it reads them", *SITES]
MOMENTS += ["by the clock"] * 4


class Saboteur:
    """It serves one caller at a time, whose every lease gets a fresh worker."""

    def __init__(self, monkeypatch, seed):
        self.kills = Counter()
        self._random, self._main = random.Random(seed), os.getpid()
        self._plan, self._lease_s = [], 0.0
        self._moment, self._countdown, self._timer, self._misses = None, 0, None, 0
        for moment, (owner, name, _) in SITES.items():
            monkeypatch.setattr(owner, name, self._trapped(moment, getattr(owner, name)))
        self._real_schedule, self._real_worker = client.schedule, wrappers.Worker.__init__
        monkeypatch.setattr(client, "schedule", self._schedule)
        monkeypatch.setattr(wrappers.Worker, "__init__", lambda *arguments: self._fork(*arguments))

    def arm(self, kills, lease_s):
        """Plan that many kills, of leases that would take about `lease_s`. Every moment has its turn."""
        self._plan = list(itertools.islice(itertools.cycle(MOMENTS[::-1]), kills))
        self._random.shuffle(self._plan)
        self._lease_s = lease_s

    def has_more(self):
        """Take stock of the latest lease. A moment that it never reached comes again later, and earlier."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        if self._moment is not None and sim.leases()[-1].outcome == "done":
            self._plan.insert(0, self._moment)
            self._misses += 1
        elif self._moment is not None:
            self.kills[self._moment] += 1
            self._misses = 0
        self._moment = None
        return bool(self._plan)

    def _schedule(self, **call):
        self.has_more()
        grant = self._real_schedule(**call)
        self._moment = self._plan.pop() if self._plan else None
        share = self._random.random() / (1 + self._misses)
        if self._moment in SITES:
            self._countdown = int(share * SITES[self._moment][2])
        elif self._moment == "before it exists":
            sim.kill()
        elif self._moment == "by the clock":
            self._later(share * self._lease_s, sim.kill)
        return grant

    def _fork(self, child, *arguments):
        self._real_worker(child, *arguments)
        if self._moment == "before it is sent its arguments":
            child.process.kill()
            child._sentinel.join()
        elif self._moment == "before it reads them":
            os.kill(child.process.pid, signal.SIGSTOP)
            self._later(0.05, child.process.kill)

    def _later(self, seconds, function):
        self._timer = threading.Timer(seconds, function)
        self._timer.start()

    def _trapped(self, moment, function):
        def trap(*args, **kwargs):
            if self._moment == moment and os.getpid() != self._main:
                self._countdown -= 1
                if self._countdown < 0:
                    if moment == "half way through a block":
                        _, host, _, size = args
                        ctypes.memset(host, 0xFF, size // 2)  # NaN, which no reader could miss
                    os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return trap
