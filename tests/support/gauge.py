"""A neighbour on the GPU that reads the driver's figures and takes memory. It needs no torch."""

import subprocess
import sys
import threading
import time
from ctypes import CDLL, byref, c_size_t, c_void_p


class Gauge:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, "-I", __file__], **pipes)
        self.total = int(self.process.stdout.readline())

    def ask(self, *words):
        """Does "leave" BYTES or "drop", and says what is "free", or the "lowest" since that was asked."""
        print(*words, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())

    def close(self):
        self.process.kill()
        self.process.wait()


def serve():
    cuda, context, taken, samples = CDLL("libcuda.so.1"), c_void_p(), c_void_p(), []
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == 0

    def read():
        free, total = c_size_t(), c_size_t()
        assert cuda.cuCtxSetCurrent(context) == cuda.cuMemGetInfo_v2(byref(free), byref(total)) == 0
        return free.value, total.value

    def sample():
        while True:
            samples.append(read()[0])
            time.sleep(0.01)

    print(read()[1], flush=True)
    threading.Thread(target=sample, daemon=True).start()
    for command, *arguments in map(str.split, sys.stdin):
        while command == "leave" and cuda.cuMemAlloc_v2(
            byref(taken), c_size_t(read()[0] - int(arguments[0]))
        ):
            pass
        if command == "drop":
            assert cuda.cuMemFree_v2(taken) == 0
        print(min([read()[0], *(samples if command == "lowest" else ())]), flush=True)
        if command == "lowest":
            samples.clear()


if __name__ == "__main__":
    serve()
