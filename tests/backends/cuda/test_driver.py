"""NVIDIA's real bindings, over a library that only prints what reaches it."""

import os
import shutil
import subprocess
import sys

import pytest

LIBRARY = r"""
#include <stdio.h>
#include <string.h>
typedef unsigned U;
typedef struct { void *f; U grid[3], block[3], shared; long **args; } Node;
static int nothing() { return 0; }
static int handle(long *out) { *out = 77; return 0; }
static int load(long *out, char *ptx) { printf("load %s\n", ptx); return handle(out); }
static int launch(long f, U x, U y, U z, U bx, U by, U bz, U shared, long stream, long **args, long extra) {
    printf("launch %ld %u %u ", f, x * y * z, bx * by * bz);
    printf("%ld %ld %ld %ld\n", stream, *args[0], *args[1], extra);
    return 0;
}
static int set(long executable, long node, Node *p) {
    printf("node %ld %u %u %ld\n", (long)p->f, p->grid[0], p->block[0] * p->block[1], *p->args[1]);
    return 0;
}
static int add(long *out, long graph, long *after, long count, Node *p) {
    printf("after %ld\n", count ? after[0] : 0);
    return set(0, 0, p) + handle(out);
}
static int replay(long executable, long stream) { printf("replay %ld\n", stream); return 700; }
static int reason(int status, char **text) { *text = "illegal address"; return 0; }
static int mode(int *mode) { printf("mode %d\n", *mode); *mode = 1; return 0; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuGetProcAddress_v2(char *name, void **found, int version, long flags, int *status) {
    struct { char *name; void *f; } all[] = {
        {"cuModuleLoadData", load}, {"cuModuleGetFunction", handle}, {"cuLaunchKernel", launch},
        {"cuGraphAddKernelNode", add}, {"cuGraphExecKernelNodeSetParams", set}, {"cuGraphLaunch", replay},
        {"cuGetErrorString", reason}, {"cuThreadExchangeStreamCaptureMode", mode}};
    *found = nothing;
    for (int k = 0; k < 8; k++) if (!strcmp(name, all[k].name)) *found = all[k].f;
    return 0;
}
"""
SCRIPT = """
from gputok.backends.cuda import driver
context = driver.DriverContext(0, driver.bindings())
function = context.load(b"ptx", "kernel")
first, second = driver.KernelCall(function, 3, 128, [5, -6]), driver.KernelCall(function, 4, 32, [7, 1 << 40])
context.launch([first], 9)
graph = context.new_graph([first, second])
second.words[1] = int(function)
graph.replay({-1: second}, 0)
"""


@pytest.mark.slow
def test_what_reaches_the_driver(tmp_path):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("this needs Linux and a C compiler")
    (tmp_path / "cuda.c").write_text(LIBRARY)
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "cuda.c"]
    subprocess.run(build, cwd=tmp_path, check=True)
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert "cuGraphLaunch failed with code 700: illegal address" in done.stderr
    assert done.stdout.splitlines() == [
        *("mode 2", "load ptx", "mode 1", "launch 77 3 128 9 5 -6 0"),
        *("mode 2", "after 0", "node 77 3 128 -6", "after 77", f"node 77 4 32 {1 << 40}", "mode 1"),
        *("node 77 4 32 77", "replay 0"),
    ]
