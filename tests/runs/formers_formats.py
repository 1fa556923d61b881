"""Has PaddleFormers' Trainer save a Llama in each format, and resumes each with `init_model`.

`python formers_formats.py FOLDER` prints a line of JSON for each, with the loss that two further
steps reach in the resumed job and in the one that was saved.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import paddle
import projects

import ppckpt

TOKENS = np.arange(1, 7)[None]


def make_job(tied):
    from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=24,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=tied,
        fuse_rms_norm=False,
        _attn_implementation="eager",
    )
    model = LlamaForCausalLM(config)
    rate = paddle.optimizer.lr.ExponentialDecay(0.01, 0.9)
    return model, paddle.optimizer.AdamW(rate, parameters=model.parameters()), rate


def train(folder, job, **options):
    from paddleformers import trainer

    class Data(paddle.io.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return {"input_ids": TOKENS[0], "labels": TOKENS[0]}

    arguments = trainer.TrainingArguments(
        str(folder),
        num_train_epochs=1,
        per_device_train_batch_size=1,
        save_steps=2,
        device="cpu",
        report_to=["none"],
        disable_tqdm=True,
        amp_master_grad=False,
        **options,
    )
    trainer.Trainer(job[0], args=arguments, train_dataset=Data(), optimizers=job[1:]).train()


def later_loss(model, optimizer, rate):
    model.eval()
    optimizer.clear_grad()
    for _ in range(3):
        tokens = paddle.to_tensor(TOKENS)
        loss = model(tokens, labels=tokens)[0]
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        rate.step()
    return float(loss)


if __name__ == "__main__":
    sys.meta_path.insert(0, projects.Unneeded())
    formats = ("flex_checkpoint", "unified_checkpoint", "sharding_io")
    for name, to_hf, tied in itertools.product(formats, (False, True), (False, True)):
        folder, saved = Path(sys.argv[1], f"{name}-{to_hf}-{tied}"), make_job(tied)
        train(folder, saved, save_checkpoint_format=name, save_to_hf=to_hf)
        resumed, result = make_job(tied), {"case": folder.name, "saved": later_loss(*saved)}
        try:
            progress = ppckpt.init_model({"checkpoints": folder}, *resumed[:2])
            result |= {"step": progress["global_step"], "resumed": later_loss(*resumed)}
        except ppckpt.CheckpointError as error:
            result["error"] = str(error)
        print("RESULT", json.dumps(result))
