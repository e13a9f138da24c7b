import torch

from gputok import CorpusDataset, tokenize_corpus
from tests.corpus.helpers import jsonl, written


def listed(batches):
    return [
        {name: batch[name].tolist() for name in ("input_ids", "labels", "position_ids")} for batch in batches
    ]


def corpus_of(documents, tok, folder, shard_bytes=5000):
    """Of strings, or of conversations."""
    path = written(folder / "in.jsonl", jsonl({"text": document} for document in documents))
    chat = any(isinstance(document, list) for document in documents)
    tokenize_corpus(path, folder / "shards", tok, field="text", shard_bytes=shard_bytes, chat=chat)
    return CorpusDataset(folder / "shards")


def split_at_eos(batches, eos=2):
    """The documents that end in these batches, as tuples of ids."""
    documents, start = [], 0
    ids = [index for batch in batches for index in batch.input_ids.ravel().tolist()]
    for stop in (at + 1 for at, index in enumerate(ids) if index == eos):
        documents.append(tuple(ids[start:stop]))
        start = stop
    return documents


def spans(batches, pad=1):
    """The (ids, labels) of each run of positions in each row, but for padding."""
    found = []
    for batch in listed(batches):
        for ids, labels, positions in zip(*batch.values()):
            starts = [at for at, position in enumerate(positions) if position == 0]
            for start, stop in zip(starts, [*starts[1:], len(ids)]):
                assert positions[start:stop] == list(range(stop - start))
                if ids[start] == pad:
                    assert (stop, set(ids[start:]), set(labels[start:])) == (len(ids), {pad}, {-100})
                else:
                    found.append((ids[start:stop], labels[start:stop]))
    return found


def tiny_model(tok, kind="llama"):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": len(tok), "bos_token_id": None, "eos_token_id": 2, "pad_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, initializer_range=0.2, **sizes, **heads, **tokens)
    return AutoModelForCausalLM.from_config(config).eval()


def logits_apart(model, batch):
    """Of a packed batch, with each document run alone."""
    ids, starts = batch["input_ids"].ravel(), batch["position_ids"].ravel().eq(0).nonzero().ravel()
    logits = [model(document[None]).logits[0] for document in ids.tensor_split(starts[1:])]
    return torch.cat(logits).view(*batch["input_ids"].shape, -1)
