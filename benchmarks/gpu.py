"""What the CUDA schedule costs: counted anywhere, and timed where there is a GPU."""

from pathlib import Path

import torch
from gputok.runtime.schedule import CheckedSchedule

from benchmarks.calls import load, medians
from benchmarks.data import corpus, long_runs, megabytes
from benchmarks.kernels import label, on_schedule
from benchmarks.ptx import assemble, find_ptxas
from benchmarks.report import Table
from gputok import Text

FIXED = {"padding": "max_length", "max_length": 128}


def counts(data: Path, names) -> dict[str, Table]:
    """From the CUDA schedule run on the CPU. A work item's length is its memory accesses."""
    calls, stages, runs = [], {}, []
    english = Text.from_strings(corpus(data, "english")[1][:128])
    for name in names:
        tok = on_schedule(load(data, name), schedule := CheckedSchedule())
        tok(english, **FIXED)
        fixed, schedule.events[:] = list(schedule.events), []
        tok(english)
        scratch = tok._encoder.engine.plain._idle[-1][1].program.scratch_bytes
        calls.append(
            {
                "tokenizer": name,
                "launches": len(fixed),
                "read-backs, fixed shape": sum(event.name == "read back" for event in fixed),
                "read-backs, otherwise": sum(event.name == "read back" for event in schedule.events),
                "scratch bytes a byte": scratch / len(english.data),
            }
        )
        for event in (event for event in fixed if event.kernel):
            usage = assemble(event.kernel.ptx(event.signature))._asdict() if find_ptxas() else {}
            row = stages.setdefault(stage := label(event.name, event.signature[1:]), {"kernel": stage})
            row |= {
                key: max(value, row.get(key, 0))
                for key, value in (usage | {"longest item": event.longest}).items()
            }
        runs.append({"tokenizer": name})
        for kind, text in long_runs(10**6).items():
            schedule.events.clear()
            tok.encode_batch("so " + text)
            worst = max(schedule.events, key=lambda event: event.longest)
            runs[-1][kind] = f"{worst.longest / 1000:,.0f} {label(worst.name, worst.signature[1:])}"
    return {
        "launches": Table("A call on English, counted without a GPU", calls),
        "stages": Table(
            "Each kernel on English, the most over all tokenizers: for sm_90, and in memory accesses",
            list(stages.values()),
        ),
        "long items": Table(
            "The longest work item for 1 MB with no word boundary, in thousands of accesses", runs
        ),
    }


def on_device(data: Path, names) -> Table:
    """The GPU's piece table does not learn, so repeating a text is fair here."""
    texts, rows = corpus(data, "english")[1] * 8, []
    resident, size = Text.from_strings(texts).to("cuda"), megabytes(texts) / 1e3
    batch = Text.from_strings([text[:500] for text in texts[:64]]).to("cuda")
    for name in names:
        tok = load(data, name, "cuda")
        assert torch.equal(tok.encode_batch(resident).ids.cpu(), tok.to("cpu").encode_batch(texts).ids)

        def timed(work):
            return medians(lambda: (work(), torch.cuda.synchronize()), rounds=9)[0]

        row = {
            "tokenizer": name,
            "text on the device, GB/s": size
            / timed(lambda tok=tok: tok.encode_batch(resident, dtype=torch.int32)),
            "from list[str], GB/s": size / timed(lambda tok=tok: tok.encode_batch(texts, dtype=torch.int32)),
            "64 by 128, µs": 1e6 * timed(lambda tok=tok: tok(batch, **FIXED)),
        }
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tok(batch, **FIXED)
        rows.append(row | {"as a CUDA graph, µs": 1e6 * timed(graph.replay)})
    return Table(f"English on {torch.cuda.get_device_name()}", rows)
