"""The published templates that trl ships, read where they are installed."""

import functools
import importlib.util
import json
import re
from pathlib import Path

import pytest
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from gputok import GputokError, Tokenizer
from tests import trained
from tests.chat.helpers import chat, runs

TRL = importlib.util.find_spec("trl")
PATHS = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
FAMILIES = [path for path in PATHS if not re.search(r"_v\d+\.|_training", path.name)]
TAG = re.compile(r"<[|｜][^<>\s'\"{}]*>|</?[a-zA-Z_:]+\|?>|\[/?[A-Z_]+]")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PATHS, reason="trl is not installed")]

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": SCHEMA}}]


def with_calls(count, spell=dict):
    functions = [{"name": "find", "arguments": spell({"city": f"say{4 + k}"})} for k in range(count)]
    calls = [{"id": f"call0000{k}", "type": "function", "function": functions[k]} for k in range(count)]
    results = [
        {"role": "tool", "name": "find", "tool_call_id": call["id"], "content": "got0"} for call in calls
    ]
    calling = {"role": "assistant", "content": None if count == 1 else "", "tool_calls": calls}
    return [*chat("ask1"), calling, *results, *chat("", "say1", "ask2", "say2")[1:]]


PLAIN = chat("ask1", "say1", "ask2", "say2")
CASES = [
    ([{"role": "system", "content": "ask0"}, *PLAIN], None),
    ([message | {"reasoning": "say3"} if k % 2 else message for k, message in enumerate(PLAIN)], None),
    ([m | {"content": [{"type": "text", "text": m["content"]}]} for m in PLAIN], None),
    (with_calls(1), TOOLS),
    (with_calls(2), TOOLS),
    (with_calls(1, json.dumps), TOOLS),
]


@functools.cache
def pair():
    """Ours and transformers', with a special token for each tag of any template."""
    tags = {tag for path in PATHS for tag in TAG.findall(path.read_text("utf-8"))} | {"<|user|>", "<|tool|>"}
    backend = trained.transformers_twin("gpt2").backend_tokenizer
    reference = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    reference.add_tokens([AddedToken(tag, special=True, normalized=False) for tag in sorted(tags)])
    return Tokenizer.from_transformers(reference, "cpu"), reference


def words(text):
    return sorted(re.findall(r"(?:say|ask|got)\d", text))


@pytest.mark.parametrize("path", FAMILIES, ids=lambda path: path.stem)
def test_text_labels_and_growing(path):
    (tok, reference), compared = pair(), 0
    for messages, tools in CASES:
        options = {"chat_template": path.read_text("utf-8"), "tools": tools}
        try:
            text = reference.apply_chat_template(messages, tokenize=False, **options)
        except Exception:
            with pytest.raises(GputokError):
                tok.apply_chat_template(messages, tokenize=False, **options)
            continue
        if not set(words(repr(messages))) - {"say3"} <= set(words(text)):
            with pytest.raises(GputokError, match="leaves out"):
                tok.apply_chat_template(messages, tokenize=False, **options)
            continue
        assert tok.apply_chat_template(messages, tokenize=False, **options) == text
        labelled = runs(tok, tok.encode_chats(messages, return_labels="assistant", **options).labels)
        assert words(" ".join(labelled)) == [word for word in words(text) if "say" in word]
        assert_grows(tok, messages[: -3 if tools else -1], options)
        compared += 1
    assert compared


def assert_grows(tok, messages, options):
    """After the model's last turn, a step adds what the whole rendering has there."""
    rows = tok.encode_chats(messages, return_labels="last", add_generation_prompt=True, **options)
    ids, turn = rows.ids.tolist(), max(k for k, m in enumerate(messages) if m["role"] == "assistant")
    start, end = re.search("x+", "".join("-x"[label >= 0] for label in rows.labels.tolist())).span()
    end -= tok.decode(ids[end - 1]).isspace()
    conversation = tok.conversation(messages[:turn], **options)
    cut_off = conversation.copy()
    conversation.add_completion(ids[start:end])
    cut_off.add_completion(ids[start : end - 1])
    assert conversation.add_messages(messages[turn + 1 :]).tolist() == ids[end:]
    assert cut_off.add_messages(messages[turn + 1 :]).tolist() == ids[end - 1 :]


@pytest.mark.parametrize(
    "name", ["glm4moe", "gemma3", "gemma4", "gptoss", "llama3_1", "qwen3_coder", "qwen2_5"]
)
def test_labels_are_those_of_the_twin_with_generation_blocks(name):
    tok, compared = pair()[0], 0
    for messages, tools in (CASES[0], CASES[3], (CASES[3][0][:2], TOOLS))[: 1 if name == "gemma3" else 3]:
        messages = [message | {"content": message["content"] or ""} for message in messages]
        found = []
        for suffix in ("", "_training"):
            template = PATHS[0].with_name(f"{name}{suffix}.jinja").read_text("utf-8")
            rows = tok.encode_chats(messages, tools=tools, chat_template=template, return_labels="assistant")
            found.append("".join("".join(runs(tok, rows.labels)).split()))
        assert found[0] == found[1]
        compared += 1
    assert compared
