"""Each template here has one habit of the published ones."""

import gzip
import importlib.util
import json
import re
from pathlib import Path

import pytest

from gputok import GputokError, Tokenizer
from gputok.chat import layout
from tests import trained
from tests.chat.test_encoding import chat

PROMPT = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
TURN = "<s>{{ m.role }}\n{{ m.content }}</s>\n"
LOOP = "{% for m in messages %}"
ONE, TWO = "one</s>", "two</s>"
HABITS = {
    "plain": (trained.CHAT_TEMPLATE, [ONE, TWO]),
    "reasoning in the last turn only": (
        LOOP + "<s>{{ m.role }}\n{{ '(think)' if loop.last and m.role == 'assistant' }}{{ m.content }}</s>\n"
        "{% endfor %}" + PROMPT,
        [ONE, "(think)two</s>"],
    ),
    "a prompt that opens reasoning": (
        LOOP + TURN + "{% endfor %}{% if add_generation_prompt %}<s>assistant\n<think>\n{% endif %}",
        [ONE, TWO],
    ),
    "another closer for the last turn": (
        LOOP + "<s>{{ m.role }}\n{{ m.content }}{{ '<mask>' if loop.last else '</s>' }}{% endfor %}" + PROMPT,
        [ONE, "two<mask>"],
    ),
    "eos after the conversation": (
        LOOP + TURN + "{% endfor %}{{ '<s>assistant\n' if add_generation_prompt else '<mask>' }}",
        [ONE, TWO],
    ),
    "a closer after the loop": (
        LOOP + "<s>{{ m.role }}:{{ m.content }}{% endfor %}"
        "{{ '<s>assistant:' if add_generation_prompt else '</s>' }}",
        ["one", TWO],
    ),
    "no prompt": (LOOP + TURN + "{% endfor %}", [ONE, TWO]),
    "a prompt that nobody asked for": (LOOP + TURN + "{% endfor %}<s>assistant\n\n", [ONE, TWO]),
    "such a prompt inside the loop": (
        LOOP + TURN + "{% if loop.last %}<s>assistant\n{% endif %}{% endfor %}",
        [ONE, TWO],
    ),
    "the header in the user's turn": (
        LOOP + "{{ '[Q]' + m.content + '[A]' if m.role == 'user' else m.content + '</s>' }}{% endfor %}",
        [ONE, TWO],
    ),
    "a system prompt before the last question": (
        LOOP
        + "{{ 'Be brief.' if loop.revindex <= 2 and m.role == 'user' }}"
        + TURN
        + "{% endfor %}"
        + PROMPT,
        [ONE, TWO],
    ),
    "a loop over indices": (
        "{% for k in range(messages | length) %}{% set m = messages[k] %}" + TURN + "{% endfor %}" + PROMPT,
        [ONE, TWO],
    ),
    "text that is gathered first": (
        "{% set all %}" + LOOP + TURN + "{% endfor %}{% endset %}{{ messages | length }}{{ all }}" + PROMPT,
        [ONE, TWO],
    ),
    "no special tokens": (
        LOOP + "{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}",
        [" one\n", " two\n"],  # Each space is in the same token as its word.
    ),
    "generation blocks": (
        LOOP + "<s>{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}</s>{% endgeneration %}{% endif %}{% endfor %}",
        [ONE, TWO],
    ),
}


@pytest.fixture(scope="module")
def tok():
    return trained.load("gpt2")


def labelled(tok, messages, template=None, **options):
    """The text of each run of labels."""
    batch = tok.apply_chat_template(messages, chat_template=template, return_labels="assistant", **options)
    assert batch.input_ids.equal(
        tok.apply_chat_template(messages, chat_template=template, **options).input_ids
    )
    (labels,) = batch.labels.tolist()
    runs = re.finditer("x+", "".join("-x"[label >= 0] for label in labels))
    return [tok.decode(labels[run.start() : run.end()]) for run in runs]


