"""Templates with the habits of published ones, and a tokenizer that has their tokens."""

import functools
import re

from tokenizers import AddedToken

from tests import trained

_CALLS = (
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}</call>{% endfor %}"
)
_PROMPT = "{{ '<|assistant|>' if add_generation_prompt }}"
# Like Qwen's: a tool's results stand in a user's turn, and other roles are left out.
TOOLED = (
    "{% for m in messages %}{% if m.role in ['system', 'user', 'assistant'] %}"
    "<|{{ m.role }}|>{{ m.content }}" + _CALLS + "</s>\n{% elif m.role == 'tool' %}"
    "{{ '<|user|>' if loop.previtem.role != 'tool' }}<result>{{ m.content }}</result>"
    "{{ '</s>\n' if loop.last or loop.nextitem.role != 'tool' }}{% endif %}{% endfor %}"
    + _PROMPT
    + "{{ '<think>' if thinks }}"
)
# Like GLM's: nothing closes a turn.
UNCLOSED = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + _CALLS + "{% endfor %}" + _PROMPT
# Like Gemma 4's: results stand inside the model's turn, which then goes on.
NESTED = (
    "{% for m in messages %}{% if m.role != 'tool' %}"
    "{{ '<|' ~ m.role ~ '|>' if loop.first or loop.previtem.role != 'tool' }}{{ m.content }}"
    + _CALLS
    + "{% if m.tool_calls %}{% set scan = namespace(done=false) %}"
    "{% for k in range(loop.index, messages | length) %}{% if scan.done %}"
    "{% elif messages[k].role != 'tool' %}{% set scan.done = true %}"
    "{% else %}<result>{{ messages[k].content }}</result>{% endif %}{% endfor %}"
    "{% else %}</s>{% endif %}{% endif %}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt and messages[-1].role != 'tool' }}"
)
CALLING = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}]}
CALL = '<call>add{"a": 2}</call>'
RESULT = {"role": "tool", "content": "4"}


def chat(*contents):
    return [{"role": ("user", "assistant")[k % 2], "content": content} for k, content in enumerate(contents)]


@functools.cache
def tagged(family="gpt2"):
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool")]
    tags = ["<call>", "</call>", "<result>", "</result>", "<think>", "</think>", "<b>"]
    tok = trained.load(family, bos_token="<s>", eos_token="</s>").with_tokens(roles, special=True)
    return tok.with_tokens([AddedToken(tag, normalized=False) for tag in tags])


def runs(tok, labels):
    """The text of each run of labels."""
    labels = labels.tolist()
    found = re.finditer("x+", "".join("-x"[label >= 0] for label in labels))
    return [tok.decode(labels[run.start() : run.end()]) for run in found]
