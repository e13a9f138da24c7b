"""`as_transformers`, inside transformers, datasets and TRL, on tiny models."""

import itertools
import pickle

import pytest
import torch
import transformers

from gputok import Tokenizer, UnsupportedError
from tests import trained
from tests.texts import sentences

TEXTS = sentences(16, 3)
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def both(family):
    reference = trained.transformers_twin(family)
    return Tokenizer.from_transformers(reference, "cpu").as_transformers(), reference


def tiny(kind, adapter):
    torch.manual_seed(0)
    model = getattr(transformers, kind)
    return model(model.config_class(vocab_size=len(adapter), **TINY)).eval()


def training(tmp_path):
    return {
        "output_dir": tmp_path,
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "report_to": [],
        "use_cpu": True,
        "disable_tqdm": True,
    }


@pytest.mark.parametrize("family", ["bert", "roberta", "t5"])
@pytest.mark.parametrize(
    ("texts", "options"),
    [
        ((TEXTS[0],), {}),
        ((TEXTS,), {}),
        ((TEXTS[0], TEXTS[1]), {"return_offsets_mapping": True, "return_length": True}),
        ((list(itertools.pairwise(TEXTS)),), {"truncation": True, "max_length": 15}),
        ((TEXTS,), {"padding": True, "return_tensors": "pt", "return_special_tokens_mask": True}),
        (
            (TEXTS,),
            {
                "padding": "max_length",
                "truncation": True,
                "max_length": 12,
                "return_tensors": "np",
                "padding_side": "left",
            },
        ),
        ((TEXTS,), {"truncation": True, "max_length": 12, "stride": 2, "return_overflowing_tokens": True}),
        ((TEXTS[0].split(),), {"is_split_into_words": True}),
        (([text.split() for text in TEXTS],), {"is_split_into_words": True, "padding": True}),
        ((TEXTS,), {"text_target": TEXTS[::-1], "padding": True, "add_special_tokens": False}),
    ],
)
def test_calls(family, texts, options):
    adapter, reference = both(family)
    found, expected = (pickle.loads(pickle.dumps(adapter(*texts, **options))), reference(*texts, **options))
    assert set(found) == set(expected)
    for name, value in expected.items():
        assert type(found[name]) is type(value)
        assert (
            torch.equal(torch.as_tensor(found[name]), torch.as_tensor(value))
            if hasattr(value, "shape")
            else found[name] == value
        )
    for question, arguments in (
        ("word_ids", ()),
        ("tokens", ()),
        ("char_to_token", (0, 1)),
        ("word_to_chars", (0, 0)),
        ("token_to_chars", (0, 1)),
    ):
        assert getattr(found, question)(*arguments) == getattr(expected, question)(*arguments)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_row_may_exceed_the_length_that_others_are_padded_to(side):
    theirs = trained.transformers_twin("roberta")
    ours = Tokenizer.from_transformers(theirs, "cpu").as_transformers()
    options = {"padding": "max_length", "max_length": 6, "padding_side": side, "return_offsets_mapping": True}
    assert ours(["a", "of the " * 9], **options).data == theirs(["a", "of the " * 9], **options).data


@pytest.mark.parametrize("family", ["gpt2", "spm bpe"])
def test_bos_and_eos(family, tmp_path):
    ours = trained.load(family, bos_token="<s>", eos_token="</s>").as_transformers()
    plain = ours.encode("the")
    assert ours.encode("the</s>") == [*plain, ours.eos_token_id]
    ours.add_eos_token = True
    assert (ours.add_bos_token, ours.encode("the")) == (False, [*plain, ours.eos_token_id])
    ours.add_bos_token, ours.add_eos_token = True, False
    ours.save_pretrained(tmp_path)
    assert Tokenizer.from_pretrained(tmp_path).encode("the") == [ours.bos_token_id, *plain]


