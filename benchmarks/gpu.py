"""What the CUDA back end costs: estimated anywhere, and timed where there is a GPU."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import gpu_model
from benchmarks.calls import load, medians
from benchmarks.data import TOKENIZERS, corpus, long_runs, megabytes, tokenizer_bytes
from benchmarks.gpu_model import FIXED, LARGE, POSITIONS
from benchmarks.report import Table, save
from gputok import Text
from tools.simulated_gpu import simulated

_CORPORA = ("english", "python", "multilingual")
_LONG_RUN = 1 << 16


def estimates(data: Path, names) -> dict[str, Table]:
    """From the real PTX, run in the simulator; and the host's share, measured here."""
    rows, cases, runs, messages = [], [], [], corpus(data, "chat")[1][:64]
    for name in names:
        content, tok = tokenizer_bytes(data, name), load(data, name)
        english = gpu_model.measure(tok, content, messages + corpus(data, "english")[1])
        found, copy = {"english": english.figures["gb_per_s"]}, simulated(tok, check_races=False)
        is_exact, scratch = english.figures["exact"], [english.figures["scratch_per_byte"]]
        for text in _CORPORA[1:]:
            sample = gpu_model.sample_of(messages + corpus(data, text)[1], gpu_model.SAMPLE_BYTES)
            run = gpu_model.sampled(simulated(tok, check_races=False), sample)
            is_exact &= run.result.tolist() == gpu_model.reference_ids(content, sample)
            found[text] = LARGE / run.seconds / 1e9
            scratch.append(run.scratch_per_byte)
        if not is_exact:
            raise SystemExit(f"The PTX gave wrong results for {name}.")
        rows.append(
            {
                "tokenizer": name,
                **{f"{text}, GB/s": speed for text, speed in found.items()},
                "english with offsets, GB/s": LARGE / english.sampled["offsets"].seconds / 1e9,
                "short rows, GB/s": LARGE / english.sampled["short_rows"].seconds / 1e9,
                "64 messages, µs": english.figures["batch_us"],
                "launches": english.figures["launches"],
                "scratch bytes a byte": max(scratch),
            }
        )
        cases += [{"tokenizer": name, "case": case, **times} for case, times in english.cases.items()]
        runs.append(
            {"tokenizer": name, **{k: _one_run(copy, text) for k, text in long_runs(_LONG_RUN).items()}}
        )
    return {
        "estimates": Table("ESTIMATES for an H100, from the simulator, for text on the device", rows),
        "end to end": Table("ESTIMATED milliseconds for 64 MB of English, or for a batch of 64", cases),
        "long runs": Table("ESTIMATED milliseconds for 64 KiB with no word boundary", runs),
    }


def _one_run(tok, text: str) -> float:
    costs, _ = gpu_model.costs_of(tok, functools.partial(tok.encode_batch, "so " + text))
    return 1e3 * sum(cost.estimate().seconds for cost in costs)


def on_device(
    data: Path, names, after_each: Callable[[dict[str, Table]], None] = lambda tables: None
) -> dict[str, Table]:
    """The GPU's piece table does not learn, so repeating a text is fair here.

    `after_each` gets the tables so far whenever a figure is added.
    """
    rows, kernels, device = [], [], torch.cuda.get_device_name()
    tables = {
        "gpu": Table(f"Measured on {device}", rows),
        "gpu kernels": Table(f"Microseconds in each kernel for 64 MB of English, on {device}", kernels),
    }
    messages = corpus(data, "chat")[1][:64]
    batch = Text.from_strings(messages).to("cuda")
    for name in names:
        tok, row = load(data, name, "cuda"), {"tokenizer": name}
        encode, cpu = functools.partial(tok.encode_batch, dtype=torch.int32), tok.to("cpu")
        rows.append(row)
        row["64 messages, µs"] = 1e6 * _seconds(tok, batch, **FIXED)
        row["from strings, µs"] = 1e6 * _seconds(tok, messages, **FIXED)
        for text in (*_CORPORA, "chat"):
            once = corpus(data, text)[1]
            texts = once * round(LARGE / 1e6 / megabytes(once))
            resident, size = Text.from_strings(texts).to("cuda"), megabytes(texts) / 1e3
            if not torch.equal(encode(resident).ids.cpu(), cpu.encode_batch(texts, dtype=torch.int32).ids):
                raise SystemExit(f"The GPU gave other ids than the CPU for {name} on {text}.")
            row[f"{text}, GB/s"] = size / _seconds(encode, resident)
            if text in ("english", "chat"):
                row[f"{text} from strings, GB/s"] = size / _seconds(encode, texts)
            if text == "english":
                found, expected = (each.encode_batch(once, **POSITIONS).to("cpu") for each in (tok, cpu))
                torch.testing.assert_close(found.columns, expected.columns)
                row["english with offsets, GB/s"] = size / _seconds(encode, resident, **POSITIONS)
                after_each(tables)  # The profiler is the likeliest thing to be missing.
                kernels.append({"tokenizer": name, **_kernel_times(encode, resident)})
            after_each(tables)
    return tables


def _seconds(function, *arguments, **options) -> float:
    return medians(lambda: (function(*arguments, **options), torch.cuda.synchronize()), rounds=9)[0]


def _kernel_times(encode, text: Text) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        encode(text)
        torch.cuda.synchronize()
    return {row.key[:24]: row.device_time_total for row in profile.key_averages() if row.device_time_total}


def main() -> None:
    parser = argparse.ArgumentParser(description="Times a GPU, and saves each figure as soon as it is known.")
    parser.add_argument("data", type=Path, help="the folder that holds tokenizers/ and corpus/")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--tokenizers", nargs="+", choices=TOKENIZERS, default=list(TOKENIZERS))
    options = parser.parse_args()

    def keep(tables: dict[str, Table]) -> None:
        save(options.out, torch.get_num_threads(), tables)
        print(tables["gpu"].rows[-1], flush=True)

    tables = on_device(options.data, options.tokenizers, keep)
    print(*(table.markdown() for table in tables.values()), sep="\n")


if __name__ == "__main__":
    main()
