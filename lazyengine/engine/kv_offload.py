"""Moves blocks between device pages and the host store. Saving runs behind the steps, in a thread."""

from __future__ import annotations

import queue
import threading

from lazyengine.core.blocks import BlockLoad
from lazyengine.core.kv_cache import BlockSave
from lazyengine.device.base import Device
from lazyengine.host.kv_store import StoreClient
from lazyengine_kernels.attention.paging import Pages


class KvOffloader:
    """``offered`` and ``collected`` count saves, which finish in order."""

    def __init__(self, device: Device, pages: list[Pages], client: StoreClient) -> None:
        self.offered = self.collected = 0
        self._device = device
        self._pages = pages
        self._client = client
        self._store = client.store
        self._waiting: queue.SimpleQueue[BlockSave | None] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[BlockSave | BaseException] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def load(self, loads: list[BlockLoad]) -> None:
        """Queue copies from the store, ahead of the step that needs them."""
        with self._device.ahead_of_upload():
            for group, slot, page in loads:
                size = self._store.block_bytes[group]
                self._device.copy_in(self._pages[group].pointer(page), self._pin(group, slot), size)

    def save(self, saves: list[BlockSave]) -> None:
        """Offer blocks that the device has finished computing. One that finds no slot is dropped."""
        if saves and self._thread is None:
            self._thread = threading.Thread(target=self._run, name="lazyengine-saver", daemon=True)
            self._thread.start()
        for save in saves:
            self._waiting.put(save)
        self.offered += len(saves)

    def collect(self, timeout: float = 0) -> list[BlockSave]:
        """The saves that have finished, waiting that long for the first."""
        saves: list[BlockSave] = []
        while self.collected < self.offered and (timeout or not self._finished.empty()):
            try:
                result = self._finished.get(timeout=timeout or None)
            except queue.Empty:
                break
            if isinstance(result, BaseException):
                raise result
            saves.append(result)
            self.collected += 1
            timeout = 0
        return saves

    def stop(self) -> None:
        """Finish the saves that are waiting, and end the thread until there are more."""
        if self._thread is not None:
            self._waiting.put(None)
            self._thread.join()
            self._thread = None

    def close(self) -> None:
        """Let go of every slot of the store. No copy may be running."""
        self._client.close()

    def _pin(self, group: int, slot: int) -> int:
        """The address of a slot, page-locked so that copies are fast."""
        self._device.pin_host(self._store.arena, *self._store.segment(group, slot))
        return self._store.arena.address + self._store.offset(group, slot)

    def _run(self) -> None:
        try:
            self._device.enter()
            while (save := self._waiting.get()) is not None:
                block, page = save
                if (slot := self._client.claim(block)) is not None:
                    source = self._pages[block.group].pointer(page)
                    size = self._store.block_bytes[block.group]
                    self._device.copy_out(self._pin(block.group, slot), source, size)
                    self._client.publish(block, slot)
                self._finished.put(save)
        except BaseException as error:
            self._finished.put(error)
