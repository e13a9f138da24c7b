"""Each template here has one habit of the published ones."""

import gzip
import json

import pytest

from gputok import GputokError, Tokenizer
from gputok.chat.template import JinjaTemplate
from tests import trained
from tests.chat.helpers import CALL, CALLING, NESTED, RESULT, TOOLED, UNCLOSED, chat, runs, tagged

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
        ["one<s>", TWO],
    ),
    "no closer for the last turn": (
        LOOP + "<s>{{ m.role }}\n{{ m.content }}{{ '' if loop.last else '</s>' }}{% endfor %}" + PROMPT,
        [ONE, TWO],
    ),
    "instructions before the prompt": (
        LOOP + TURN + "{% endfor %}{{ '<s>system\nAnswer.</s>' if add_generation_prompt }}" + PROMPT,
        [ONE, TWO],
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
    (unlabelled,) = tok.apply_chat_template(messages, chat_template=template, **options).input_ids.tolist()
    lacks_stop = template == HABITS["no closer for the last turn"][0] and messages[-1].get("weight", 1)
    assert batch.input_ids.tolist() == [unlabelled + [tok.token_to_id("</s>")] * bool(lacks_stop)]
    return runs(tok, batch.labels[0])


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
    labelled(tok, chat("a", "b"), HABITS[habit][0])  # The template's habits are learnt once.
    counts, render = [], JinjaTemplate.render
    monkeypatch.setattr(JinjaTemplate, "render", lambda *given: counts.append(1) or render(*given))
    assert len(labelled(tok, chat(*["a", "b"] * 40), HABITS[habit][0])) == 40
    assert len(counts) <= (2 if habit == "plain" else 7)


def test_prompts_openings_and_empty_turns(tok):
    template = trained.CHAT_TEMPLATE
    assert labelled(tok, chat("a", "one", "b"), template, add_generation_prompt=True) == [ONE]
    assert labelled(tok, chat("a", "one", "b", "tw"), template, continue_final_message=True) == [ONE, "tw"]
    assert labelled(tok, chat("a", "one", "b", "")[1:], template) == [ONE, "</s>"]
    with pytest.raises(GputokError, match="no turn of the assistant's"):
        labelled(tok, chat("a"), template)


def test_a_tools_answer_inside_the_assistants_turn_is_not_labelled(tok):
    template = (
        "{% for m in messages if m.role != 'tool' %}<s>{{ m.role }}\n{{ m.content }}{% if m.calls %}"
        "{{ m.calls }}{% for k in range(messages | length) if messages[k].get('role') == 'tool' %}"
        "={{ messages[k].get('content') }}={% endfor %}{% endif %}</s>{% endfor %}" + PROMPT
    )
    messages = [*chat("a", ""), {"role": "tool", "content": "4"}, {"role": "assistant", "content": "two"}]
    messages[1]["calls"] = "add"
    assert labelled(tok, messages, template) == ["add", "</s>", TWO]


@pytest.mark.parametrize("habit", HABITS)
def test_only_the_last_turn(tok, habit):
    template, expected = HABITS[habit]
    rows = tok.encode_chats(chat("a", "one", "b", "two"), chat_template=template, return_labels="last")
    assert runs(tok, rows.labels) == expected[1:]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (UNCLOSED, chat("a", "one", "b", "two"), ["one<|user|>", "two<|user|>"]),
        (UNCLOSED, [*chat("a"), CALLING, RESULT, *chat("", "two")[1:]], [CALL + "<|tool|>", "two<|user|>"]),
        (UNCLOSED, [*chat("a"), CALLING], [CALL + "<|tool|>"]),
        (NESTED, [*chat("a"), CALLING, RESULT, *chat("", "two")[1:]], [CALL + "<result>", TWO]),
        (NESTED, [*chat("a"), CALLING], [CALL + "<result>"]),
        (
            UNCLOSED.replace(
                "{% endfor %}{{", "{% for r in m.tool_responses %}<result>{{ r.x }}{% endfor %}{% endfor %}{{"
            ),
            [*chat("a"), CALLING | {"tool_responses": [{"x": 4}]}],
            [CALL + "<result>"],
        ),
        (TOOLED, [*chat("a"), CALLING, RESULT], [CALL + "</s>"]),
    ],
)
def test_the_token_that_stops_generation_is_labelled(template, messages, expected):
    tok = tagged()
    rows = tok.encode_chats(messages, chat_template=template, return_labels="assistant")
    assert runs(tok, rows.labels) == expected
    text = tok.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert tok.decode(rows.ids).removeprefix(text) in ("", "<|user|>", "<|tool|>", "<result>")


def test_the_role_model_counts_where_the_template_knows_it(tok):
    messages = [*chat("a"), {"role": "model", "content": "one"}]
    template = trained.CHAT_TEMPLATE.replace("m.role", "m.role | replace('assistant', 'model')")
    assert labelled(tok, messages, template.replace("<s>assistant", "<s>model")) == [ONE]
    with pytest.raises(GputokError, match="'user', 'model'"):
        labelled(tok, messages, trained.CHAT_TEMPLATE)


def test_a_system_prompt_that_changes_the_generation_prompt(tok):
    header = "<s>assistant\n{{ '[]' if '/quiet' in messages[0].content }}"
    turn = "{% if m.role == 'assistant' %}" + header + "{% else %}<s>{% endif %}{{ m.content }}</s>"
    template = LOOP + turn + "{% endfor %}{% if add_generation_prompt %}" + header + "{% endif %}"
    for system in ("Hi.", "Hi. /quiet"):
        assert labelled(tok, [{"role": "system", "content": system}, *chat("a", "one")], template) == [ONE]


def test_a_default_system_prompt_in_the_first_turn_is_not_labelled(tok):
    template = LOOP + "{{ '<s>system\nBe kind.</s>' if loop.first }}" + TURN + "{% endfor %}" + PROMPT
    assert labelled(tok, chat("a", "one")[1:], template) == [ONE]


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
