"""Tune a Hugging Face `Trainer`: python transformers_trainer.py [NUM_SAMPLES [MAX_EPOCHS]]

`hyperparameter_search` starts Tune itself, and passes on the searcher and the scheduler. A step is one evaluation.
The model is a tiny BERT that learns whether a sequence has more low tokens than high ones.
"""

import sys
from pathlib import Path

import torch
from ray import tune
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, local_ray, write_report


def build_model():
    config = BertConfig(
        vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    return BertForSequenceClassification(config)


def generate_examples(count):
    sequences = torch.randint(1, 19, (count, 9))
    return [{"input_ids": tokens.tolist(), "label": int((tokens < 10).sum() > 4)} for tokens in sequences]


def main(num_samples=24, max_epochs=8):
    torch.manual_seed(0)
    arguments = TrainingArguments(
        "runs/transformers",
        num_train_epochs=max_epochs,  # The learning-rate schedule spans the full training.
        eval_strategy="epoch",
        save_strategy="epoch",  # A checkpoint at each evaluation lets a paused trial continue.
        per_device_train_batch_size=64,
        per_device_eval_batch_size=256,
        disable_tqdm=True,
    )
    trainer = Trainer(
        model_init=build_model,
        args=arguments,
        train_dataset=generate_examples(512),
        eval_dataset=generate_examples(256),
    )
    searcher = DiverseMBestSearcher(metric="objective", mode="min")  # The objective is the evaluation loss.
    best_run = trainer.hyperparameter_search(
        lambda _: {"learning_rate": tune.loguniform(1e-4, 0.1), "weight_decay": tune.loguniform(1e-4, 0.3)},
        backend="ray",
        direction="minimize",
        n_trials=num_samples,
        search_alg=searcher,
        scheduler=DiversePromotionScheduler(max_t=max_epochs),
        reuse_actors=True,
        storage_path=str(Path("runs").absolute()),
        verbose=0,
    )
    print("Best:", best_run.hyperparameters, best_run.objective)
    print("Report:", write_report(searcher, "runs/transformers.html"))


if __name__ == "__main__":
    with local_ray():  # A Ray instance that only this machine can reach. Your usual `ray.init()` works too.
        main(*map(int, sys.argv[1:]))
