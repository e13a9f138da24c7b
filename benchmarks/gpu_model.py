"""Runs the CUDA back end's real PTX in ptxsim, checks its ids, and ESTIMATES an H100's time.

    python -m benchmarks.gpu_model --tokenizer tokenizer.json --texts texts.jsonl [--json]

A sample of the texts, already on the device, is cut into as many slices as 64 MB would be. Each
launch's counts are then scaled to 64 MB, except that its longest warp stays as it was. A torch
operation counts as a launch that moves its tensors once, and every kernel of a graph as a launch.
The host's share is MEASURED on this machine, on 64 MB, as benchmarks/gpu_host.py describes.

    exact              the ids and offsets of the sample, and the padded batch, equal the reference's
    gb_per_s           the device alone, for 64 MB of such text
    batch_us           the device alone, for the first 64 texts, padded to 128
    launches           for each slice
    scratch_per_byte   the workspace's bytes for each byte of a slice

Each case also has `<case>_device_ms`, `_host_ms` on one thread, `_serial_ms` of those, and
`_end_to_end_ms`. That is the sum of the device's time, the serial share, the rest of the host's
divided among 16 cores, and the copy of strings at 50 GB/s. Nothing is taken to overlap.

    text                 64 MB on the device, to ids
    offsets              the same, with offsets and word ids
    short_rows           the same text in rows of 60 characters, to ids
    strings              `text`, from a list of strings
    short_strings        `short_rows`, from a list of strings
    batch                the 64 texts, on the device
"""

import argparse
import functools
import gzip
import itertools
import json
import math
import random
from pathlib import Path
from typing import NamedTuple

import sentencepiece
import tokenizers
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu_host import HostTime, host_time, instant
from benchmarks.ptx import assemble, find_ptxas
from benchmarks.report import Table
from gputok import Text, Tokenizer
from gputok.backends.cuda.backend import SLICE_WEIGHT
from gputok.compile.schedule import Mode
from tools import ptxsim
from tools.simulated_gpu import Event, module_of, simulated, tensors_in

LARGE, ROWS, WIDTH = 64e6, 64, 128
SAMPLE_BYTES, SHORT_ROW = 2_000_000, 60
CORES, COPY_BYTES_PER_SECOND = 16, 50e9  # A GPU's host, and PCIe 5 from pinned memory.
FIXED = {"padding": "max_length", "max_length": WIDTH, "truncation": True}
POSITIONS = {"return_offsets_mapping": True, "return_word_ids": True}
# What an SM of an H100 has, and the shared memory that the system takes for each block.
_REGISTERS, _SHARED_BYTES, _WARPS, _BLOCKS, _RESERVED = 1 << 16, 228 << 10, 64, 32, 1 << 10


class Cost(NamedTuple):
    name: str
    counters: ptxsim.Counters
    resident_warps: int = _WARPS
    lines: tuple = ()

    def estimate(self, scale=1.0):
        return ptxsim.estimate(self.counters.scaled(scale), resident_warps=self.resident_warps)


