"""The splitter on bit masks, against the automata that it stands in for."""

import random

import pytest

from gputok.backends.capacity import capacity_for
from gputok.backends.cpu.load import stream_of
from gputok.backends.cpu.stages import add_stages
from gputok.backends.program import Program
from gputok.backends.trace import runs_of, stages_of
from gputok.compile.steps import stages_for
from gputok.formats.hf_steps import GPT2_PATTERN
from gputok.spec import Pattern, Split
from tests.texts import odd_texts, seeds
from tests.trained import CL100K
from tools.checked import CheckedLauncher

ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
PREFIX, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA = rf"{ENDINGS}|{PREFIX}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
CASED = (
    rf"{PREFIX}{UPPER}*{LOWER}+@|{PREFIX}{UPPER}+{LOWER}*@|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
)
DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
)


def splits(*sources):
    return tuple(Split(Pattern(source)) for source in sources)


SHAPES = {
    "gpt2": splits(GPT2_PATTERN),
    "digits, gpt2": splits(r"\p{N}", GPT2_PATTERN),
    "llama3": splits(LLAMA),
    "qwen": splits(LLAMA.replace("{1,3}", "")),
    "pairs of digits": splits(LLAMA.replace("{1,3}", "{1,2}")),
    "marks in words": splits(LLAMA.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s", r"[^\s\p{M}")),
    "marks in both": splits(LLAMA.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")),
    "cl100k": (Split(Pattern(CL100K, "tiktoken"), "removed", invert=True),),
    "o200k": splits(CASED.replace("@", f"{ENDINGS}?")),
    "tekken": splits(CASED.replace("@", "")),
    "deepseek": splits(r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", DEEPSEEK),
    "deepseek's last": splits(DEEPSEEK),
}
ALPHABET = [
    *"aAsStléÉǅʰ中の\u0301\u3099𝐀ſ12٣½𝟏!/'’。・🙂\x01\u200b \t\xa0\u3000\r\n#%",
    "'s",
    "'LL",
    "'re",
    "\n/",
]
# These come first, so that the splitter meets pieces that begin, and text that is skipped.
EARLIER = Split(Pattern("#", "literal"), "merged_with_next"), Split(Pattern("%", "literal"), "removed")


def pieces_of(stages, rows):
    program = Program(CheckedLauncher())
    loaded = stream_of(program, rows, capacity_for(sum(map(len, rows)) + len(rows) + 1))
    program._scratch.clear()  # The text must not be poisoned.
    stream = add_stages(program, stages, loaded, program.settings(1)).stream
    program.link()()
    return [stream.text.numpy()[a:b].tobytes().decode(errors="replace") for a, b in runs_of(stream)]


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("seed", seeds(2))
def test_the_pieces_are_the_automatons(name, seed):
    rng, texts = random.Random(seed), odd_texts(200, seed)
    for _ in range(1500):
        few = rng.sample(ALPHABET, rng.choice([2, 3, 5, 9, len(ALPHABET)]))
        texts.append(
            "".join(rng.choice(few) * rng.choice([1] * 60 + [4, 70]) for _ in range(rng.randint(0, 80)))
        )
    steps, rows = EARLIER + SHAPES[name], [text.encode() for text in texts]
    fast = stages_of(steps)
    assert [stage.name for stage in fast] == ["PairMatcher", "MaskSplitter"]
    found, expected = pieces_of(fast, rows), pieces_of(stages_for(steps), rows)
    at = next((k for k, (a, b) in enumerate(zip(found, expected)) if a != b), len(found))
    assert found[max(at - 5, 0) : at + 3] == expected[max(at - 5, 0) : at + 3]


@pytest.mark.parametrize(
    "step",
    [
        *splits(
            LLAMA.replace(r"\p{L}+|", r"\p{L}+?|"),
            LLAMA.replace(r"\s+(?!\S)", r"\s++(?!\S)"),
            LLAMA.replace("'ll", "'ll|'l"),
            LLAMA.replace(PREFIX, r"[^\p{L}]?"),
            LLAMA.replace(r"\s*[", r"\s++$|\s*["),  # To Oniguruma, that is the end of a line.
            r"\p{L}+|" + LLAMA,
        ),
        Split(Pattern(LLAMA), "merged_with_next"),
        Split(Pattern(DEEPSEEK), "removed", invert=True),
    ],
    ids=range(8),
)
def test_any_other_pattern_keeps_its_automaton(step):
    assert "Matcher" in stages_of((step,))[0].name