def test_the_rest_of_the_interface(tmp_path):
    adapter, reference = both("roberta")
    assert isinstance(adapter, transformers.PreTrainedTokenizerBase)
    messages = [{"role": "user", "content": "Hi </s>"}]
    for use in (
        lambda t: (
            t.add_special_tokens({"pad_token": "[P]"}),
            t.add_tokens(["fresh", "fresh"]),
            len(t),
            t.vocab_size,
        ),
        lambda t: dict(t(["so fresh", ""], padding=True)),
        lambda t: (
            t.tokenize(TEXTS[0]),
            t.encode(TEXTS[0]),
            t.convert_tokens_to_ids(["a", "no such"]),
            t.get_added_vocab(),
        ),
        lambda t: t.batch_decode(t(TEXTS).input_ids, skip_special_tokens=True),
        lambda t: (sorted(t.all_special_ids), t.num_special_tokens_to_add(pair=True)),
        lambda t: dict(t.apply_chat_template(messages, add_generation_prompt=True)),
    ):
        assert use(adapter) == use(reference)
    assert adapter.apply_chat_template(messages, sanitize_control_tokens=True)["input_ids"].count(2) == 1
    adapter.save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(["so fresh", ""], padding=True) == reference(
        ["so fresh", ""], padding=True
    )


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_stop_strings(family):
    adapter, reference = both(family)
    stops = ["of the", "你好"][: 1 + (family != "bert")]
    ids = torch.tensor([reference.encode("one of the 你好 two", add_special_tokens=False)])

    def stopped(tokenizer):
        transformers.generation.stopping_criteria.STOP_STRING_EMBEDDING_CACHE.clear()
        criteria = transformers.StopStringCriteria(tokenizer, stops)
        return [bool(criteria(ids[:, : end + 1], None)) for end in range(ids.shape[1])]

    assert stopped(adapter) == stopped(reference) and sum(stopped(adapter)) == len(stops)
    model, options = tiny("LlamaForCausalLM", adapter), {"max_new_tokens": 9, "do_sample": False}
    free = model.generate(ids, **options)[0, ids.shape[1] :]
    options["stop_strings"] = [reference.decode(free[2:4]).strip("\ufffd") or "the"]
    found, expected = (model.generate(ids, tokenizer=each, **options) for each in (adapter, reference))
    assert found.tolist() == expected.tolist()


