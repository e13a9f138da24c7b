import random

import pytest

from gputok import GputokError
from gputok.chat.template import JinjaTemplate
from tests.chat.helpers import CALLING, RESULT, TOOLED, UNCLOSED, chat, runs, tagged
from tests.texts import sentences

SYSTEM = {"role": "system", "content": "Be brief."}


def exchanges(count):
    rng, texts, made = random.Random(0), sentences(50), []
    for _ in range(count):
        question, answer = chat(*(" ".join(rng.choices(texts, k=rng.choice([1, 1, 9]))) for _ in range(2)))
        made.append([question, *[CALLING, RESULT, RESULT] * rng.randrange(2), answer])
    return made


def joined(exchanges):
    return [SYSTEM, *(message for exchange in exchanges for message in exchange)]


@pytest.mark.parametrize("options", [{"add_generation_prompt": True}, {"return_labels": "assistant"}])
@pytest.mark.parametrize("template", [TOOLED, UNCLOSED])
def test_the_most_exchanges_that_fit_are_kept(template, options):
    tok, made = tagged(), exchanges(8)
    options = {"chat_template": template, **options}
    suffixes = tok.encode_chats([joined(made[k:]) for k in range(8)], **options)
    for k, length in enumerate(suffixes.lengths.tolist()):
        for longest, expected in [(length, k), (length - 1, k + 1)][: 8 - k]:
            rows = tok.encode_chats([chat("a", "b"), joined(made)], max_length=longest, **options)[1:]
            assert rows.ids.equal(suffixes[expected])
            assert rows.labels is None or rows.labels.equal(suffixes[[expected]].labels)
    with pytest.raises(GputokError, match=r"Conversation 1 .* truncation=True") as caught:
        tok.apply_chat_template([chat("a", "b"), joined(made)], max_length=length - 1, **options)
    assert caught.value.row == 1


def test_it_takes_a_few_renderings(monkeypatch):
    tok, messages, counts, render = tagged(), joined(exchanges(300)), [], JinjaTemplate.render
    total = len(tok.encode_chats(messages, chat_template=TOOLED).ids)
    monkeypatch.setattr(JinjaTemplate, "render", lambda *given: counts.append(1) or render(*given))
    for share in (0.02, 0.3, 0.9):
        counts.clear()
        assert len(tok.encode_chats(messages, chat_template=TOOLED, max_length=int(share * total)).ids) > 100
        assert len(counts) <= 7


def test_labels_need_a_turn_of_the_models_to_stay():
    tok, messages = tagged(), chat("a", "one", "b", "two " * 30, "c")
    options = {"chat_template": TOOLED, "max_length": 20}
    assert tok.decode(tok.encode_chats(messages, **options).ids) == "<|user|>c</s>\n"
    with pytest.raises(GputokError, match="last exchange"):
        tok.encode_chats(messages, return_labels="assistant", **options)


def test_other_ways_to_set_the_length():
    tok, messages = tagged().to("cpu"), chat("a " * 30, "one", "b", "two")
    tok.chat_template, tok.model_max_length = TOOLED, 20
    whole, last = tok.encode_chats([messages, messages[2:]])
    assert tok.encode_chats(messages, truncation=True).ids.equal(whole[:20])
    assert tok.encode_chats(messages, truncation="turns").ids.equal(last)
    assert tok.apply_chat_template(messages, truncation="turns", tokenize=False) == tok.decode(last)
    batch = tok.apply_chat_template(messages, max_length=24, padding="max_length", return_labels="assistant")
    assert batch.labels.shape == (1, 24) and runs(tok, batch.labels[0]) == ["two</s>"]
