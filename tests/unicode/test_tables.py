"""Every code point through each normaliser and class, and Unicode's own normalisation test."""

import gzip

import pytest
import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers

from gputok import Tokenizer
from gputok.backends.trace import normalize_all
from gputok.spec import UnicodeForm
from gputok.unicode.tables import class_names
from tests import trained
from tests.helpers import assert_like_tokenizers, assert_rows, twin_of
from tests.texts import ALL_CHARS

# Planes 4 to 13 are unassigned throughout, so their edges stand for them where context is swept.
CHARS = [
    char for char in ALL_CHARS if not 0x33500 < ord(char) < 0xDFFF0 and not 0xF0010 < ord(char) < 0x10FFF0
]
NORMALIZERS = {
    **{
        name: getattr(normalizers, name)
        for name in (
            "NFC",
            "NFD",
            "NFKC",
            "NFKD",
            "Lowercase",
            "StripAccents",
            "Nmt",
            "ByteLevel",
            "BertNormalizer",
        )
    },
    "Precompiled": lambda: normalizers.Precompiled(trained.charsmap()),
}


def rows_of(chars, form="{}", size=4096):
    return ["".join(map(form.format, chars[at : at + size])) for at in range(0, len(chars), size)]


def bare(**parts):
    reference = tokenizers.Tokenizer(models.WordLevel({"?": 0}, "?"))
    for name, part in parts.items():
        setattr(reference, name, part)
    return reference


def assert_normalizes_alike(normalizer, texts):
    steps = twin_of(bare(normalizer=normalizer))[1]._vocabulary.spec.normalizers
    assert_rows(texts, normalize_all(steps, texts), list(map(normalizer.normalize_str, texts)), "texts")


@pytest.mark.parametrize("name", NORMALIZERS)
def test_every_code_point_through_each_normalizer(name):
    assert_normalizes_alike(NORMALIZERS[name](), rows_of(ALL_CHARS) + rows_of(CHARS, "a\u0345{}\u0334 "))


@pytest.mark.parametrize(
    "form",
    [
        "²{}\n",
        "{}²\u0301\n",
        "™\u200d{}\n",
        "{}\u200d™\u0301\n",
        "क\u094d{}\u0958\u0301\n",
        "{}\u094d\u0958\u0301\n",
    ],
)
def test_every_code_point_in_a_grapheme(form):
    assert_normalizes_alike(NORMALIZERS["Precompiled"](), rows_of(CHARS, form))


def test_every_code_point_through_the_normalizer_of_sentencepiece():
    reference, texts = (trained.reference("spm unigram"), rows_of(ALL_CHARS) + rows_of(CHARS, "{}\u0301 "))
    steps = trained.load("spm unigram")._vocabulary.spec.normalizers
    assert_rows(texts, normalize_all(steps, texts), list(map(reference.normalize, texts)), "texts")


PROPERTIES = [*"LMNPSZC", *(name for name in class_names() if name[0].isupper() and "=" not in name)]
CLASSES = [
    r"\s",
    r"\d",
    r"\w",
    r"[\w]",
    r"[^\W]",
    r"\b.",
    ".",
    "(?i:[a-z])",
    *(f"[[:{name}:]]" for name in ("alpha", "upper", "lower", "digit", "space", "cntrl")),
]


@pytest.mark.parametrize("pattern", CLASSES + [rf"\p{{{name}}}" for name in PROPERTIES])
@pytest.mark.slow
def test_every_code_point_through_each_class(pattern):
    assert_normalizes_alike(normalizers.Replace(Regex(pattern), ""), rows_of(ALL_CHARS))


@pytest.mark.parametrize("pattern", [r"\s", r"\d", r"\w", *(rf"\p{{{name}}}" for name in PROPERTIES)])
def test_the_classes_of_tiktoken(pattern):
    encoding, texts = trained.tiktoken_encoding(pattern + "+"), rows_of(CHARS)
    tok = Tokenizer.from_tiktoken(encoding, device="cpu")
    assert_rows(texts, tok.encode_batch(texts).tolist(), list(map(encoding.encode_ordinary, texts)))


@pytest.mark.parametrize(
    "name", ["Whitespace", "WhitespaceSplit", "BertPreTokenizer", "Punctuation", "Digits", "UnicodeScripts"]
)
@pytest.mark.slow
def test_every_code_point_through_each_pre_tokenizer(name):
    reference, tok = twin_of(bare(pre_tokenizer=getattr(pre_tokenizers, name)()))
    assert_like_tokenizers(tok, reference, rows_of(ALL_CHARS) + rows_of(CHARS, "a{}"))


def test_normalization_test(data):
    lines = (
        gzip.decompress((data / "vectors/unicode/NormalizationTest-9.0.txt.gz").read_bytes())
        .decode()
        .splitlines()
    )
    cases = [line.split(";")[:5] for line in lines if line[:1] not in "#@"]
    columns = [
        ["".join(chr(int(code, 16)) for code in cell.split()) for cell in column] for column in zip(*cases)
    ]
    assert len(cases) > 18_000
    forms = {
        (False, True): (1, 1, 1, 3, 3),
        (False, False): (2, 2, 2, 4, 4),
        (True, True): (3,) * 5,
        (True, False): (4,) * 5,
    }
    for form, targets in forms.items():
        for column, target in zip(columns, targets):
            assert_rows(column, normalize_all((UnicodeForm(*form),), column), columns[target], "texts")
