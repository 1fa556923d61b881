"""Trains a tiny Llama with the Trainer of PaddleNLP or PaddleFormers. It knows nothing of ppckpt.

Usage: train_language_model.py LIBRARY OPTIONS, where OPTIONS is JSON. Those in `OWN_OPTIONS` are
for this script, and the others go to `TrainingArguments`. It leaves `result-RANK.json`.
"""

import hashlib
import importlib
import json
import os
import signal
import sys

import numpy as np
import paddle

OWN_OPTIONS = {
    "samples": 14,
    "resume": None,  # The argument of `train`. "last" stands for `get_last_checkpoint`.
    "lora": False,
    "sft": False,
    "stream": False,
    "patience": None,
    "signal": None,  # An event of the callbacks, a step and a signal's name.
    "kill_in_save": None,  # A step.
    "hidden_state": False,
    "subclass": False,
    "load": None,  # A folder to load with `from_pretrained`, in the place of training.
}
LOSSES = {"loss", "eval_loss"}
library, options = sys.argv[1], json.loads(sys.argv[2])
own = {name: options.pop(name, default) for name, default in OWN_OPTIONS.items()}
is_formers = library == "paddleformers"
training = importlib.import_module(f"{library}.trainer")
models = importlib.import_module(f"{library}.transformers")
peft = importlib.import_module(f"{library}.peft")
trained_batches = []


def sample(index):
    tokens = np.random.default_rng(index).integers(1, 64, 9)
    return {"input_ids": tokens[:-1], "labels": tokens[1:]}


class Texts(paddle.io.Dataset):
    def __init__(self, indices):
        self.indices = indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        return sample(self.indices[index])


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        return map(sample, range(own["samples"]))


def collate(samples):
    return {key: np.stack([each[key] for each in samples]) for key in samples[0]}


def collate_and_mask(samples):
    batch = collate(samples)
    batch["input_ids"][np.random.random(batch["input_ids"].shape) < 0.2] = 0
    return batch


class LossScale(training.TrainerCallback):
    """A callback with state that steers training."""

    def __init__(self):
        self.value = 1.0

    def on_step_end(self, args, state, control, **kwargs):
        self.value *= 0.9

    def on_epoch_begin(self, args, state, control, **kwargs):
        self.value += 0.5

    def on_epoch_end(self, args, state, control, **kwargs):
        self.value += 0.25


class History(training.TrainerCallback):
    """Keeps the logged losses, and adds a score that is best at step 10 and then at step 4."""

    def __init__(self):
        self.losses = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.losses += [[state.global_step, logs[key]] for key in logs.keys() & LOSSES]

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        metrics["eval_score"] = -1 if state.global_step == 10 else abs(state.global_step - 4)


class Signaller(training.TrainerCallback):
    def send_if_due(self, event, state):
        is_last_rank = paddle.distributed.get_rank() == paddle.distributed.get_world_size() - 1
        if own["signal"] and own["signal"][:2] == [event, state.global_step] and is_last_rank:
            os.kill(os.getpid(), signal.Signals[own["signal"][2]])

    def on_step_end(self, args, state, control, **kwargs):
        self.send_if_due("on_step_end", state)

    def on_evaluate(self, args, state, control, **kwargs):
        self.send_if_due("on_evaluate", state)

    def on_save(self, args, state, control, **kwargs):
        self.send_if_due("on_save", state)


def make_model():
    more = {"_attn_implementation": "eager", "fuse_rms_norm": False} if is_formers else {}
    config = models.LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=16,
        **more,
    )
    paddle.seed(1)
    model = models.LlamaForCausalLM(config)
    if own["lora"]:
        targets = [".*o_proj.*", ".*down_proj.*"]
        config = peft.LoRAConfig(target_modules=targets, r=2, lora_dropout=0.1, dtype="float32")
        model = peft.LoRAModel(model, config)
        model.mark_only_lora_as_trainable()
    return model


