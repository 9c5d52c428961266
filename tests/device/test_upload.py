"""The upload's threads, on a fake driver whose copies happen only when something waits for them."""

import threading

import numpy as np
import pytest
import torch

from lazyengine.device import upload as upload_module
from lazyengine.device.cuda import CudaDevice
from lazyengine.device.upload import CudaUpload
from lazyengine.host.arena import Arena
from lazyengine.host.heartbeat import Heartbeat
from lazyengine.weights.layout import HostWeights, WeightLayout, WeightSpec
from lazyengine_kernels.runtime.driver import CudaError
from lazyengine_kernels.runtime.launcher import Target
from tests.support.fake_driver import LAUNCH_FAILED, OUT_OF_MEMORY

pytestmark = pytest.mark.timeout(60)

SLOT = 256
PIECE = 4 * SLOT
RAGGED = 5 * PIECE + SLOT + 7  # six pieces, of which the last ends inside a slot
BOTH_PATHS = pytest.mark.parametrize("huge_pages", [True, False], ids=["page-locked", "ring"])


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(upload_module, "_LOCKED_PIECE", PIECE)
    monkeypatch.setattr(upload_module, "_RING_PIECE", PIECE)
    monkeypatch.setattr(upload_module, "_RING_SLOT", SLOT)
    monkeypatch.setattr(upload_module, "usable_cores", lambda: 3)


@pytest.fixture
def gate():
    """Hooks block on this until a test sets it."""
    gate = threading.Event()
    yield gate
    gate.set()


@pytest.fixture
def start(context, stream, gate):
    uploads = []

    def start(weights, heartbeat=None):
        memory = torch.zeros(len(weights.arena), dtype=torch.uint8)
        uploads.append(CudaUpload(context, stream, weights, memory, heartbeat or Heartbeat()))
        return uploads[-1]

    yield start
    gate.set()
    for upload in uploads:
        upload.abandon()


def random_weights(size, huge_pages, layout=()):
    """None of their bytes is zero, as all of the device's are at first."""
    arena = Arena(size)
    arena.bytes[:] = np.random.default_rng(0).integers(1, 256, size)
    return HostWeights(WeightLayout(list(layout)), arena, huge_pages)


