"""What to make of documents that spell special tokens, such as `<|endoftext|>`.

They are text, unless the caller asks for matching. But rendered chats would be ruined that way, so
where most documents spell them the caller has to choose.
"""

from collections.abc import Sequence

from gputok.errors import InvalidValueError
from gputok.tokenizer import Tokenizer

SAMPLED_DOCUMENTS, _SAMPLED_CHARS = 100, 1 << 12


def check_few_spell_special_tokens(tok: Tokenizer, first_documents: Sequence[str]) -> None:
    """Of a long document only the two ends are looked at, which is where such tokens stand."""
    texts = [
        text if len(text) <= _SAMPLED_CHARS else text[: _SAMPLED_CHARS // 2] + text[-_SAMPLED_CHARS // 2 :]
        for text in first_documents[:SAMPLED_DOCUMENTS]
    ]
    matched, split = (_ids(tok, texts, splits) for splits in (False, True))
    spelling = [ids for ids, other in zip(matched, split) if ids != other]
    if 2 * len(spelling) > len(texts):
        as_text = {token for ids in split for token in ids}
        example = next((tok.id_to_token(token) for token in spelling[0] if token not in as_text), None)
        raise InvalidValueError(
            f"{len(spelling)} of the first {len(texts)} documents spell special tokens"
            f"{f', such as {example}' if example else ''}. If they are meant as such, as in rendered "
            "chats, pass --match-special-tokens (split_special_tokens=False). To keep them as text, pass "
            "--split-special-tokens (split_special_tokens=True)."
        )


def splits_by_default(tok: Tokenizer) -> bool:
    """What a manifest or a loader's state of version 1 or 2 means by giving no setting."""
    texts = [token for token in (tok.eos_token, tok.sep_token, tok.bos_token, tok.pad_token) if token]
    return _ids(tok, texts, None) == _ids(tok, texts, True)


def _ids(tok: Tokenizer, texts: Sequence[str], splits: bool | None) -> list[list[int]]:
    return tok.encode_batch(
        texts, add_special_tokens=False, split_special_tokens=splits, dropout=0.0, errors="replace"
    ).tolist()
