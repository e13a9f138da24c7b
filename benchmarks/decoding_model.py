"""ESTIMATES an H100's time for decoding and retokenizing, as benchmarks/gpu_model.py does for encoding.

    python -m benchmarks.decoding_model DATA [--tokenizers qwen3 bert] [--texts english] [--kernels]

The real PTX runs in ptxsim on a sample of int64 ids that are on the device, and its counts are scaled
to 64 MB of text. Every row has lost its last token, so that some stop inside a character. Each tokenizer
retokenizes the ids of the one before it. The host's time is not counted.
"""

import argparse
import math
from pathlib import Path

import torch

from benchmarks.data import corpus
from benchmarks.decoding import NAMES, STOPS, loaded
from benchmarks.gpu_model import LARGE, costs_of, sample_of
from benchmarks.report import Table
from gputok import Ragged
from gputok.backends.cuda.backend import SLICE_WEIGHT
from tools.simulated_gpu import simulated

SAMPLE_BYTES = 500_000
TEXTS = ("english", "multilingual", "chat")


def measure(host_source, host_target, texts, kernels=False):
    """GB/s of the text, and whether the results equal the CPU's."""
    source, target = (simulated(tok, check_races=False) for tok in (host_source, host_target))
    rows = [row[:-1] for row in host_source.encode_batch(texts, add_special_tokens=False)]
    ids = Ragged(torch.cat(rows), torch.tensor([0, *map(len, rows)]).cumsum(0))
    text = host_source.decode_to_text(ids, skip_special_tokens=True)
    size, weight = len(text.data), len(text.data) + len(text)
    # One log for both, and as many slices as 64 MB would have.
    source._encoder.backend.gpu.events = target._encoder.backend.gpu.events
    target._encoder.backend.slice_weight = -(-weight // math.ceil(LARGE * weight / size / SLICE_WEIGHT))
    options = {"split_special_tokens": True, "dtype": torch.int32}
    encoded = host_target.encode_batch(text, **options)
    calls = {
        "decode_to_text": (lambda: source.decode_to_text(ids, skip_special_tokens=True), text),
        "find_stops": (lambda: source.find_stops(ids, STOPS), host_source.find_stops(ids, STOPS)),
        "encode_batch": (lambda: target.encode_batch(text, **options), encoded),
        "retokenize": (lambda: target.retokenize(ids, source, **options), encoded),
    }
    figures = {"exact": True}
    for name, (call, expected) in calls.items():
        costs, found = costs_of(target, call)
        estimates = [cost.estimate(LARGE / size) for cost in costs]
        figures["exact"] &= found.tolist() == expected.tolist()
        figures[name] = LARGE / sum(estimate.seconds for estimate in estimates) / 1e9
        for cost, estimate in zip(costs, estimates) if kernels and name == "decode_to_text" else ():
            print(f"{cost.name}: {1e6 * estimate.seconds:,.0f} µs, {estimate.bound}")
    figures["exact"] = "yes" if figures["exact"] else "NO"
    return figures | {"retokenize / encode_batch": figures["retokenize"] / figures["encode_batch"]}


def decoding_estimates(data: Path, names=NAMES, texts=TEXTS, kernels=False) -> Table:
    rows = []
    for first, second in zip(names, [*names[1:], names[0]]):
        for text in texts:
            sample = sample_of(corpus(data, text)[1], SAMPLE_BYTES)
            figures = measure(loaded(data, first)[0], loaded(data, second)[0], sample, kernels)
            rows.append({"ids of": first, "target": second, "text": text} | figures)
    return Table("From ids: ESTIMATES for an H100, in GB/s of text", rows)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds tokenizers/ and corpus/")
    parser.add_argument("--tokenizers", nargs="+", default=NAMES)
    parser.add_argument("--texts", nargs="+", default=TEXTS)
    parser.add_argument("--kernels", action="store_true", help="print each launch of decoding")
    options = parser.parse_args()
    table = decoding_estimates(options.data, options.tokenizers, options.texts, options.kernels)
    print(table.markdown())
    return not all(row["exact"] == "yes" for row in table.rows)


if __name__ == "__main__":
    raise SystemExit(main())
