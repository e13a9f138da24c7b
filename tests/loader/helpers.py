from gputok import CorpusDataset, tokenize_corpus
from tests.corpus.helpers import jsonl, written


def listed(batches):
    return [{name: tensor.tolist() for name, tensor in batch.items()} for batch in batches]


def corpus_of(documents, tok, folder, shard_bytes=5000):
    """Of strings, or of conversations."""
    path = written(folder / "in.jsonl", jsonl({"text": document} for document in documents))
    chat = any(isinstance(document, list) for document in documents)
    tokenize_corpus(path, folder / "shards", tok, shard_bytes=shard_bytes, chat=chat)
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
