import collections
import dataclasses
import enum
import types

import numpy as np
import pytest

from gputok import GputokError
from tests import trained

TEXT = "a</s>b"
PART = {"type": "text", "text": TEXT}
PARTS = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}</s>"
PRINTED = "{{ messages[0].content }}</s>"


@dataclasses.dataclass
class Part:
    text: str


class Printable:
    def __str__(self):
        return TEXT


class Touchy(dict):
    """Notes whether a template has reached its method."""

    def touch(self):
        self["touched"] = True


HOLDERS = {
    "array": (lambda: np.array([PART]), PARTS),
    "record array": (lambda: np.array([(TEXT,)], [("text", "U9")]), PARTS),
    "series": (lambda: pytest.importorskip("pandas").Series([PART]), PARTS),
    "arrow": (lambda: pytest.importorskip("pyarrow").array([PART]), PARTS),
    "deque": (lambda: collections.deque([PART]), PARTS),
    "generator": (lambda: (part for part in [PART]), PARTS),
    "dict values": (lambda: {0: types.MappingProxyType(PART)}.values(), PARTS),
    "dataclass": (lambda: [Part(TEXT)], PARTS),
    "namespace": (lambda: [types.SimpleNamespace(text=TEXT)], PARTS),
    "named tuple": (lambda: [collections.namedtuple("Part", "text")(TEXT)], PARTS),
    "set": (lambda: {TEXT}, "{{ messages[0].content | join }}</s>"),
    "NumPy string": (lambda: np.array(TEXT), PRINTED),
    "enum": (lambda: enum.StrEnum("Text", {"A": TEXT}).A, PRINTED),
    "user string": (lambda: collections.UserString(TEXT), PRINTED),
    "any object": (Printable, PRINTED),
}


@pytest.fixture(scope="module")
def tok():
    return trained.load("gpt2")


@pytest.mark.parametrize("holder", HOLDERS)
def test_text_stays_text_whatever_holds_it(tok, holder):
    make, template = HOLDERS[holder]
    expected = [[*tok.encode(TEXT, split_special_tokens=True), tok.token_to_id("</s>")]]
    batch = tok.apply_chat_template([{"content": make()}], chat_template=template)
    assert batch.input_ids.tolist() == expected
    as_keyword = template.replace("messages[0].content", "extra")
    assert (
        tok.apply_chat_template([{}], chat_template=as_keyword, extra=make()).input_ids.tolist() == expected
    )


def test_conversations_as_pandas_reads_them(tok):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": np.nan}]
    column = pytest.importorskip("pandas").Series([np.array(messages)] * 2)
    batch = tok.apply_chat_template(column, chat_template=trained.CHAT_TEMPLATE, return_labels="assistant")
    assert tok.batch_decode(batch.labels) == ["b</s>"] * 2


@pytest.mark.parametrize("options", [{}, {"tokenize": False}, {"sanitize_control_tokens": False}])
def test_a_template_cannot_call_the_callers_methods(tok, tmp_path, options):
    path, touchy = tmp_path / "image.png", Touchy()
    with (tmp_path / "open.txt").open("w") as file:
        for value, call in [
            (path, "write_text('x')"),
            (touchy, "touch()"),
            (file, "write('x')"),
            (np.zeros(9), f"tofile({str(path)!r})"),
            (np.zeros(9999), f"tofile({str(path)!r})"),
            (touchy.touch, "__call__()"),
        ]:
            for place in ("messages[0].image", "documents[0].image", "image"):
                held = [{"image": value}]
                with pytest.raises(GputokError, match="chat template failed"):
                    tok.apply_chat_template(
                        held,
                        documents=held,
                        image=value,
                        chat_template=f"{{{{ {place}.{call} }}}}",
                        **options,
                    )
    assert not path.exists() and not touchy and not (tmp_path / "open.txt").read_text()


def test_an_image_can_be_carried_and_tested(tok):
    messages = [{"image": np.zeros((99, 99))}, {"image": object()}, {}]
    template = "{% for m in messages %}{{ 'yes' if m.image else 'no' }} {% endfor %}"
    assert tok.apply_chat_template(messages, chat_template=template, tokenize=False) == "yes yes no "


def test_a_message_that_holds_itself(tok):
    message = {}
    message["content"] = message
    with pytest.raises(GputokError, match="holds itself"):
        tok.apply_chat_template([message], chat_template=PRINTED)
