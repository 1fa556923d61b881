"""Has Lightning and Transformers' Trainer write checkpoints: `python torch_projects.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import peft
import pytorch_lightning as lightning
import torch
import transformers
from pytorch_lightning.callbacks import ModelCheckpoint


class Regressor(lightning.LightningModule):
    def __init__(self, width=2):
        super().__init__()
        self.save_hyperparameters()
        self.fc = torch.nn.Linear(width, 1)

    def training_step(self, x):
        self.log("loss", 0.25)
        return self.fc(x).square().mean()

    def validation_step(self, x):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def with_lightning(folder):
    """Three epochs of two steps, saved at each moment at which Lightning can save."""
    options = {"dirpath": folder, "save_top_k": -1, "auto_insert_metric_name": False}
    callbacks = [
        ModelCheckpoint(
            filename="end{step}", monitor="loss", save_on_train_epoch_end=True, **options
        ),
        ModelCheckpoint(filename="validated{step}", save_on_train_epoch_end=False, **options),
        ModelCheckpoint(filename="step{step}", every_n_train_steps=1, **options),
    ]
    trainer = lightning.Trainer(max_epochs=3, callbacks=callbacks, logger=False, accelerator="cpu")
    batches = torch.utils.data.DataLoader(torch.rand(2, 2))
    trainer.fit(Regressor(), batches, batches)
    trainer.save_checkpoint(folder / "after6.ckpt")
    torch.save(trainer.optimizers[0].state_dict(), folder / "optimizer.pth")


def with_transformers(folder, lora):
    """Three epochs of two steps, of which the second scores best."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1
    )
    model = transformers.LlamaForCausalLM(config)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    scores = iter([0.5, 0.9, 0.7])
    arguments = transformers.TrainingArguments(
        str(folder),
        num_train_epochs=3,
        per_device_train_batch_size=1,
        save_strategy="epoch",
        eval_strategy="epoch",
        metric_for_best_model="acc",
        use_cpu=True,
        report_to="none",
    )
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 2
    transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data,
        compute_metrics=lambda _: {"acc": next(scores)},
    ).train()
    weights = peft.get_peft_model_state_dict(model) if lora else model.state_dict()
    np.savez(f"{folder}.npz", **{key: value.numpy() for key, value in weights.items()})


if __name__ == "__main__":
    top = Path(sys.argv[1])
    with_lightning(top / "lightning")
    with_transformers(top / "lora", lora=True)
    with_transformers(top / "full", lora=False)