def arrived(upload, weights):
    """The numbers of the pieces that are whole on the device."""
    same = upload.memory.numpy() == weights.arena.bytes
    return [at // PIECE for at in range(0, len(same), PIECE) if same[at : at + PIECE].all()]


def wait_for(gate):
    """A hook that holds its call back."""
    return lambda *arguments: gate.wait() and None


@BOTH_PATHS
@pytest.mark.parametrize("size", [1, PIECE, 4 * PIECE, RAGGED])
def test_every_byte_arrives_once(cuda, start, huge_pages, size):
    weights = random_weights(size, huge_pages)
    heartbeat = Heartbeat()
    upload = start(weights, heartbeat)
    upload.join()
    assert upload.memory.numpy().tobytes() == weights.arena.bytes.tobytes()
    assert sum(copy.size for copy in cuda.copies) == size
    assert {copy.source_kind for copy in cuda.copies} == {"locked" if huge_pages else "pinned"}
    assert upload.finished is not None
    assert (heartbeat.percent_uploaded, heartbeat.phase) == (100, "prefill")


@pytest.mark.parametrize("refused", [0, 3])
def test_the_ring_takes_over_from_a_lock_that_is_refused(cuda, context, start, monkeypatch, refused):
    monkeypatch.setattr(upload_module, "_LOCKING_THREADS", 1)
    weights = random_weights(RAGGED, huge_pages=True)
    cuda.before["cuMemHostRegister_v2"] = lambda address, size, flags: (
        OUT_OF_MEMORY if address == weights.arena.address + refused * PIECE else None
    )
    upload = start(weights)
    upload.join()
    assert arrived(upload, weights) == list(range(6))
    kinds = {
        ((copy.destination - upload.memory.data_ptr()) // PIECE, copy.source_kind) for copy in cuda.copies
    }
    assert kinds == {(piece, "locked" if piece < refused else "pinned") for piece in range(6)}
    context.close()
    assert cuda.live() == []


def test_after_a_refusal_an_upload_has_the_rings_threads_and_locks_nothing(cuda, start, gate, caplog):
    asked = []
    cuda.before["cuMemHostRegister_v2"] = lambda *arguments: asked.append(arguments) or OUT_OF_MEMORY
    weights = random_weights(RAGGED, huge_pages=True)
    start(weights).join()
    asked.clear()
    cuda.before["cuStreamSynchronize"] = wait_for(gate)
    later = start(weights)
    assert len(upload_threads()) == 3
    gate.set()
    later.join()
    assert (arrived(later, weights), asked) == (list(range(6)), [])
    assert caplog.text.count("refused page-locking") == 1


def test_a_ring_slot_is_not_reused_before_its_copy_is_over(cuda, start, monkeypatch):
    """A copy reads its slot when it runs, so one that ran too late would deliver a later slot's bytes."""
    monkeypatch.setattr(upload_module, "usable_cores", lambda: 1)
    slots = []
    cuda.before["cuMemcpyHtoDAsync_v2"] = lambda destination, source, size, stream: slots.append(source)
    weights = random_weights(3 * PIECE, huge_pages=False)
    upload = start(weights)
    upload.join()
    assert slots == [slots[0], slots[0] + SLOT] * 6
    assert arrived(upload, weights) == [0, 1, 2]


@pytest.mark.parametrize(("size", "pieces"), [(0, 0), (1, 1), (PIECE, 1), (PIECE + 1, 2), (RAGGED, 6)])
def test_require_makes_the_stream_wait_for_exactly_the_pieces_needed(cuda, stream, start, gate, size, pieces):
    cuda.before["cuStreamSynchronize"] = wait_for(gate)  # or the threads would finish their own copies
    weights = random_weights(RAGGED, huge_pages=True)
    upload = start(weights)
    upload.require(size)
    assert arrived(upload, weights) == []  # it is the stream that waits, not the host
    cuda.finish(stream)
    assert arrived(upload, weights) == list(range(pieces))
    assert upload.finished is None


@BOTH_PATHS
def test_each_piece_is_waited_for_once(cuda, stream, start, gate, huge_pages):
    cuda.before["cuStreamSynchronize"] = wait_for(gate)
    waits = []
    cuda.before["cuStreamWaitEvent"] = lambda stream, event, flags: waits.append(event)
    weights = random_weights(RAGGED, huge_pages)
    upload = start(weights)
    for size, pieces in ((2 * PIECE, 2), (5, 2), (2 * PIECE + 1, 3), (RAGGED, 6)):
        upload.require(size)
        cuda.finish(stream)
        assert len(waits) == len(set(waits)) == pieces
        assert arrived(upload, weights)[:pieces] == list(range(pieces))


def test_require_blocks_for_a_late_piece_only_if_it_is_needed(cuda, stream, start, gate):
    weights = random_weights(RAGGED, huge_pages=True)

    def hold_the_fourth_piece(address, size, flags):
        if address == weights.arena.address + 3 * PIECE:
            gate.wait()

    cuda.before["cuMemHostRegister_v2"] = hold_the_fourth_piece
    upload = start(weights)
    upload.require(2 * PIECE)
    # The fourth piece is let go only when `require` has got as far as the third.
    cuda.before["cuStreamWaitEvent"] = lambda *arguments: gate.set()
    upload.require(4 * PIECE)
    cuda.finish(stream)
    assert arrived(upload, weights)[:4] == [0, 1, 2, 3]


def with_late_weights():
    first = WeightSpec("first", (2 * PIECE + 5,), torch.uint8)
    return random_weights(RAGGED, True, [first, WeightSpec("late", (2 * PIECE,), torch.uint8, is_late=True)])


def test_late_weights_are_not_locked_until_they_are_required(cuda, stream, start, monkeypatch):
    monkeypatch.setattr(upload_module, "_PAUSE_S", 600)
    upload = start(weights := with_late_weights())
    upload.require(2 * PIECE + 5)
    cuda.finish(stream)
    assert not upload._queued[3].wait(0.05) and arrived(upload, weights) == [0, 1, 2]
    upload.require_all()
    cuda.finish(stream)
    assert arrived(upload, weights) == [0, 1, 2, 3, 4, 5]


def test_late_weights_that_nobody_requires_follow_by_themselves(cuda, start):
    upload = start(weights := with_late_weights())
    for thread in upload._threads:
        thread.join()
    assert upload.finished is not None and arrived(upload, weights) == [0, 1, 2, 3, 4, 5]


def test_the_upload_is_finished_only_when_its_last_thread_is(cuda, start, gate):
    first_to_end = []
    both_at_the_end = threading.Barrier(3)

    def hold_one_thread(stream):
        first_to_end.append(threading.current_thread())
        both_at_the_end.wait()
        if threading.current_thread() is not first_to_end[0]:
            gate.wait()

    cuda.before["cuStreamSynchronize"] = hold_one_thread
    upload = start(random_weights(RAGGED, huge_pages=True))
    both_at_the_end.wait()
    first_to_end[0].join()
    assert upload.finished is None
    gate.set()
    upload.join()
    assert upload.finished is not None


@BOTH_PATHS
@pytest.mark.parametrize("function", ["cuStreamCreate", "cuMemcpyHtoDAsync_v2", "cuEventRecord"])
def test_an_error_in_a_thread_reaches_require_and_join(cuda, context, start, huge_pages, function):
    cuda.before[function] = lambda *arguments: LAUNCH_FAILED
    upload = start(random_weights(RAGGED, huge_pages))
    for wait in (upload.require_all, upload.join):
        with pytest.raises(CudaError, match=f"{function} failed with CUDA_ERROR_LAUNCH_FAILED"):
            wait()
    context.close()
    assert cuda.live() == []


def upload_threads():
    return [thread for thread in threading.enumerate() if thread.name.endswith("(_send)")]


def hold_until_joined(cuda, gate, monkeypatch):
    """Each thread stays in its first piece until something waits for a thread to end."""
    join = threading.Thread.join

    def open_and_join(thread, timeout=None):
        gate.set()
        join(thread, timeout)

    monkeypatch.setattr(threading.Thread, "join", open_and_join)
    cuda.before["cuMemcpyHtoDAsync_v2"] = lambda *arguments: (
        None if threading.current_thread() is threading.main_thread() else wait_for(gate)()
    )


@BOTH_PATHS
def test_abandon_ends_the_threads_and_sends_no_more(cuda, start, gate, monkeypatch, huge_pages):
    hold_until_joined(cuda, gate, monkeypatch)
    upload = start(random_weights(20 * PIECE, huge_pages))
    threads = upload_threads()
    assert len(threads) == (2 if huge_pages else 3)
    upload.abandon()
    assert not any(thread.is_alive() for thread in threads)
    assert sum(copy.size for copy in cuda.copies) <= len(threads) * PIECE


@BOTH_PATHS
def test_closing_the_context_frees_every_handle(cuda, context, start, huge_pages):
    start(random_weights(RAGGED, huge_pages)).join()
    assert set(cuda.live()) == {"context", "stream", "event", "locked" if huge_pages else "pinned"}
    context.close()
    assert cuda.live() == []


@pytest.fixture
def device(cuda, monkeypatch):
    for name in ("current_device", "set_stream", "ExternalStream", "default_stream", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda *arguments: 0)
    monkeypatch.setattr(CudaDevice, "name", "cpu")
    return CudaDevice(Target(90), {})


def test_no_piece_is_locked_while_other_copies_go_ahead(cuda, device, gate):
    cuda.before["cuMemHostRegister_v2"] = wait_for(gate)
    upload = device.upload(weights := random_weights(RAGGED, huge_pages=True))
    with device.ahead_of_upload():
        gate.set()
        assert not upload._queued[2].wait(0.1)  # each of the two threads may have begun a piece
    upload.join()
    assert arrived(upload, weights) == [0, 1, 2, 3, 4, 5]
    device.close()
    device.free()


def test_a_device_that_closes_during_its_upload_leaves_nothing(cuda, device, gate, monkeypatch):
    hold_until_joined(cuda, gate, monkeypatch)
    upload = device.upload(random_weights(20 * PIECE, huge_pages=True))
    assert device.launcher.multiprocessors == 132
    assert len(upload_threads()) == 2
    device.close()
    assert upload_threads() == []
    assert sum(copy.source_kind == "locked" for copy in cuda.copies) <= 2
    assert upload.finished is not None
    device.free()
    assert cuda.live() == []
