"""Runs the CPU back end's kernels with every access to a tensor checked, and scratch poisoned."""

import ctypes
import random
from array import array

import torch

from gputok.backends.program import Launcher
from gputok.runtime.signature import FAULTS, METER_WORDS, flatten, named_tensors

_random = random.Random(0)


def poison(*buffers):
    byte = _random.choice((0x00, 0x55, 0xAA, 0xE2, 0xFF))
    for buffer in buffers:
        ctypes.memset(buffer.data_ptr(), byte, buffer.nbytes)


class CheckedLauncher(Launcher):
    def empty(self, shape, dtype):
        poison(buffer := super().empty(shape, dtype))
        return buffer

    def launch(self, kernel, items, *arguments):
        for argument in arguments:
            for name, tensor in named_tensors(argument, kernel.name):
                assert tensor.is_contiguous(), f"{name} is a view with gaps"
        meter = torch.zeros(METER_WORDS, dtype=torch.int64)
        words = [0, items, 0, 0, meter.data_ptr()]
        signature = flatten(arguments, words, checked=True)
        kernel.on_host(signature, checked=True).call(array("q", words).tobytes())
        if meter[FAULTS]:
            raise IndexError(f"{kernel.name} made {meter[FAULTS]} accesses out of bounds")

    def link(self, steps, scratch, again):
        def run():
            poison(*scratch)
            while True:
                for kernel, arguments in steps:
                    self.launch(kernel, 1, *arguments)
                if not again[0]:
                    return

        return run
