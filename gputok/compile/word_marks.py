"""Lets a space stand for ▁, in tokenizers that turn every space into one.

    as the file has it    "to be"  ->  "▁to▁be"    tokens  "▁to", "▁be"
    as it is run          "to be"  ->  " to be"    tokens  " to", " be"

Renaming a character everywhere changes no id. But a space is one byte and ▁ is three, so most text
then needs no rewriting, later stages read a quarter less, and more words fit the piece table.
"""

import math
from dataclasses import replace

from gputok import spec as specs
from gputok.compile.steps import useful_splitters
from gputok.models import bpe
from gputok.spec import WORD_MARK, BpeModel, Pattern, Spec, Split, Step, UnigramModel
from gputok.unicode.tables import char_class

_ESCAPE = specs.Replace(Pattern(" ", "literal"), WORD_MARK)
_UNESCAPE = specs.Replace(Pattern(WORD_MARK, "literal"), " ")


def with_spaces_for_marks(spec: Spec) -> Spec | None:
    """A spec that gives the same ids and offsets, or None if something could tell the two characters apart.

    It is for encoding only.
    """
    steps, model = (*spec.normalizers, *useful_splitters(spec)), spec.model
    first = next((k for k, step in enumerate(steps) if _escapes(step)), None)
    if first is None or spec.templates.trims or not _always_knows_mark(model):
        return None
    later = [_renamed(step) for step in steps[first + 1 :]]
    added = spec.added_tokens
    if first < len(spec.normalizers):  # Some added tokens are looked for after the renaming.
        late = [token for token in added if token.normalized or token.verbatim]
        if any(token.lstrip or token.rstrip or (token.verbatim and " " in token.content) for token in late):
            return None
        added = tuple(replace(t, content=_spaced(t.content)) if t.verbatim else t for t in added)
    if None in later:
        return None
    steps, count = (*steps[:first], _unescaping(steps[first]), *filter(None, later)), len(spec.normalizers)
    # A token with a real space in it could never be matched.
    vocab = {_spaced(token): index for token, index in model.vocab.items() if " " not in token}
    return replace(
        spec,
        model=replace(model, vocab=vocab),
        normalizers=steps[:count],
        pre_tokenizers=steps[count:],
        added_tokens=added,
    )


def _spaced(text: str) -> str:
    return text.replace(WORD_MARK, " ")


def _escapes(step: Step) -> bool:
    return step == _ESCAPE or (isinstance(step, specs.CollapseSpaces) and step.space == WORD_MARK)


def _unescaping(step: Step) -> Step:
    return replace(step, space=" ", alias=WORD_MARK) if isinstance(step, specs.CollapseSpaces) else _UNESCAPE


def _always_knows_mark(model: specs.Model) -> bool:
    """Whether ▁ is a token wherever it stands, so that its bytes, and their number, never matter.

    They would in a BPE that drops characters or marks the places in a word, and in an unknown token's
    own text, which is looked up by name.
    """
    if not isinstance(model, BpeModel | UnigramModel) or WORD_MARK not in model.vocab:
        return False
    if isinstance(model, UnigramModel):
        return not any(" " in _spaced(token) for token, index in model.vocab.items() if index == model.unk_id)
    if " " in _spaced(model.unk_token or ""):
        return False
    if not isinstance(model, specs.SentencePieceBpeModel):
        return bpe.is_local(model)
    return not model.unused and model.vocab[WORD_MARK] < (model.hidden_from or math.inf)


def _renamed(step: Step) -> Step | None:
    """A step that follows the escaping, for text with spaces. None if it might treat them otherwise."""
    match step:
        case specs.Prepend(text) if " " not in text:
            return replace(step, text=_spaced(text))
        case Split(Pattern(source, "literal")) if " " not in source:
            return replace(step, pattern=Pattern(_spaced(source), "literal"))
    return _UNESCAPE if step == _ESCAPE else None  # The second time, neither finds anything to replace.


# T5's and XLM-R's WhitespaceSplit and Metaspace, once renamed. They take the whitespace from before
# each word, and then put a space back.
_WORDS_THEN_MARKS = (
    Split(Pattern(r"\S+", "builtin"), "removed", invert=True),
    _UNESCAPE,
    specs.Prepend(" ", unless_present=True),
    Split(Pattern(" ", "literal"), "merged_with_next"),
)


def keeping_spaces(steps: tuple[Step, ...], kept: str = r"\s") -> tuple[Step, ...]:
    r"""Steps that give the same pieces, with each word keeping the space that it has. Offsets would differ.

    `kept` are the blanks that a word may keep, as in a pattern's class.

    "a \nb▁c"   split ->   "a", "\nb", "▁c"   map and prefix ->   " a", " b", " c"
    """
    if steps[-len(_WORDS_THEN_MARKS) :] != _WORDS_THEN_MARKS:
        return steps
    words = Pattern(rf"[{kept}{WORD_MARK}]?[^\s{WORD_MARK}]+|{WORD_MARK}", "builtin")
    blanks = [chr(code) for code in char_class("White_Space").codes() if code != ord(" ")]
    return (
        *steps[: -len(_WORDS_THEN_MARKS)],
        Split(words, "removed", invert=True),
        *(specs.Replace(Pattern(blank, "literal"), " ") for blank in (*blanks, WORD_MARK)),
        specs.Prepend(" ", unless_present=True),
    )
