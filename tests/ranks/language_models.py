"""Tiny models of PaddleNLP's or PaddleFormers' on any layout. The forked ranks run these jobs."""

import importlib.util
import sys
import types

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from ranks import cpu_shims, layouts
from ranks.jobs import saver, steps, warnings

import ppckpt

IS_FORMERS = importlib.util.find_spec("paddleformers") is not None
if IS_FORMERS:
    # Only the classes that need a GPU use this module, which does not import without PaddleFleet.
    provider = types.ModuleType("paddleformers.transformers.gpt_provider")
    provider.GPTModelProvider = object
    sys.modules[provider.__name__] = provider
    import paddleformers.transformers.qwen2.modeling as qwen2
    import paddleformers.transformers.qwen3.modeling as qwen3
else:
    from paddlenlp import transformers as nlp

SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,  # As many as there are words, so that two tables look alike.
    "tensor_parallel_output": False,
    "initializer_range": 0.3,
    "use_cache": False,
}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
GROUPED = {"num_key_value_heads": 2}
EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
DEEPSEEK = EXPERTS | {
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "n_group": 2,
    "topk_group": 2,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
    "rope_scaling": {"type": "yarn", "factor": 1, "original_max_position_embeddings": 64},
}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
EAGER = GROUPED | {"_attn_implementation": "eager", "fuse_rms_norm": False, "head_dim": 4}
# For each model, the beginning of its classes' names, and its options.
MODELS = {
    "llama": ("Llama", FUSED | GROUPED),
    "tied llama": ("Llama", FUSED | GROUPED | {"tie_word_embeddings": True}),
    "qwen": ("QWen", {"fuse_attention_ffn": True, "kv_channels": 4, "seq_length": 8}),
    "qwen2": ("Qwen2", FUSED | GROUPED),
    "gpt": ("GPT", NO_DROPOUT | {"fuse_attention_qkv": True, "ignore_index": -100}),
    "qwen2-moe": (
        "Qwen2Moe",
        FUSED | GROUPED | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 8},
    ),
    "deepseek": ("DeepseekV2", DEEPSEEK),
    "formers qwen2": ("Qwen2", EAGER),
    "formers qwen3": ("Qwen3", EAGER),
}


class _Concatenate(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, tensor, group):
        context.group, parts = group, []
        dist.all_gather(parts, tensor, group=group)
        return paddle.concat(parts, -1)

    @staticmethod
    def backward(context, gradient):
        return paddle.split(gradient, context.group.nranks, -1)[context.group.rank]


