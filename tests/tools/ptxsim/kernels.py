"""A frame that makes a whole kernel out of a few lines of PTX."""

from array import array
from typing import get_args

from tools.ptxsim import Module, Rejoin, allocate

REJOINS = get_args(Rejoin)
FULL = 2**32 - 1

# %r0 is the thread's number in its block, and %rd8 the buffer. %rd0 is the address of the thread's own
# 64 bytes there, and %r8 that of its own word of shared memory. The body starts on line 7.
FRAME = """.version 8.0
.target sm_90
.address_size 64
.entry test(.param .u64 data) { .reg .pred %p<9>; .reg .b16 %h<9>; .reg .b32 %r<9>; .reg .b64 %rd<9>;
.shared .align 16 .b8 shared[4096]; ld.param.u64 %rd8, [data]; mov.u32 %r0, %tid.x;
mad.wide.u32 %rd0, %r0, 64, %rd8; mad.lo.u32 %r8, %r0, 4, shared;
BODY
ret; }"""


def module_of(body):
    return Module(FRAME.replace("BODY", body))


def run(body, threads=32, rows=(), blocks=1, **options):
    """Each thread's first 64-bit word afterwards, and the counters. `rows` are the threads' words before."""
    memory = allocate(64 * threads)
    words = memoryview(memory).cast("B").cast("Q")
    for thread, row in enumerate(rows):
        words[8 * thread : 8 * thread + len(row)] = array("Q", row)
    counters = module_of(body).launch("test", blocks, threads, [memory], **options).counters
    return words[::8].tolist(), counters