@pytest.mark.skipif(
    not hasattr(transformers.TokenizersBackend, "_get_control_tokens"), reason="it is too old"
)
@pytest.mark.parametrize("listed", [None, ["<tool>"], []])
@pytest.mark.parametrize("sanitizes", [False, True])
def test_the_configs_control_token_keys(listed, sanitizes, tmp_path):
    made = trained.transformers_twin("gpt2")
    made.add_tokens(["<tool>", "<think>"])
    made.chat_template = "{% for m in messages %}<s><think>{{ m.content }}</s>{% endfor %}"
    made.chat_control_tokens, made.sanitize_control_tokens = listed, sanitizes
    made.save_pretrained(tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    Tokenizer.from_pretrained(tmp_path, "cpu").as_transformers().save_pretrained(tmp_path / "again")
    adapter = Tokenizer.from_pretrained(tmp_path / "again", "cpu").as_transformers()
    chat = [{"role": "user", "content": "a </s> b <tool> c <think> d"}]
    shapes = {}, {"sanitize_control_tokens": not sanitizes}, {"truncation": True, "max_length": 7}
    for options in shapes:
        assert adapter.apply_chat_template(chat, **options) == reference.apply_chat_template(chat, **options)
    options = {"padding": True, "return_tensors": "pt", "return_dict": False}
    found, expected = (t.apply_chat_template([chat, chat * 2], **options) for t in (adapter, reference))
    assert found.tolist() == expected.tolist()
    assert found[0].tolist().count(adapter.convert_tokens_to_ids("<tool>")) == (not (sanitizes and listed))


def test_a_template_that_is_a_function_is_refused_by_name():
    tok = trained.load("gpt2")
    tok.chat_template = lambda messages, **_: [message["content"] for message in messages]
    with pytest.raises(UnsupportedError, match="is a function"):
        tok.as_transformers().apply_chat_template([{"role": "user", "content": "Hi"}])


def test_a_sampled_calls_tokens_are_those_of_its_ids():
    reference = trained.transformers_twin("gpt2")
    reference.backend_tokenizer.model.dropout = 0.5
    batch = Tokenizer.from_transformers(reference, "cpu").as_transformers()(TEXTS, TEXTS)
    assert [len(batch.word_ids(row)) for row in range(len(TEXTS))] == list(map(len, batch.input_ids))
    assert [row.ids for row in batch.encodings] == batch.input_ids


@pytest.mark.parametrize(
    ("task", "kind", "family", "options"),
    [
        ("text-generation", "LlamaForCausalLM", "gpt2", {"max_new_tokens": 4, "do_sample": False}),
        ("text-classification", "BertForSequenceClassification", "bert", {"batch_size": 2}),
        ("ner", "BertForTokenClassification", "bert", {"aggregation_strategy": "first"}),
    ],
)
def test_pipelines(task, kind, family, options):
    adapter, reference = both(family)
    model = tiny(kind, adapter)
    found, expected = (
        transformers.pipeline(task, model, tokenizer=t, device="cpu")(TEXTS[:3], **options)
        for t in (adapter, reference)
    )
    assert found == expected


@pytest.mark.parametrize("objective", ["classes", "masked", "causal"])
def test_trainer_and_datasets(objective, tmp_path):
    Dataset = pytest.importorskip("datasets").Dataset

    def loss(tokenizer):
        rows = Dataset.from_dict({"text": TEXTS} | ({"label": [0, 1] * 8} if objective == "classes" else {}))
        rows = rows.map(
            lambda batch: tokenizer(batch["text"], truncation=True, max_length=32),
            batched=True,
            num_proc=2,
            remove_columns="text",
        )
        kind = {
            "classes": "BertForSequenceClassification",
            "masked": "BertForMaskedLM",
            "causal": "LlamaForCausalLM",
        }[objective]
        collator = (
            transformers.DataCollatorWithPadding(tokenizer)
            if objective == "classes"
            else transformers.DataCollatorForLanguageModeling(tokenizer, mlm=objective == "masked")
        )
        arguments = transformers.TrainingArguments(**training(tmp_path))
        return (
            transformers.Trainer(tiny(kind, tokenizer), arguments, collator, rows, processing_class=tokenizer)
            .train()
            .training_loss
        )

    adapter, reference = both("gpt2" if objective == "causal" else "bert")
    pytest.importorskip("accelerate")
    assert loss(adapter) == pytest.approx(loss(reference))


def test_sft_trainer(tmp_path):
    trl = pytest.importorskip("trl")
    Dataset = pytest.importorskip("datasets").Dataset

    def loss(tokenizer):
        rows = Dataset.from_dict(
            {
                "messages": [
                    [{"role": "user", "content": a}, {"role": "assistant", "content": b}]
                    for a, b in itertools.pairwise(TEXTS)
                ]
            }
        )
        arguments = trl.SFTConfig(**training(tmp_path), bf16=False)
        return (
            trl.SFTTrainer(
                tiny("LlamaForCausalLM", tokenizer), arguments, train_dataset=rows, processing_class=tokenizer
            )
            .train()
            .training_loss
        )

    adapter, reference = both("gpt2")
    assert loss(adapter) == pytest.approx(loss(reference))


def test_left_padded_generation_with_distilgpt2(hub):
    name, prompts = "distilbert/distilgpt2", ["The capital of France is", "你好", "Once"]
    model, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name, padding_side="left"),
    )
    reference.pad_token, tok = (
        reference.eos_token,
        Tokenizer.from_pretrained(name, "cpu", padding_side="left"),
    )
    options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": tok.pad_token_id}
    expected = reference.batch_decode(
        model.generate(**reference(prompts, padding=True, return_tensors="pt"), **options),
        skip_special_tokens=True,
    )
    output = model.generate(**tok(prompts), **options)
    assert tok.batch_decode(output, skip_special_tokens=True) == expected
    for prompt, row, text in zip(prompts, output, expected):
        stream = tok.decode_stream(row[:-12], skip_special_tokens=True)
        assert prompt + "".join(map(stream.step, row[-12:])) + stream.finish() == text
