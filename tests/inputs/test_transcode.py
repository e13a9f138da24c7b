import pytest

from gputok import Text
from gputok.errors import InvalidValueError


@pytest.mark.parametrize("char", "\x80ÿĀ߿ࠀ中\uffff\U00010000\U00010041\U0010ffff")
def test_a_wide_character_anywhere_among_ascii(char):
    letters = "".join(map(chr, range(0x30, 0x80)))
    texts = [
        letters[:at] + char * count + letters[at:] for at in range(len(letters) + 1) for count in (1, 40)
    ]
    assert Text.from_strings(texts).data.numpy().tobytes() == "".join(texts).encode()


@pytest.mark.parametrize("filler", "a中🙂")
@pytest.mark.parametrize("at", [0, 15, 31, 70, 80])
def test_a_lone_surrogate_anywhere(filler, at):
    with pytest.raises(InvalidValueError, match=f"position {at}"):
        Text.from_strings([filler * at + "\udc00" + filler * (80 - at)])
