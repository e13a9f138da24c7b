"""Each lane's own instructions, against values that are worked out in plain Python."""

import itertools
import math
import random
import struct
from array import array

from .kernels import run

REGISTERS = {16: "%h", 32: "%r", 64: "%rd"}


def signed(value, bits):
    return value - (value >> bits - 1 << bits)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def double(value):
    return struct.unpack("Q", struct.pack("d", value))[0]


def check(opcode, widths, expected):
    """`widths` are the result's, then the sources'. An expected None is not compared."""
    rng, (result, *sources) = random.Random(opcode), widths
    edges = [0, 1, 2, 7, 8, 15, 16, 31, 32, 33, 63, 64, 65, 255]
    edges += [(1 << bits) - less for bits in (15, 16, 31, 32, 63) for less in (0, 1)] + [2**64 - 1]
    rows = [[rng.choice([*edges, *[rng.getrandbits(64)] * 20]) for _ in sources] for _ in range(256)]
    names = [f"{REGISTERS[bits]}{k + 2}" for k, bits in enumerate(sources)]
    body = "".join(f"ld.global.s{bits} {names[k]}, [%rd0+{8 * k}];" for k, bits in enumerate(sources))
    body += f"{opcode} {REGISTERS[result]}1, {', '.join(names)};"
    if opcode.startswith("setp"):
        body = body.replace(f"{opcode} %r1", f"{opcode} %p1") + "selp.b32 %r1, 1, 0, %p1;"
    found, _ = run(body + f"st.global.b{result} [%rd0], {REGISTERS[result]}1;", 256, rows)
    for row, word in zip(rows, found):
        values = [value % 2**bits for value, bits in zip(row, sources)]
        if opcode[-3] == "s":
            values = [signed(value, bits) for value, bits in zip(values, sources)]
        if (wanted := expected(*values)) is not None:
            assert word % 2**result == wanted % 2**result, f"{opcode} {values}"


def test_integers():
    for kind, n in itertools.product("su", (16, 32, 64)):
        pairs = {
            "add": lambda a, b: a + b,
            "sub": lambda a, b: a - b,
            "mul.lo": lambda a, b: a * b,
            "mul.hi": lambda a, b, n=n: a * b >> n,
            "div": lambda a, b: quotient(a, b) if b else None,
            "rem": lambda a, b: a - b * quotient(a, b) if b else None,
            "min": min,
            "max": max,
        }
        for name, expected in pairs.items():
            check(f"{name}.{kind}{n}", [n, n, n], expected)
        for name in ("lt", "le", "eq", "ne", "ge", "gt"):
            check(f"setp.{name}.{kind}{n}", [32, n, n], getattr(int, f"__{name}__"))
        check(f"shr.{kind}{n}", [n, n, 32], lambda a, b: a >> b % 2**32)
        check(f"mad.lo.{kind}{n}", [n] * 4, lambda a, b, c: a * b + c)
        check(
            f"cvt.{kind}8.{kind}{n}", [16, n], lambda a, k=kind: signed(a & 255, 8) if k == "s" else a & 255
        )
        check(f"cvt.u64.{kind}{n}", [64, n], int)
        check(f"cvt.sat.u8.{kind}{n}", [16, n], lambda a: min(max(a, 0), 255))
        if n < 64:
            check(f"mad.wide.{kind}{n}", [2 * n, n, n, 2 * n], lambda a, b, c: a * b + c)


