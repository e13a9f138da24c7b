"""The generated code must write what Jinja's sandbox writes, and refuse what it refuses."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from gputok import GputokError
from tests import trained

VARIABLES = {"d": {"a": 1, "items": 2, "b": {"c": [3]}}, "xs": ["p", "q", "r"], "s": " a,b "}
SAME = [
    "{{ d.a }}{{ d['b'].c[0] }}{{ d.z }}{{ d['items'] }}{{ d.items() | list }}{{ d.get('z', 5) }}{{ xs.z }}",
    "{{ d.z is defined }}{{ s is string }}{{ xs is not string }}{{ (d.z or s).strip().split(',')[-1] }}",
    "{{ '{}-{a}'.format(1, a=2) }}{{ s.split(sep=',') }}{{ xs.index('q') }}{{ s['upper']() }}{{ xs[1:] }}",
    "{% for x in xs %}{{ loop.index0 }}{{ loop.index }}{{ loop.first }}{{ loop.last }}{{ loop.length }}"
    "{{ loop.revindex }}{{ loop.revindex0 }}{{ loop.previtem }}{{ loop.nextitem is defined }};{% endfor %}",
    "{% for x in xs %}{% for y in xs[loop.index:] if loop.first %}{{ loop.index }}{{ y }}"
    "{% else %}{{ loop.index }}!{% endfor %}{% endfor %}",
    "{% for x in xs %}{% for y in s %}{{ loop.cycle(1, 2) }}{% endfor %}{{ loop.last }}{% endfor %}",
    "{% for x in xs %}{% set outer = loop %}{% for y in xs %}{{ outer.index }}{% endfor %}{% endfor %}",
    "{% for k, v in d | items %}{{ loop.index }}{{ k }}{% if loop.index > 1 %}{% break %}"
    "{% endif %}{% endfor %}",
    "{% for x in nothing %}{{ loop.index }}{% else %}none{% endfor %}",
    "{% for x in [[1, [2]]] recursive %}{{ loop.depth }}{{ loop(x) if x is iterable else x }}{% endfor %}",
    "{% set v = 0 %}{% for x in xs %}{{ v }}{{ w }}{% set v = x %}{% if x %}{% set w = 1 %}"
    "{% endif %}{% endfor %}{{ v }}",
    "{% set n = namespace(d, z=0) %}{% for x in xs %}{% set n.z = n.z + 1 %}{% endfor %}{{ n.z }}{{ n.y }}"
    "{{ n['a'] }}{{ n }}{% set n = d %}{{ n.a }}",
    "{% set n = namespace(on=true) %}{% for x in xs %}{% if n.on %}{{ x }}"
    "{% set n.on = x == 'p' %}{% endif %}{% endfor %}",
    *(
        "{% set n = namespace(on=true, at=0) %}{% for x in xs %}" + before + "{% if n.on and x != 'p' %}"
        "{% set n.on = false %}{{ k }}{{ x }}{% endif %}{% endfor %}{{ n.at }}"
        for before in (
            "{% set k = xs | length - loop.index %}",
            "{% set n.at = loop.index %}",
            "{% set n = namespace(on=x != 'q') %}",
            "{{ x }}",
        )
    ),
    "{% for x in xs %}{% set y = x %}{% block b scoped %}{{ y }}{% endblock %}{% endfor %}",
    "{% macro f(a, b=2) %}{{ a }}{{ b }}{{ s }}{% endmacro %}{{ f() }}{{ f(1) }}{{ f(1, 3) }}{{ f(b=4) }}",
    "{% macro f() %}{{ varargs }}{{ kwargs }}{{ caller(1) }}{% endmacro %}{% call(x) f(1, k=2) %}"
    "{{ x }}{% endcall %}",
    "{% set t %}a{% for x in xs %}{{ x }}{% endfor %}{% endset %}{% filter upper %}{{ t }}"
    "{% endfilter %}{{ t }}",
    "a{% block b %}{{ s }}{% for x in xs %}{{ x }}{% endfor %}{% endblock %}c{{ self.b() }}",
    "{% macro f() %}<{% endmacro %}{% autoescape true %}{{ '<' ~ f() }}{{ f() }}{% endautoescape %}",
    "{{ strftime_now('%Y') | length }}{{ strftime_now(format='x') }}{{ strftime_now.__self__ is defined }}",
    "{{ xs | map('upper') | select('ne', 'P') | join }}{{ dict(d, z=1).z }}{{ dict.fromkeys(xs) }}",
    "{% for x in xs %}{% generation %}{% set y = x %}{{ y }}{{ loop.index }}{% endgeneration %}"
    "{{ y }}{% endfor %}",
]
REFUSED = [
    "{{ d.z.y }}",
    "{{ d.__class__.__name__ }}",
    "{{ d['__class__'].mro() }}",
    "{{ d.update({}) }}",
    "{{ xs.append(1) }}",
    "{{ dict.update(d, {}) }}",
    "{{ '{0.__class__.__mro__}'.format(s) }}",
    "{% set n = namespace() %}{{ n.__dict__.keys() }}",
    "{% set n = namespace() %}{{ n['__class__'].mro() }}",
    "{% set n = namespace() %}{% set n._a = 1 %}",
    "{{ namespace(_a=1) }}",
    "{% set d.a = 1 %}",
    "{% macro f() %}{% endmacro %}{{ f(1) }}",
    "{{ raise_exception.__globals__.keys() }}",
]


def ours(template):
    return trained.load("gpt2").apply_chat_template([{}], chat_template=template, tokenize=False, **VARIABLES)


def theirs(template):
    return render_jinja_template([[{}]], chat_template=template, **VARIABLES)[0][0]


@pytest.mark.parametrize("template", SAME)
def test_the_same_text(template):
    assert ours(template) == theirs(template)


@pytest.mark.parametrize("template", REFUSED)
def test_the_same_refusals(template):
    with pytest.raises(Exception, match=r"."):
        theirs(template)
    with pytest.raises(GputokError, match="chat template failed"):
        ours(template)