def add_dropout(model):
    def drop(layer, inputs, output):
        return paddle.nn.functional.dropout(output, 0.2, training=layer.training)

    for name, layer in model.named_sublayers():
        if name.endswith("embed_tokens"):
            layer.register_forward_post_hook(drop)


def digest(model):
    weights = sorted(model.state_dict().items())
    return hashlib.sha256(b"".join(value.numpy().tobytes() for _, value in weights)).hexdigest()


def kill_in_save(trainer):
    """Die between two of the files that the Trainer writes."""
    save = paddle.save

    def save_or_die(value, path, **more):
        if trainer.state.global_step == own["kill_in_save"] and "scheduler" in str(path):
            os.kill(os.getpid(), signal.SIGKILL)
        save(value, path, **more)

    paddle.save = save_or_die


def make_trainer(model, history):
    base, arguments, more = training.Trainer, training.TrainingArguments, {}
    if own["sft"]:
        package = f"{library}.{'cli.train.sft' if is_formers else 'trl'}"
        base = importlib.import_module(f"{package}.sft_trainer").SFTTrainer
        arguments = importlib.import_module(f"{package}.sft_config").SFTConfig
        options["max_seq_len" if is_formers else "max_seq_length"] = 16
        more["tokenizer"] = Tokenizer()
    scale, calls = LossScale(), []

    class Trainer(base):
        def compute_loss(self, model, inputs, return_outputs=False):
            if not model.training:
                return super().compute_loss(model, inputs, return_outputs)
            trained_batches.append(inputs["input_ids"].tolist())
            calls.append(None)
            factor = scale.value * (len(calls) if own["hidden_state"] else 1)
            return super().compute_loss(model, inputs) * factor

        def _save_checkpoint(self, model, metrics=None):
            super()._save_checkpoint(model, metrics)
            if own["subclass"]:
                for name in (f"checkpoint-{self.state.global_step}/notes.txt", "last_step.txt"):
                    with open(os.path.join(self.args.output_dir, name), "w") as file:
                        file.write(str(self.state.global_step))

    defaults = {
        "output_dir": "output",
        "device": "cpu",
        "do_train": True,
        "per_device_train_batch_size": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "logging_steps": 2,
        "save_steps": 4,
        "report_to": ["none"],
        "disable_tqdm": True,
        "amp_master_grad": False,
    }
    callbacks = [scale, history, Signaller()]
    if own["patience"]:
        callbacks.append(training.EarlyStoppingCallback(own["patience"]))
    return Trainer(
        model=model,
        args=arguments(**defaults | options),
        data_collator=collate if own["stream"] else collate_and_mask,
        train_dataset=Stream() if own["stream"] else Texts(range(own["samples"])),
        eval_dataset=Texts(range(100, 104)),
        callbacks=callbacks,
        **more,
    )


class Tokenizer:
    """The samples are tokens already, but the SFT trainers want one."""

    pad_token, pad_token_id, model_max_length, padding_side = "<pad>", 0, 16, "right"

    def save_pretrained(self, folder):
        with open(os.path.join(folder, "tokenizer_config.json"), "w") as file:
            file.write("{}")


def train():
    model = make_model()
    add_dropout(model)
    history = History()
    trainer, resume = make_trainer(model, history), own["resume"]
    if own["kill_in_save"]:
        kill_in_save(trainer)
    if resume == "last":
        resume = training.get_last_checkpoint(trainer.args.output_dir)
    trainer.train(resume_from_checkpoint=resume)
    state = trainer.state
    return {
        "weights": digest(model),
        "step": state.global_step,
        "batches": trained_batches,
        "losses": history.losses,
        "best": state.best_model_checkpoint,
    }


def load(folder):
    if own["lora"]:
        own["lora"] = False
        model = peft.LoRAModel.from_pretrained(make_model(), folder)
    else:
        model = models.LlamaForCausalLM.from_pretrained(folder, **options)
    return {"weights": digest(model)}


result = load(own["load"]) if own["load"] else train()
with open(f"result-{paddle.distributed.get_rank()}.json", "w") as file:
    json.dump(result, file)
