"""Post-trains a one-layer Qwen3 with Tunix, and prints its losses.

    byway run --workers 2 --devices-per-worker 2 -- python tunix_train.py lora --checkpoints DIR
    byway run --workers 2 --devices-per-worker 2 -- python tunix_train.py grpo

LoRA resumes from its checkpoints. GRPO trains on one half of the devices and samples on the other.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
import qwix
from flax import nnx
from jax.sharding import Mesh
from tunix.models.qwen3 import model as qwen3
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout
from tunix.sft import peft_trainer, utils
from tunix.tests.test_common import MockVocab

VOCABULARY = MockVocab()
CONFIG = qwen3.ModelConfig(
    num_layers=1,
    vocab_size=VOCABULARY.GetPieceSize(),
    embed_dim=32,
    hidden_dim=64,
    num_heads=2,
    head_dim=16,
    num_kv_heads=2,
    rope_theta=10_000,
    norm_eps=1e-6,
)


def mesh_of(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.reshape(devices, (2, -1)), ("fsdp", "tp"))


def make_model(mesh: Mesh, *, lora: bool = False) -> Any:
    with jax.set_mesh(mesh):
        model = qwen3.Qwen3(CONFIG, rngs=nnx.Rngs(0))
        if not lora:
            return model
        provider = qwix.LoraProvider(module_path=".*q_proj|.*up_proj", rank=4, alpha=8.0)
        return qwix.apply_lora_to_model(
            model, provider, **model.get_model_input(), rngs=nnx.Rngs(1)
        )


def print_losses(trainer: Any) -> None:
    history = trainer.metrics_logger.get_metric_history(trainer.metrics_prefix, "loss", "train")
    for loss in history:
        print(f"loss: {loss:.6f}")


def lora(steps: int, checkpoints: str | None) -> None:
    def inputs(tokens: np.ndarray[Any, Any]) -> dict[str, Any]:
        mask = tokens != VOCABULARY.pad_id()
        return {
            "input_tokens": tokens,
            "input_mask": mask,
            "positions": utils.build_positions_from_mask(mask),
            "attention_mask": utils.make_causal_attn_mask(mask),
        }

    mesh = mesh_of(jax.devices())
    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=steps, max_steps=steps, checkpoint_root_directory=checkpoints
    )
    batches = np.random.default_rng(0).integers(3, CONFIG.vocab_size, (steps, 4, 16))
    with jax.set_mesh(mesh):
        trainer = peft_trainer.PeftTrainer(make_model(mesh, lora=True), optax.adam(0.01), config)
        trainer.with_gen_model_input_fn(inputs).train(list(batches))
    print_losses(trainer)


def grpo(steps: int) -> None:
    def reward(completions: Sequence[str], **_: Any) -> list[float]:
        print(f"sampled: {completions}")
        return [text.count("o") / 4 for text in completions]

    half = len(jax.devices()) // 2
    training, sampling = mesh_of(jax.devices()[:half]), mesh_of(jax.devices()[half:])
    roles = rl_cluster.Role
    config = rl_cluster.ClusterConfig(
        role_to_mesh={roles.ACTOR: training, roles.REFERENCE: training, roles.ROLLOUT: sampling},
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.adam(0.01), eval_every_n_steps=steps, max_steps=steps
        ),
        rollout_config=base_rollout.RolloutConfig(
            max_tokens_to_generate=6, max_prompt_length=8, kv_cache_size=32
        ),
    )
    cluster = rl_cluster.RLCluster(
        actor=make_model(training),
        reference=make_model(training),
        tokenizer=VOCABULARY,
        cluster_config=config,
    )
    learner = grpo_learner.GRPOLearner(cluster, grpo_learner.GRPOConfig(), reward)
    with training:
        learner.train([{"prompts": np.array(["hello world", "My name is"])}] * steps)
    print_losses(cluster.actor_trainer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["lora", "grpo"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--checkpoints", help="the absolute path of a folder, for LoRA")
    args = parser.parse_args()
    if args.method == "lora":
        lora(args.steps, args.checkpoints)
    else:
        grpo(args.steps)


if __name__ == "__main__":
    main()
