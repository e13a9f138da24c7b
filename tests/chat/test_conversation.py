import pytest
import torch

from gputok import GputokError
from gputok.chat.template import JinjaTemplate
from tests import trained
from tests.chat.helpers import CALL, CALLING, NESTED, RESULT, TOOLED, UNCLOSED, chat, runs, tagged
from tests.chat.test_encoding import python_format

SYSTEM = {"role": "system", "content": "Be brief."}
STOPS = {TOOLED: ("</s>", "</s>"), UNCLOSED: ("<|tool|>", "<|user|>"), NESTED: ("<result>", "</s>")}


def ids_of(tok, text):
    return tok.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("is_cut_off", [False, True])
@pytest.mark.parametrize("template", STOPS, ids=["closed", "unclosed", "nested"])
def test_it_grows_as_the_template_writes(template, is_cut_off):
    tok, (after_call, after_answer), said = tagged(), STOPS[template], []
    messages = [SYSTEM, *chat("a")]
    conversation = tok.conversation(messages, chat_template=template)
    for turn, text, stop, following in [
        (CALLING, CALL, after_call, [RESULT | {"content": "4</result></s>"}, RESULT]),
        (CALLING, CALL, after_call, [RESULT]),
        (chat("", "one")[1], "one", after_answer, chat("b")),
        (chat("", "two")[1], "two", after_answer, chat("c") * 2),
    ]:
        said.append(text + stop * (not is_cut_off))
        conversation.add_completion(ids_of(tok, said[-1]))
        before, new = conversation.ids, conversation.add_messages(following)
        messages += [turn, *following]
        expected = tok.encode_chats(messages, chat_template=template, add_generation_prompt=True).ids
        assert conversation.ids.equal(expected) and torch.cat([before, new]).equal(expected)
    assert runs(tok, conversation.labels) == said


def test_sampled_ids_stay_as_they_are_and_branches_grow_apart():
    tok = tagged()
    conversation = tok.conversation(chat("a"), chat_template=TOOLED, thinks=True)
    start, branch = conversation.ids.tolist(), conversation.copy()
    letters = [index for letter in "the</s>" for index in ids_of(tok, letter)]
    conversation.add_completion(torch.tensor(letters[:2]))
    conversation.add_completion(letters[2:])
    branch.add_completion([2])
    assert tok.decode(conversation.add_messages(chat("b"))) == "</s>\n<|user|>b</s>\n<|assistant|><think>"
    assert conversation.ids.tolist()[: len(start) + len(letters)] == start + letters
    assert conversation.labels[conversation.labels >= 0].tolist() == letters
    assert branch.ids.tolist() == [*start, 2] and branch.labels.tolist() == [-100] * len(start) + [2]


def test_what_the_model_wrote_after_its_stop_is_not_repeated():
    tok = tagged()
    conversation = tok.conversation(chat("a"), chat_template=TOOLED)
    conversation.add_completion(ids_of(tok, "one</s>\n"))
    assert tok.decode(conversation.add_messages(chat("b"))) == "<|user|>b</s>\n<|assistant|>"


@pytest.mark.parametrize("family", ["llama", "spm bpe"])
def test_no_prefix_space_is_added_to_a_step(family):
    tok = trained.load(family, chat_template=trained.CHAT_TEMPLATE)
    whole = tok.encode_chats(chat("a", "", "b"), add_generation_prompt=True).ids
    conversation = tok.conversation(chat("a"))
    conversation.add_completion([2])
    conversation.add_messages(chat("b"))
    assert conversation.ids.equal(whole)


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (python_format, "one</s>"),
        (python_format, "one"),
        ("{% for m in messages %}{{ m.role }}:{{ m.content }}[end]{% endfor %}assistant:", "one[end]"),
        ("{% for m in messages %}{{ m.role }}:{{ m.content }}[end]{% endfor %}assistant:", "one"),
    ],
)
def test_functions_and_templates_with_no_tokens(template, said):
    tok = tagged()
    conversation = tok.conversation(chat("a"), chat_template=template)
    conversation.add_completion(ids_of(tok, said))
    conversation.add_messages(chat("b"))
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    assert tok.decode(conversation.ids) == tok.apply_chat_template(chat("a", "one", "b"), **options)


def test_a_step_renders_the_same_however_long_the_history(monkeypatch):
    conversation, sizes, render = (
        tagged().conversation(chat("a"), chat_template=TOOLED),
        [],
        JinjaTemplate.render,
    )
    monkeypatch.setattr(
        JinjaTemplate, "render", lambda *given: sizes[-1].append(len(given[1]["messages"])) or render(*given)
    )
    for _ in range(20):
        sizes.append([])
        conversation.add_completion([9, 2])
        conversation.add_messages(chat("b"))
    assert sizes[1] == sizes[-1] and 0 < len(sizes[1]) <= 4


@pytest.mark.parametrize(
    ("template", "following", "reason"),
    [
        (TOOLED.replace("{{ m.content }}", "{{ loop.index }}{{ m.content }}"), chat("b"), "numbering"),
        (
            "{% for m in messages[1:] %}{{ messages[0].content if loop.last }}{{ m.content }}</s>"
            "{% endfor %}",
            chat("b"),
            "moving the system prompt",
        ),
        (
            TOOLED.replace("<result>", "<result>{{ loop.previtem.tool_calls[0].function.name }}"),
            [RESULT],
            '"name"',
        ),
        (TOOLED, [{"role": "human", "content": "b"}], "leaves out message 0"),
        (TOOLED, chat("b", "c"), "add_completion"),
    ],
)
def test_what_cannot_be_continued_says_why(template, following, reason):
    conversation = tagged().conversation([SYSTEM, *chat("a")], chat_template=template)
    conversation.add_completion([9])
    before = conversation.ids.tolist()
    with pytest.raises(GputokError, match=reason):
        conversation.add_messages(following)
    assert conversation.ids.tolist() == before


def test_misuse():
    tok = tagged()
    conversation = tok.conversation(chat("a"), chat_template=TOOLED)
    with pytest.raises(GputokError, match="add_completion first"):
        conversation.add_messages(chat("b"))
    with pytest.raises(GputokError, match="-100 is not in this vocabulary"):
        conversation.add_completion([-100])
    with pytest.raises(GputokError, match="no option 'max_length'"):
        tok.conversation(chat("a"), chat_template=TOOLED, max_length=9)