class TorchLaunches(TorchDispatchMode):
    """Records each torch operation that would be a kernel or a copy on a GPU."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        name = op.overloadpacket.__name__
        if not op.is_view and "empty" not in name:
            size = sum(tensor.nbytes for tensor in {*tensors_in((arguments, result))})
            self.events.append(Cost("torch", ptxsim.Counters(distinct_sectors=-(-size // 32))))
        return result


@functools.cache
def resident_warps(ptx, name, threads):
    """How many warps an SM has registers and shared memory for. Without ptxas, each takes 64 registers."""
    registers, warps = assemble(ptx).registers if find_ptxas() else 64, threads // 32
    by_registers = 4 * (_REGISTERS // 4 // 32 // (-(-registers // 8) * 8)) // warps
    by_memory = _SHARED_BYTES // (module_of(ptx).shared_bytes(name) + _RESERVED)
    return warps * min(by_registers, by_memory, _BLOCKS, _WARPS // warps)


def costs_of(tok, call):
    """What a call launches, once earlier calls have set its workspace up; and its result."""
    events = tok._encoder.backend.gpu.events
    call()
    events.clear()
    with TorchLaunches(events):
        result = call()
    return [_cost(event) for event in events if isinstance(event, Cost) or event.launch], result


def _cost(event):
    if not isinstance(event, Event):
        return event
    first = event.launch.arguments[0].__name__
    name = f"{event.name}({first})" if "rewrite" in event.name else event.name
    warps = resident_warps(event.ptx, event.name, event.launch.threads)
    return Cost(name, event.result.counters, warps, tuple(event.result.lines))


def read(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def reference_ids(content, texts, limit=None):
    if not content.lstrip().startswith(b"{"):
        return [
            ids[:limit] for ids in sentencepiece.SentencePieceProcessor(model_proto=content).encode(texts)
        ]
    reference = tokenizers.Tokenizer.from_buffer(content)
    reference.no_padding()
    reference.enable_truncation(limit) if limit else reference.no_truncation()
    return [encoding.ids for encoding in reference.encode_batch_fast(texts)]


def sample_of(texts, size):
    """Texts drawn without regard to their order, again and again if need be, cut to `size` bytes in all."""
    taken = []
    for text in itertools.cycle(random.Random(0).sample(texts, len(texts))):
        if size <= 0:
            return taken
        taken.append(text.encode()[: min(size, SAMPLE_BYTES // 16)].decode(errors="ignore"))
        size -= len(taken[-1].encode()) + 1


def reference_offsets(content, texts):
    """None for a sentencepiece model, whose library has other offsets."""
    if not content.lstrip().startswith(b"{"):
        return None
    reference = tokenizers.Tokenizer.from_buffer(content)
    reference.no_padding()
    reference.no_truncation()
    return [list(span) for encoding in reference.encode_batch(texts) for span in encoding.offsets]


def short_rows(texts):
    return [text[at : at + SHORT_ROW] for text in texts for at in range(0, len(text), SHORT_ROW)]


class Sampled(NamedTuple):
    """The launches for a sample of `size` bytes, which was cut as 64 MB would be."""

    costs: list[Cost]
    size: int
    slices: int
    result: object
    scratch_per_byte: float

    @property
    def seconds(self):
        return sum(cost.estimate(LARGE / self.size).seconds for cost in self.costs)


def sampled(tok, sample, **options):
    backend, text = tok._encoder.backend, Text.from_strings(sample)
    size, weight = len(text.data), len(text.data) + len(text)
    slices = math.ceil(LARGE * weight / size / SLICE_WEIGHT)
    backend.slice_weight = -(-weight // slices)
    costs, result = costs_of(tok, lambda: tok.encode_batch(text, dtype=torch.int32, **options))
    scratch_bytes = backend.runner(Mode()).idle[-1][1].scratch_bytes if not options else 0
    return Sampled(costs, size, slices, result, round(scratch_bytes / (size / slices), 1))


def host_times(loaded, sample, first, host_bytes):
    """By case. Each string is an object of its own, as it would be in a real batch."""
    tok, times = instant(loaded), {}
    encode = functools.partial(tok.encode_batch, dtype=torch.int32)
    for on_device, from_strings, rows in (
        ("text", "strings", sample),
        ("short_rows", "short_strings", short_rows(sample)),
    ):
        encoded = [row.encode() for row in rows]
        strings = [row.decode() for row in encoded * math.ceil(host_bytes / sum(map(len, encoded)))]
        text = Text.from_strings(strings)
        times[on_device] = host_time(functools.partial(encode, text), repeats=4)
        if rows is sample:
            times["offsets"] = host_time(functools.partial(encode, text, **POSITIONS), repeats=4)
        measured = host_time(functools.partial(encode, strings), rounds=3)
        times[from_strings] = HostTime(*(seconds * LARGE / len(text.data) for seconds in measured))
    return times | {"batch": host_time(functools.partial(tok, first, **FIXED), repeats=200)}


def end_to_end(device_seconds, host, copied_bytes):
    shared = (host.seconds - host.serial_seconds) / CORES
    return {
        "device_ms": 1e3 * device_seconds,
        "host_ms": 1e3 * host.seconds,
        "serial_ms": 1e3 * host.serial_seconds,
        "end_to_end_ms": 1e3
        * (device_seconds + host.serial_seconds + shared + copied_bytes / COPY_BYTES_PER_SECOND),
    }


class Run(NamedTuple):
    figures: dict
    cases: dict[str, dict]
    sampled: dict[str, Sampled]
    small: list[Cost]


def measure(loaded, content, texts, sample_bytes=SAMPLE_BYTES, host_bytes=LARGE):
    """`loaded` is the tokenizer whose file holds `content`."""
    tok, sample = simulated(loaded, check_races=False), sample_of(texts, sample_bytes)
    first = Text.from_strings(texts[:ROWS])
    small, batch = costs_of(tok, lambda: tok(first, **FIXED))
    padded = [ids[mask != 0].tolist() for ids, mask in zip(batch.input_ids, batch.attention_mask)]

    ids = sampled(tok, sample)
    offsets, short = sampled(tok, sample, **POSITIONS), sampled(tok, short_rows(sample))
    expected = reference_ids(content, sample)
    figures = {
        "exact": ids.result.tolist() == offsets.result.tolist() == expected
        and reference_offsets(content, sample) in (None, offsets.result.offset_mapping.tolist())
        and short.result.tolist() == reference_ids(content, short_rows(sample))
        and padded == reference_ids(content, texts[:ROWS], WIDTH),
        "gb_per_s": round(LARGE / ids.seconds / 1e9, 1),
        "batch_us": round(1e6 * sum(cost.estimate().seconds for cost in small), 1),
        "launches": math.ceil(len(ids.costs) / ids.slices),
        "scratch_per_byte": ids.scratch_per_byte,
    }
    runs = {"text": ids, "offsets": offsets, "short_rows": short}
    device = {name: run.seconds for name, run in runs.items()}
    device |= {"strings": ids.seconds, "short_strings": short.seconds, "batch": figures["batch_us"] / 1e6}
    host = host_times(loaded, sample, first, host_bytes)
    cases = {name: end_to_end(device[name], host[name], LARGE * ("strings" in name)) for name in device}
    figures |= {f"{name}_{key}": round(ms, 3) for name, case in cases.items() for key, ms in case.items()}
    return Run(figures, cases, runs, small)


def print_kernels(run, case, lines=0):
    large, size = run.sampled[case][:2]
    print("| kernel | launches | issue slots/B | lanes | sectors/B | warps/SM ", end="")
    print("| 64 MB: est. µs | bound | batch: est. µs |\n" + "|---" * 9 + "|")
    for name in dict.fromkeys(cost.name for cost in (*large, *run.small)):
        group = [cost for cost in large if cost.name == name]
        total = sum((cost.counters for cost in group), ptxsim.Counters())
        estimates = [cost.estimate(LARGE / size) for cost in group]
        cells = [
            *(name, len(group), f"{total.issue_slots / size:.2f}", f"{total.lane_efficiency:.0%}"),
            f"{total.sectors / size:.2f}",
            min((cost.resident_warps for cost in group), default=""),
            f"{1e6 * sum(estimate.seconds for estimate in estimates):,.0f}",
            max(estimates, key=lambda estimate: estimate.seconds).bound if estimates else "",
            f"{1e6 * sum(cost.estimate().seconds for cost in run.small if cost.name == name):.1f}",
        ]
        print("|", " | ".join(map(str, cells)), "|")
    for cost in large[: len(large) // 2]:
        for line in sorted(cost.lines, key=lambda line: -line.sectors)[:lines]:
            print(f"{cost.name}:{line.number}: {line.sectors / size:.2f} sectors/B: {line.text}")
    rows = [{"case": name, **case} for name, case in run.cases.items()]
    print("", Table("With the host's share", rows).markdown(), sep="\n")
    print("ESTIMATES for an H100, not measurements:", dict(itertools.islice(run.figures.items(), 5)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a tokenizer.json or a .model")
    parser.add_argument("--texts", type=Path, required=True, help='JSON Lines with a "text" field')
    parser.add_argument("--json", action="store_true", help="print one object, not the table of kernels")
    parser.add_argument("--bytes", type=int, default=SAMPLE_BYTES, help="in the sample")
    parser.add_argument("--host-bytes", type=int, default=LARGE, help="on which the host is measured")
    cases = "text", "offsets", "short_rows"
    parser.add_argument("--case", choices=cases, default="text", help="whose kernels are shown")
    parser.add_argument("--lines", type=int, default=0, help="of PTX to show for each kernel")
    options = parser.parse_args()
    records = [json.loads(line) for line in read(options.texts).split(b"\n") if line.strip()]
    texts = [record if isinstance(record, str) else record["text"] for record in records]
    if not any(texts):
        parser.error(f"{options.texts} has no text.")
    content = read(options.tokenizer)
    run = measure(Tokenizer.from_bytes(content, "cpu"), content, texts, options.bytes, options.host_bytes)
    print(json.dumps(run.figures)) if options.json else print_kernels(run, options.case, options.lines)
    return not run.figures["exact"]


if __name__ == "__main__":
    raise SystemExit(main())