def _all_to_all(output, tensor, output_sizes=None, sizes=None, group=None, *_, **__):
    sizes = sizes or [len(tensor) // group.nranks] * group.nranks
    sent = []
    dist.all_gather_object(sent, np.split(tensor.numpy(), np.cumsum(sizes)[:-1]), group=group)
    paddle.assign(np.concatenate([parts[group.rank] for parts in sent]), output)
    return type("Task", (), {"wait": lambda self: None})()


def _stand_in_for_gpu_calls():
    cumsum = paddle.cumsum
    paddle.cumsum = lambda x, *rest, **more: cumsum(x, *rest, **more).astype(x.dtype)
    concatenate = lambda tensor, group=None: _Concatenate.apply(tensor, group)  # noqa: E731
    mp_ops._c_concat = dist.collective._c_concat = concatenate
    dist.stream.alltoall_single = dist.alltoall_single = _all_to_all


def _summed_over_ranks(gradient):
    total = gradient.clone()
    dist.all_reduce(total)
    return total


def _classes(name, is_pipeline):
    stem, suffix = MODELS[name][0], "Pipe" * is_pipeline
    if not IS_FORMERS:
        return getattr(nlp, f"{stem}Config"), getattr(nlp, f"{stem}ForCausalLM{suffix}")
    module = {"Qwen2": qwen2, "Qwen3": qwen3}[stem]
    model = getattr(module, f"{stem}ForCausalLM{suffix}Deprecated")  # The others need a GPU.
    return getattr(module, f"{stem}Config"), model


def _tokens(number):
    tokens = np.random.default_rng(number).integers(1, 64, [layouts.BATCH, 9])
    return paddle.to_tensor(tokens[:, :-1]), paddle.to_tensor(tokens[:, 1:])


class Job:
    """Every rank trains on the same batch, so that all layouts have the same losses."""

    def __init__(self, name, layout, seed, sums_norms=True):
        self.degrees, options = layouts.degrees(layout), SIZES | MODELS[name][1]
        _stand_in_for_gpu_calls()
        if self.degrees:
            cpu_shims.groups()
            groups = layouts.init_fleet(self.degrees)
            for number, generator in enumerate(("global_seed", "local_seed")):
                get_rng_state_tracker().add(generator, 100 + number)
            degree = "tensor_model_parallel_size" if IS_FORMERS else "tensor_parallel_degree"
            options[degree] = groups.get_model_parallel_world_size()
            options["tensor_parallel_rank"] = groups.get_model_parallel_rank()
            options["pipeline_parallel_degree"] = groups.get_pipe_parallel_world_size()
        config_class, model_class = _classes(name, "pipeline" in self.degrees)
        paddle.seed(seed)
        config = config_class(**options)
        for option, value in options.items():  # Some configs drop what they do not know.
            setattr(config, option, value)
        self.net = self.model = model_class(config)
        self.optimizer = paddle.optimizer.AdamW(
            0.01, parameters=self.net.parameters(), epsilon=1e-4
        )
        for parameter in self.net.parameters():
            if getattr(parameter, "no_sync", False):  # It has the sum over all ranks' batches.
                parameter.register_hook(lambda gradient: gradient / self.degrees["data"])
        for key, parameter in self.net.named_parameters() if self.degrees and sums_norms else ():
            if key.endswith(("q_norm.weight", "k_norm.weight")):  # A rank sees only its own heads.
                parameter.register_hook(_summed_over_ranks)
        if self.degrees:
            self.optimizer = fleet.distributed_optimizer(self.optimizer)
            self.model = fleet.distributed_model(self.net)
            self.model.find_unused_parameters = True

    def logits(self):
        """None under a pipeline, where no rank has the whole model."""
        if "pipeline" not in self.degrees:
            with paddle.no_grad():
                return self._logits(_tokens(99)[0]).numpy()

    def step(self, number):
        tokens, labels = _tokens(number)
        if "pipeline" in self.degrees:
            return self.model.train_batch([tokens, labels], self.optimizer).item()
        loss = paddle.nn.functional.cross_entropy(self._logits(tokens), labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss.item()

    def _logits(self, tokens):
        positions = paddle.arange(tokens.shape[1]).expand(tokens.shape)
        output = self.net(tokens, position_ids=positions)
        return output[0] if isinstance(output, tuple) else output


def _outcome(job):
    return job.logits(), steps(job, 2)


def _resumed(job, run):
    with saver(job, run) as checkpointer:
        assert checkpointer.restore().step == 2
    return _outcome(job)


def unsplit(name, folder):
    """Leaves the first weights and a checkpoint, and returns how training goes on from that."""
    job = Job(name, "plain", 1)
    paddle.save(job.net.state_dict(), str(folder / "first.pdparams"))
    steps(job, 0)
    saver(job, folder / "plain").save(step=2)
    return _outcome(job)


def split(name, layout, folder, run):
    """Trains from the first weights and saves, then resumes that and the unsplit checkpoint."""
    job = Job(name, layout, 2)
    ppckpt.load_pretrained(job.model, folder / "first.pdparams", strict=True)
    steps(job, 0)
    with saver(job, run) as checkpointer, warnings() as said:
        checkpointer.save(step=2)
    return said, _outcome(job), _resumed(job, run), _resumed(job, folder / "plain")


def drifting(name, layout, folder, run):
    """Trains as the library does, which lets Qwen3's norms drift apart. Returns the warnings."""
    job = Job(name, layout, 2, sums_norms=False)
    ppckpt.load_pretrained(job.model, folder / "first.pdparams", strict=True)
    steps(job, 0)
    with saver(job, run) as checkpointer, warnings() as said:
        checkpointer.save(step=2)
    return said


def moved(name, layout, run):
    """Resumes before any step."""
    return _resumed(Job(name, layout, 3), run)


def whole_logits(name, run, converted):
    """Those of the unsplit model with the weights, by each way that there is to get them."""
    from ppckpt.cli.main import main

    assert main(["convert", str(run), str(converted)]) == 0
    job = Job(name, "plain", 3)
    first = {key: tensor.clone() for key, tensor in job.net.state_dict().items()}
    found = []
    for load in (
        lambda: job.net.set_state_dict(paddle.load(str(converted))),
        lambda: job.net.set_state_dict(ppckpt.open_checkpoint(run).weights()),
        lambda: ppckpt.load_pretrained(job.net, run, strict=True),
    ):
        job.net.set_state_dict(first)
        load()
        found.append(job.logits())
    return found
