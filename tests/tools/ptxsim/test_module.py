"""Loading and launching, and the faults that are not races."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tools.ptxsim import Module, PtxError, allocate, has_compiler

from .kernels import FRAME, module_of, run


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "ld.global.u8 %r1, [%rd0+64];",
            r"out-of-bounds global .* thread 31.*ld.global.u8.* byte 2048 of params",
        ),
        ("st.global.u32 [%rd0+-4], 0;", "out-of-bounds global .* thread 0.* byte -4 of"),
        ("mov.u64 %rd1, -8; ld.u64 %rd1, [%rd1];", "out-of-bounds global"),
        ("ld.shared.u32 %r1, [shared+4096];", "out-of-bounds shared"),
        (".local .b32 own[2]; st.local.u32 [own+8], 0;", "out-of-bounds local"),
        ("ld.global.v4.u32 {%r1, %r2, %r3, %r4}, [%rd0+8];", "misaligned global access of 16"),
        ("shfl.sync.idx.b32 %r1, %r0, 0, 31, 1;", "not in its own mask"),
        ("SPIN: bra SPIN;", "ran over"),
        ("trap;", "trapped"),
        ("elect.sync _|%p1, -1;", "unknown instruction: elect"),
        ("add.sat.s32 %r1, %r0, %r0;", "unsupported modifier .sat"),
        ("add.f16 %h1, %h1, %h1;", "unsupported modifier .f16"),
        ("add.u32 %r1, %r0;", "unsupported operands"),
        ("mov.u32 %r1, %globaltimer_lo;", "unknown operand"),
        ("bar.sync 1, 64;", "part of a block"),
    ],
)
def test_a_fault_names_its_kernel_and_line(body, message):
    with pytest.raises(PtxError, match=f"test, line 7: .*{message}"):
        run(body, limit=10**5)
    assert run("st.global.u32 [%rd0], 1;")[0] == [1] * 32  # The next launch starts afresh.


@pytest.mark.parametrize("write", ["st.global.u8 [%rd8+9], 1;", "red.global.add.u32 [%rd8+8], 1;"])
@pytest.mark.parametrize("check_races", [True, False])
def test_a_write_to_a_read_only_buffer(write, check_races):
    module, memory = module_of(write), torch.zeros(16, dtype=torch.uint8)
    for read_only in (memory, memory[9:10]):
        with pytest.raises(PtxError, match=r"thread 0 writes .* in a read-only buffer"):
            module.launch("test", 1, 1, [memory], read_only=[read_only], check_races=check_races)
    assert not memory.any()
    module.launch("test", 1, 1, [memory], read_only=[memory[:8], memory[12:]], check_races=check_races)
    assert memory.sum() == 1


def test_buffers_that_a_kernel_reaches_through_a_pointer():
    module = module_of(
        "ld.global.u64 %rd1, [%rd8]; ld.global.u64 %rd1, [%rd1]; st.global.u64 [%rd8+8], %rd1;"
    )
    table = np.array([7])
    words = np.array([table.ctypes.data, 0])
    with pytest.raises(PtxError, match="out-of-bounds"):
        module.launch("test", 1, 1, [words])
    module.launch("test", 1, 1, [words], [table])
    assert words[1] == 7
    table[0], table.flags.writeable = 8, False
    with pytest.raises(PtxError, match="writable unless it is in `read_only`"):
        module.launch("test", 1, 1, [words], [table])
    module.launch("test", 1, 1, [words], read_only=[table])
    assert words[1] == 8


def test_launches_that_a_driver_would_refuse():
    module, memory = Module(FRAME.replace(") {", ") .maxntid 64, 2 {").replace("BODY", "")), allocate(8)
    assert module.launch("test", 1, 128, [memory]).counters.lane_efficiency == 1
    assert module.shared_bytes("test") == 4096
    for arguments, message in [
        (("test", 1, 129, [memory]), "maxntid"),
        (("test", 0, 32, [memory]), "cannot have grid"),
        (("test", 1, 32, []), "takes 1 parameters, not 0"),
        (("test", 1, 32, [b"abc"]), "8 bytes was given 3"),
        (("other", 1, 32, [memory]), "no entry other, only test"),
    ]:
        with pytest.raises(PtxError, match=message):
            module.launch(*arguments)


@pytest.mark.slow
def test_processes_that_start_together_share_one_core(tmp_path):
    script = "from tools.ptxsim import Module; Module('.entry k() { ret; }').launch('k', 1, 1, [])"
    options = {"cwd": Path(__file__).parents[3], "env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}}
    processes = [subprocess.Popen([sys.executable, "-c", script], **options) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert [path.suffix for path in (tmp_path / "ptxsim").iterdir()] == [".so"]


def test_no_compiler_is_noticed(monkeypatch, tmp_path):
    assert has_compiler()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not has_compiler()
