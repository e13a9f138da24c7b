"""Libraries that reach past a tokenizer's base class. tools/integrations/ has the heavier ones."""

import copy

import pytest
import torch
import transformers

import gputok
from tests import trained
from tests.integrations.acceleration.twins import DOCUMENTS, Twins, small
from tests.integrations.test_transformers import tiny

LONG = " ".join(DOCUMENTS)[:1200]


def test_generate_with_stop_strings():
    twins = small("gpt2")
    model = tiny("LlamaForCausalLM", twins.plain)

    def generate(tokenizer, **options):
        prompt = tokenizer(LONG, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=12, do_sample=False, tokenizer=tokenizer, **options)
        return output[0, prompt.input_ids.shape[1] :].tolist()

    unstopped = generate(twins.plain)
    stop = next(text for text in map(twins.plain.decode, unstopped[1:]) if text.isascii())
    assert twins.compare(lambda t: generate(t, stop_strings=[stop]))
    assert len(generate(twins.fast, stop_strings=[stop])) < len(unstopped)


@pytest.mark.parametrize(
    ("task", "kind", "family", "options"),
    [
        ("text-classification", "BertForSequenceClassification", "bert", {}),
        ("token-classification", "BertForTokenClassification", "bert", {"aggregation_strategy": "first"}),
        ("text-generation", "LlamaForCausalLM", "gpt2", {"max_new_tokens": 3, "do_sample": False}),
    ],
)
def test_pipelines(task, kind, family, options):
    twins = small(family)
    model = tiny(kind, twins.plain)
    assert twins.compare(
        lambda t: transformers.pipeline(task, model, tokenizer=t, device="cpu")(LONG, **options)
    )


def test_whisper_decodes_timestamps_and_changes_its_prefix(hub):
    twins = Twins(lambda: transformers.AutoTokenizer.from_pretrained("openai/whisper-tiny"))
    twins.change(lambda t: t.set_prefix_tokens(language="french", predict_timestamps=True))
    spoken = [f"<|0.00|> {text}<|2.50|><|2.50|> the end<|4.00|>" for text in DOCUMENTS * 2]
    assert twins.call(spoken)
    ids = twins.plain(spoken).input_ids
    assert twins.fast.decode(ids[0], output_offsets=True)["offsets"][0]["timestamp"] == (0.0, 2.5)
    for options in (
        {"decode_with_timestamps": True},
        {"skip_special_tokens": True},
        {"output_offsets": True},
    ):
        twins.compare(lambda t, options=options: t.decode(ids[0], **options))
        twins.compare(lambda t, options=options: t.batch_decode(ids, **options))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_datasets_map_runs_on_gputok_in_its_workers():
    datasets = pytest.importorskip("datasets")
    twins = small("bert")
    torch.ones(1 << 20).sum()  # Starts torch's threads, which a forked worker then lacks.

    def encode(rows, tokenizer=twins.fast):
        encoded = tokenizer(rows["text"], padding="max_length", max_length=256, return_offsets_mapping=True)
        return {**encoded, "calls": [gputok.acceleration_report(tokenizer).accelerated] * len(rows["text"])}

    mapped = datasets.Dataset.from_dict({"text": DOCUMENTS * 6}).map(encode, batched=True, num_proc=2)[:]
    assert mapped["input_ids"] == twins.plain(DOCUMENTS * 6, padding="max_length", max_length=256).input_ids
    assert min(mapped["calls"]) >= 1


@pytest.mark.filterwarnings("error")
def test_datasets_finds_its_cache_again():
    hashed = pytest.importorskip("datasets.fingerprint").Hasher.hash
    tokenizer = gputok.accelerate(trained.transformers_twin("bert"))
    before = hashed(tokenizer)
    tokenizer(DOCUMENTS)
    assert hashed(tokenizer) == before
    changed = copy.deepcopy(tokenizer)
    changed.add_tokens(["<x>"])
    assert hashed(changed) != before
