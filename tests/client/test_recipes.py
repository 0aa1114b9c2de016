"""The examples for pipelines, colocated loading and elastic training, and a shared cluster."""

import re

import numpy as np
import pytest
from harness import ROOT, background, byway_run, byway_up, code

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def up():
    with byway_up() as cluster:
        yield cluster


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern + r" (\S+)", text)]


def test_a_pipeline_has_the_gradients_of_the_unsplit_model_and_learns(up):
    output = up.run([EXAMPLES / "pipeline.py", "--steps=21"]).stdout
    assert numbers("unsplit model's by", output)[0] < 1e-5
    losses = numbers("loss", output)
    assert losses[-1] < 0.6 * losses[0]


def test_colocated_loading_trains_without_a_batch_passing_the_controller(up):
    before = up.status()["controller"]["relayed_bytes"]
    output = up.run([EXAMPLES / "colocated_loading.py", "--steps=60"]).stdout
    assert numbers("off by", output)[0] < 1e-3
    one_batch = 512 * 64 * 4
    assert up.status()["controller"]["relayed_bytes"] - before < one_batch


def test_two_clients_train_at_once_and_get_the_losses_that_they_get_alone(up):
    script = """
        import sys, jax, jax.numpy as jnp, numpy as np
        rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
        @jax.jit(donate_argnums=0)
        def step(w, x):
            loss, gradient = jax.value_and_grad(lambda w: jnp.square(x @ w - x[:, 0]).mean())(w)
            return w - 0.01 * gradient, loss
        def train():
            random, w, losses = np.random.default_rng(int(sys.argv[1])), jnp.zeros(16), []
            for _ in range(200):
                w, loss = step(w, jax.device_put(random.random((32, 16), np.float32), rows))
                losses.append(loss)
            return [float(loss) for loss in losses[::10]]
        for _ in sys.stdin:
            print(train(), flush=True)
    """

    def train(*clients):
        for client in clients:
            print(file=client.stdin, flush=True)
        return [client.stdout.readline() for client in clients]

    with (
        background(up.command([*code(script), "1"])) as first,
        background(up.command([*code(script), "2"])) as second,
    ):
        alone = train(first) + train(second)
        assert train(first, second) == alone
    assert alone[0] != alone[1] and all(losses.count(",") == 19 for losses in alone)


def test_elastic_training_shrinks_grows_back_and_ends_where_it_would_have():
    args = [EXAMPLES / "elastic.py", "--steps=50", "--kill-at=25"]
    output = byway_run(args, workers=3, devices=1, flags=["--slices=3"]).stdout
    assert re.findall(r"step (\d+): training on (\d)", output) == [
        ("0", "3"),
        ("20", "2"),
        ("30", "3"),
    ]
    errors = -np.linspace(-1, 1, 32)
    for step in range(50):
        x = np.random.default_rng(step).normal(size=(240, 32))
        errors -= 0.02 * 2 * x.T @ (x @ errors) / len(x)
    assert numbers("off by", output) == pytest.approx([np.abs(errors).max()], rel=1e-4)
