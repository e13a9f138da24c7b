"""Fine-tuning with transformers' `Trainer`: `trainer_script FOLDER SHARDS`, under torchrun."""

import os
import sys
from pathlib import Path

import torch

from gputok import CorpusDataset, Tokenizer
from gputok.loader import PackedDataset
from tests.loader.helpers import tiny_model


def trainer(model, tok, corpus, folder, **options):
    from transformers import Trainer, TrainingArguments

    train, validation = (PackedDataset(side, tok, 64, seed=0) for side in corpus.split(0.03))
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        learning_rate=0.01,
        max_steps=8,
        save_steps=5,
        logging_steps=1,
        logging_nan_inf_filter=False,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    return Trainer(model, arguments, train_dataset=train, eval_dataset=validation, **options)


def main(folder, shards):
    tok = Tokenizer.from_pretrained(folder, "cpu")
    # A Trainer that has evaluated does not share its gradients afterwards, so a third one does that.
    untrained, first, resumed = (
        trainer(tiny_model(tok), tok, CorpusDataset(shards), folder) for _ in range(3)
    )
    before = untrained.evaluate()
    first.train()
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-5"))
    losses = [result["eval_loss"] for result in (before, first.evaluate(), resumed.evaluate())]
    torch.save(losses, folder / f"losses {first.args.process_index}.pt")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    main(*map(Path, sys.argv[1:]))
