"""Small tokenizers of each family, trained by the references."""

import functools
import io

import sentencepiece
import tiktoken
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from gputok import Tokenizer
from gputok.unicode.byte_chars import chars_to_bytes
from tests.texts import sentences

CORPUS = sentences(1500)
CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def train(model, trainer, corpus=CORPUS, **parts):
    tokenizer = tokenizers.Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def sentencepiece_model(model_type="bpe", corpus=CORPUS, **options):
    model = io.BytesIO()
    settings = {
        "vocab_size": 300 + 256 * options.get("byte_fallback", False),
        "hard_vocab_limit": False,
    } | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus),
        model_writer=model,
        model_type=model_type,
        minloglevel=2,
        num_threads=1,
        **settings,
    )
    return model.getvalue()


def proto_of(data):
    return sentencepiece_model_pb2.ModelProto.FromString(data)


@functools.cache
def charsmap():
    return proto_of(source("spm unigram")).normalizer_spec.precompiled_charsmap


def _byte_level(**parts):
    specials, alphabet = (["<s>", "<pad>", "</s>", "<unk>", "<mask>"], pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return train(models.BPE(), trainer, pre_tokenizer=splitter, decoder=decoders.ByteLevel(), **parts)


def _bert():
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return train(
        models.WordPiece(unk_token="[UNK]"),
        trainers.WordPieceTrainer(vocab_size=400, special_tokens=specials, show_progress=False),
        normalizer=normalizers.BertNormalizer(),
        pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
        post_processor=processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)),
        decoder=decoders.WordPiece(),
    )


def _t5():
    return train(
        models.Unigram(),
        trainers.UnigramTrainer(
            vocab_size=300, special_tokens=["<pad>", "</s>", "<unk>"], unk_token="<unk>", show_progress=False
        ),
        normalizer=normalizers.Precompiled(charsmap()),
        pre_tokenizer=pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]),
        post_processor=processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 1)]),
        decoder=decoders.Metaspace(),
    )


def _llama():
    specials = ["<unk>", "<s>", "</s>"]
    tokenizer = train(
        models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True),
        trainers.BpeTrainer(
            vocab_size=700,
            special_tokens=specials + [f"<0x{b:02X}>" for b in range(256)],
            show_progress=False,
        ),
        pre_tokenizer=pre_tokenizers.Metaspace(),
    )
    llama = tokenizers.Tokenizer(tokenizer.model)
    llama.add_special_tokens(specials)
    llama.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    llama.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    llama.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return llama


_MAKERS = {
    "gpt2": _byte_level,
    "roberta": lambda: _byte_level(
        post_processor=processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    ),
    "bert": _bert,
    "t5": _t5,
    "llama": _llama,
    "words": lambda: train(
        models.WordLevel(unk_token="[UNK]"),
        trainers.WordLevelTrainer(special_tokens=["[UNK]"], show_progress=False),
        normalizer=normalizers.Sequence([normalizers.NFKC(), normalizers.Strip(), normalizers.ByteLevel()]),
        pre_tokenizer=pre_tokenizers.Whitespace(),
    ),
    "spm bpe": lambda: sentencepiece_model(
        byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False
    ),
    "spm unigram": lambda: sentencepiece_model("unigram"),
}
FAMILIES = list(_MAKERS)


@functools.cache
def source(family):
    made = _MAKERS[family]()
    return made if isinstance(made, bytes) else made.to_str().encode()


def reference(family):
    if family.startswith("spm"):
        return sentencepiece.SentencePieceProcessor(model_proto=source(family))
    return tokenizers.Tokenizer.from_str(source(family).decode())


def load(family, **attributes):
    return Tokenizer.from_bytes(source(family), "cpu", **attributes)


def tiktoken_encoding(pattern=CL100K):
    ranks = {
        chars_to_bytes(token): index - 5
        for token, index in reference("gpt2").get_vocab().items()
        if index >= 5
    }
    return tiktoken.Encoding(
        "small", pat_str=pattern, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 700}
    )


def transformers_twin(family):
    from transformers import PreTrainedTokenizerFast

    if family == "bert":
        roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
        roles["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    else:
        roles = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
        roles |= (
            {}
            if family == "t5"
            else {"bos_token": "<s>", "mask_token": "<mask>", "chat_template": CHAT_TEMPLATE}
        )
    return PreTrainedTokenizerFast(tokenizer_object=reference(family), **roles)