def test_bits():
    for n in (32, 64):
        for name in ("and", "or", "xor"):
            check(f"{name}.b{n}", [n] * 3, getattr(int, f"__{name}__"))
        check(f"not.b{n}", [n, n], lambda a: ~a)
        check(f"neg.s{n}", [n, n], lambda a: -a)
        check(f"abs.s{n}", [n, n], abs)
        check(f"shl.b{n}", [n, n, 32], lambda a, b: a << min(b, 64))
        check(f"popc.b{n}", [32, n], int.bit_count)
        check(f"clz.b{n}", [32, n], lambda a, n=n: n - a.bit_length())
        check(f"brev.b{n}", [n, n], lambda a, n=n: int(f"{a:0{n}b}"[::-1], 2))
        check(f"bfind.s{n}", [32, n], lambda a: max(a, ~a).bit_length() - 1)
        check(f"bfe.u{n}", [n, n, 32, 32], lambda a, b, c: (a >> b % 256) % 2 ** (c % 256))
        check(
            f"bfe.s{n}",
            [n, n, 32, 32],
            lambda a, b, c: c % 256 and signed((a >> b % 256) % 2 ** (c % 256), c % 256),
        )
        check(
            f"bfi.b{n}",
            [n, n, n, 32, 32],
            lambda a, b, c, d: b ^ ((a ^ b >> c % 256) % 2 ** (d % 256)) << c % 256,
        )
    check("shf.l.wrap.b32", [32] * 4, lambda a, b, c: (b << 32 | a) << c % 32 >> 32)
    check("shf.r.clamp.b32", [32] * 4, lambda a, b, c: (b << 32 | a) >> min(c, 32))
    check("bmsk.clamp.b32", [32] * 3, lambda a, b: 2 ** min(b, 32) - 1 << min(a, 32))
    check("szext.wrap.s32", [32] * 3, lambda a, b: b % 32 and signed(a % 2 ** (b % 32), b % 32))

    def permuted(a, b, c):
        choices = [*struct.pack("II", a, b)]
        choices += [255 * (byte > 127) for byte in choices]
        return int.from_bytes([choices[c >> shift & 15] for shift in (0, 4, 8, 12)], "little")

    def dot(a, b, c):
        return c + sum(x * y for x, y in zip(array("b", struct.pack("I", a)), struct.pack("I", b)))

    check("prmt.b32", [32] * 4, permuted)
    check("dp4a.s32.u32", [32] * 4, dot)


def test_carries_packing_and_truth_tables():
    rng = random.Random(0)
    rows = [[rng.getrandbits(64) for _ in range(2)] for _ in range(32)]
    halves = "ld.global.v2.b64 {%rd1, %rd2}, [%rd0]; mov.b64 {%r1, %r2}, %rd1; mov.b64 {%r3, %r4}, %rd2;"
    for body, expected in {
        "add.cc.u32 %r1, %r1, %r3; addc.u32 %r2, %r2, %r4;": lambda a, b: a + b,
        "sub.cc.u32 %r1, %r1, %r3; subc.u32 %r2, %r2, %r4;": lambda a, b: a - b,
        "lop3.b32 %r1, %r1, %r3, 0, 0x30; lop3.b32 %r2, 0, %r2, %r4, 0x44;": lambda a, b: a & ~b,
    }.items():
        found, _ = run(halves + body + "mov.b64 %rd1, {%r1, %r2}; st.b64 [%rd0], %rd1;", 32, rows)
        assert found == [expected(*row) % 2**64 for row in rows]


def test_floats():
    rng = random.Random(0)
    pairs = [(rng.uniform(-9, 9), rng.uniform(-9, 9)) for _ in range(64)]
    for body, expected in {
        "add.rn.f64 %rd1, %rd1, %rd2;": lambda a, b: double(a + b),
        "div.rn.f64 %rd1, %rd1, %rd2;": lambda a, b: double(a / b),
        "mul.f64 %rd1, %rd1, 0d4008000000000000;": lambda a, b: double(3 * a),
        "cvt.rn.f32.f64 %r1, %rd1; cvt.f64.f32 %rd1, %r1;": lambda a, b: double(array("f", [a])[0]),
        "cvt.rmi.s64.f64 %rd1, %rd1; cvt.rn.f64.s64 %rd1, %rd1;": lambda a, b: double(math.floor(a)),
        "setp.ltu.f64 %p1|%p2, %rd1, %rd2; selp.f64 %rd1, %rd1, %rd2, %p2;": lambda a, b: double(max(a, b)),
    }.items():
        body = "ld.global.v2.f64 {%rd1, %rd2}, [%rd0];" + body + "st.global.f64 [%rd0], %rd1;"
        found, _ = run(body, 64, [[*map(double, pair)] for pair in pairs])
        assert found == [expected(*pair) for pair in pairs], body
