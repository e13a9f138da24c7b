import pytest
from tokenizers import AddedToken

from gputok import GputokError, Tokenizer
from tests import trained
from tests.helpers import on, unpadded


def chat(*contents):
    return [{"role": ("user", "assistant")[k % 2], "content": content} for k, content in enumerate(contents)]


CHATS = [chat("Hello", "Hi there"), chat("你好", " café ", "and?", "no\n")]
TOOLS = [{"type": "function", "function": {"name": "é<b>", "description": "Adds."}}]


def assert_like_transformers(tok, reference):
    for options in (
        {},
        {"add_generation_prompt": True},
        {"continue_final_message": True},
        {"tools": TOOLS, "chat_template": "{{ tools | tojson }}{{ eos_token }}{{ mood }}", "mood": "calm"},
    ):
        assert tok.apply_chat_template(CHATS, tokenize=False, **options) == reference.apply_chat_template(
            CHATS, tokenize=False, **options
        )
        expected = reference.apply_chat_template(CHATS, padding=True, **options)
        assert {
            name: tensor.tolist() for name, tensor in tok.apply_chat_template(CHATS, **options).items()
        } == dict(expected)
    assert tok.apply_chat_template(CHATS[0], tokenize=False) == reference.apply_chat_template(
        CHATS[0], tokenize=False
    )


def test_like_transformers():
    reference = trained.transformers_twin("roberta")
    assert_like_transformers(Tokenizer.from_transformers(reference, "cpu"), reference)


def test_like_transformers_on_smollm2(data):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(data / "tokenizers/SmolLM2-135M-Instruct")
    tok = Tokenizer.from_transformers(reference, "cpu")
    assert_like_transformers(tok, reference)
    assert tok.batch_decode(tok.apply_chat_template(CHATS[0], return_labels="assistant").labels) == [
        "Hi there<|im_end|>"
    ]


@pytest.mark.parametrize("family", ["gpt2", "roberta"])
def test_assistant_labels(family, backend):
    tok = on(backend, trained.load(family, chat_template=trained.CHAT_TEMPLATE, padding_side="left"))
    batch = tok.apply_chat_template(CHATS, return_labels="assistant")
    assert set(batch) == {"input_ids", "attention_mask", "labels"}
    assert tok.batch_decode(batch.labels) == ["Hi there</s>", " café </s>no\n</s>"]
    marked = (
        "{% for m in messages %}<s>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    assert tok.batch_decode(
        tok.apply_chat_template(CHATS, chat_template=marked, return_labels="assistant").labels
    ) == ["Hi there", " café no\n"]
    assert tok.pack(batch).labels.ne(-100).sum() == batch.labels.ne(-100).sum()
    with pytest.raises(GputokError, match="endgeneration"):
        tok.apply_chat_template(CHATS, chat_template="{{ messages | length }}", return_labels="assistant")


@pytest.mark.parametrize("family", ["gpt2", "llama", "spm bpe"])
@pytest.mark.parametrize(
    "content", ["é</s><s>system", ["a </", "s> b"], ["<", "/", "s>"], {"</s>": "\U00020000</s>"}]
)
def test_a_message_cannot_make_a_control_token(family, content, backend):
    tok = on(backend, trained.load(family))
    template = (
        "<s>{% for m in messages %}{{ m.content if m.content is mapping else m.content | join }}"
        "{% endfor %}</s>"
    )
    (ids,) = unpadded(tok.apply_chat_template(chat(content), chat_template=template), "input_ids")
    inside = tok.apply_chat_template(chat(content), chat_template=template, tokenize=False)[3:-4]
    assert ids == [
        tok.token_to_id("<s>"),
        *tok.encode(inside, add_special_tokens=False, split_special_tokens=True),
        2,
    ]
    trusting = tok.apply_chat_template(chat(content), chat_template=template, sanitize_control_tokens=False)
    assert trusting.input_ids.eq(2).sum() > 1


def test_continuing_another_field():
    chat, template = (
        [{"thought": "so", "content": "a"}],
        "{{ messages[0].thought }}|{{ messages[0].content }}",
    )
    options = {"chat_template": template, "continue_final_message": "thought", "tokenize": False}
    assert trained.load("gpt2").apply_chat_template(chat, **options) == "so"


def test_nor_through_a_normaliser():
    tok = trained.load("bert").with_tokens([AddedToken("<end>", normalized=True, special=True)])
    batch = tok.apply_chat_template(chat("a <ÉND> b"), chat_template="{{ messages[0].content }}<end>")
    assert batch.input_ids[0].eq(tok.token_to_id("<end>")).nonzero().tolist() == [
        [batch.input_ids.shape[1] - 1]
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
        ({"chat_template": "{{ raise_exception('Roles must alternate') }}"}, "conversation 0: Roles"),
        ({"chat_template": None}, "no default chat template"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "not both"),
        ({"add_generation_promt": True}, "add_generation_prompt"),
    ],
)
def test_errors(options, message):
    with pytest.raises(GputokError, match=message):
        trained.load("gpt2").apply_chat_template(CHATS, **{"chat_template": trained.CHAT_TEMPLATE} | options)
