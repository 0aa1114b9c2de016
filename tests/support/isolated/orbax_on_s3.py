"""Orbax on a simulated S3 that only a profile tells of, with keys that come from a program."""

import json

import byway
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import stores
from checkpoint_trees import assert_same
from etils import epath
from jax.experimental.array_serialization import pytree_serialization
from orbax.checkpoint import v1

from benchmarks import simulated_s3
from benchmarks.simulated_s3 import Refusal


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    keys = {"Version": 1, "AccessKeyId": "lab", "SecretAccessKey": "s", "SessionToken": "a+b/c="}
    (home / "keys").write_text(json.dumps(keys))
    with simulated_s3.serve("models") as server:
        server.region = "eu-north-1"
        (home / ".aws").mkdir()
        (home / ".aws/config").write_text(f"""[profile lab]
endpoint_url = {server.endpoint}
region = eu-north-1
credential_process = cat {home}/keys
""")
        with stores.environment(home, AWS_PROFILE="lab"), byway.start(workers=2):
            yield server


store = stores.store


def tree(step):
    return {"x": jax.device_put(np.arange(4000) + step, stores.sharding("x")), "step": step}


def train(path, steps, **options):
    with ocp.CheckpointManager(path, options=ocp.CheckpointManagerOptions(**options)) as manager:
        for step in steps:
            manager.save(step, args=ocp.args.StandardSave(tree(step)))


def steps_in(path):
    with ocp.CheckpointManager(path) as manager:
        for step in manager.all_steps():
            assert_same(manager.restore(step, args=ocp.args.StandardRestore(tree(0))), tree(step))
        return manager.all_steps()


def test_a_manager_saves_lists_restores_and_deletes_with_the_users_keys(store):
    signers = set()
    store.observe = lambda request: signers.add(
        (
            *request.headers["Authorization"].split("/")[:3:2],
            request.headers["x-amz-security-token"],
        )
    )
    train("s3://models/größe 1/", [1, 2, 3, 10], max_to_keep=2)
    assert steps_in("s3://models/größe 1") == [3, 10]
    assert {key.split("/")[1] for key in store.objects} == {"3", "10"}
    assert signers == {("AWS4-HMAC-SHA256 Credential=lab", "eu-north-1", "a+b/c=")}


def test_a_step_counts_only_once_its_last_file_is_there(store):
    writes = []
    store.observe = lambda request: request.command == "PUT" and writes.append(request.key)
    train("s3://models/commit", [1, 2])
    assert writes[-1] == "commit/2/commit_success.txt"
    del store.objects[writes[-1]]
    assert steps_in("s3://models/commit") == [1]
    train("s3://models/commit", [2])
    assert steps_in("s3://models/commit") == [1, 2]


def test_a_step_that_is_half_deleted_does_not_count(store):
    def refuse(request):
        if "delete" in request.query and b"manifest.ocdbt" in bytes(request.body):
            raise Refusal(403, "AccessDenied")

    train("s3://models/half", [1, 2])
    store.observe = refuse
    with ocp.CheckpointManager("s3://models/half") as manager, pytest.raises(PermissionError):
        manager.delete(1)
    assert steps_in("s3://models/half") == [2]


def test_old_steps_are_set_aside_on_request(store):
    train("s3://models/aside", [1, 2], max_to_keep=1, todelete_subdir="old")
    assert (steps_in("s3://models/aside"), steps_in("s3://models/aside/old")) == ([2], [1])


def test_removing_a_folder_spares_those_with_similar_names(store):
    for name in ["run[12]/a", "run1/a", "run[12]0/a"]:
        epath.Path("s3://models", name).write_text("")
    epath.Path("s3://models/run[12]").rmtree()
    assert sorted(store.objects) == ["run1/a", "run[12]0/a"]


def test_a_name_with_brackets_is_no_pattern(store):
    train("s3://models/run1", [1])
    train("s3://models/run[1]", [1, 2], max_to_keep=1)
    assert (steps_in("s3://models/run1"), steps_in("s3://models/run[1]")) == ([1], [2])


def test_the_serializer_of_jax(store):
    saved = {"x": tree(0)["x"]}
    pytree_serialization.save(saved, "s3://models/jax")
    assert_same(pytree_serialization.load("s3://models/jax", stores.sharding("x")), saved)


def test_the_new_interface(store):
    policy = v1.training.preservation_policies.LatestN(1)
    with v1.training.Checkpointer("s3://models/v1", preservation_policy=policy) as checkpointer:
        for step in range(2):
            checkpointer.save(step, tree(step) | {"name": "run"})
        assert [checkpoint.step for checkpoint in checkpointer.checkpoints] == [1]
    assert_same(v1.load("s3://models/v1/1"), tree(1) | {"name": "run"})


def test_a_mistyped_bucket_is_named_and_not_created(store):
    writes = []
    store.observe = lambda request: request.command == "PUT" and writes.append(request.path)
    with pytest.raises(FileNotFoundError, match="s3://modles/run.*NoSuchBucket"):
        train("s3://modles/run", [1])
    assert not writes