@pytest.mark.parametrize("habit", HABITS)
def test_turns_are_found_in_the_final_rendering(tok, habit):
    template, expected = HABITS[habit]
    # The user says the same words, so searching for a turn's text would not do.
    assert labelled(tok, chat("one", "one", "two", "two"), template) == expected


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("left_out", [0, 1])
def test_a_turn_of_no_weight_has_no_labels(tok, habit, left_out):
    template, expected = HABITS[habit]
    messages = chat("a", "one", "b", "two")
    messages[1]["weight"], messages[3]["weight"] = left_out, 1.0 - left_out
    assert labelled(tok, messages, template) == [expected[1 - left_out]]


@pytest.mark.parametrize("habit", HABITS)
def test_renderings_do_not_grow_with_the_turns(tok, habit, monkeypatch):
    counts, render = [], layout.render
    monkeypatch.setattr(layout, "render", lambda *given: counts.append(1) or render(*given))
    assert len(labelled(tok, chat(*["a", "b"] * 40), HABITS[habit][0])) == 40
    assert len(counts) <= 7


def test_prompts_openings_and_empty_turns(tok):
    template = trained.CHAT_TEMPLATE
    assert labelled(tok, chat("a", "one", "b"), template, add_generation_prompt=True) == [ONE]
    assert labelled(tok, chat("a", "one", "b", "tw"), template, continue_final_message=True) == [ONE, "tw"]
    assert labelled(tok, chat("a", "one", "b", "")[1:], template) == [ONE, "</s>"]
    assert labelled(tok, chat("a"), template) == []


def test_a_tools_answer_inside_the_assistants_turn_is_not_labelled(tok):
    template = (
        "{% for m in messages if m.role != 'tool' %}<s>{{ m.role }}\n{{ m.content }}{% if m.calls %}"
        "{{ m.calls }}{% for k in range(messages | length) if messages[k].get('role') == 'tool' %}"
        "={{ messages[k].get('content') }}={% endfor %}{% endif %}</s>{% endfor %}" + PROMPT
    )
    messages = [*chat("a", ""), {"role": "tool", "content": "4"}, {"role": "assistant", "content": "two"}]
    messages[1]["calls"] = "add"
    assert labelled(tok, messages, template) == ["add", "</s>", TWO]


def test_a_weight_that_is_no_number(tok):
    messages = [*chat("a"), {"role": "assistant", "content": "b", "weight": "0"}]
    with pytest.raises(GputokError, match="weight of message 1 of conversation 0"):
        labelled(tok, messages, trained.CHAT_TEMPLATE)


def test_qwen3(data):
    folder = data / "tokenizers/qwen3"
    tok = Tokenizer.from_bytes(gzip.decompress((folder / "tokenizer.json.gz").read_bytes()), "cpu")
    tok.chat_template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    messages = chat("a", "<think>\nhm\n</think>\n\none", "b", "<think>\nso\n</think>\n\ntwo")
    assert labelled(tok, messages) == ["one<|im_end|>", "<think>\nso\n</think>\n\ntwo<|im_end|>"]


@pytest.mark.slow
def test_the_templates_that_trl_ships(tok):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("trl is not installed")
    paths = sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))
    messages, tried = chat("ask1", "say1", "ask2", "say2"), 0
    for path in (path for path in paths if not re.search(r"_v\d+\.|_training", path.name)):
        options = {"chat_template": path.read_text("utf-8"), "bos_token": "<s>", "eos_token": "</s>"}
        try:
            shown = re.findall(r"say\d", tok.apply_chat_template(messages, tokenize=False, **options))
        except GputokError:  # It wants content in parts.
            continue
        labels = tok.apply_chat_template(messages, return_labels="assistant", **options).labels
        assert re.findall(r"(?:say|ask)\d", tok.decode(labels[0])) == shown, path.name
        tried += 1
    assert tried or not paths
