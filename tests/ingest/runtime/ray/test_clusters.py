"""Real clusters on one machine: nodes in network namespaces, the Jobs API and the autoscaler."""

import json
import logging
import os
import time
from collections import Counter
from itertools import islice
from unittest import mock
from urllib.request import Request, urlopen

import numpy as np
import pytest
import ray
from ray._raylet import AuthenticationTokenLoader

import ingest
from ingest import transforms as T
from ingest.order.stream import Stream
from ingest.pipeline.tickets import TicketWriter
from tests.support import namespaces
from tests.support.buckets import serving
from tests.support.helpers import batch_of, pipeline_of, write_photos
from tests.support.processes import BIN, command, run, started, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
SIDE = 160


@pytest.fixture
def network(no_ray):
    with namespaces.network():
        yield


def traced(seconds=0.0):
    def trace(sample, rng):
        time.sleep(seconds)
        return {**sample, "node": ray.get_runtime_context().get_node_id()}

    return ingest.Recipe([*ingest.recipes.imagenet(size=SIDE).steps[:-1], T.Map(trace)])


def on_one_node(source, steps, rows):
    """The stream's ids and pixels, made in this process."""
    recipe = ingest.Recipe(traced().steps[:-1])
    ticket = TicketWriter(source.catalog)(
        *Stream(len(source), 0, shuffle=True).at(np.arange(steps * rows))
    )
    images = pipeline_of(source, recipe).make(ticket)["image"].combine_chunks().field("data")
    return list(zip(ticket["index"].to_pylist(), images.to_pylist(), strict=True))


def samples_of(batches):
    return [
        (int(sample), image.transpose(1, 2, 0).tobytes())
        for batch in batches
        for sample, image in zip(batch["index"], batch["image"], strict=True)
    ]


def test_three_nodes_give_the_same_samples_and_each_block_crosses_once(network, source, tmp_path):
    with namespaces.cluster(tmp_path) as cluster:
        nodes = [cluster.add(), cluster.add()]
        with ingest.Loader(source, traced(), batch_size=20, steps_per_epoch=200) as loader:
            batches = list(loader)
            time.sleep(3)
            ahead = sum(len(task.ticket.result()) for task in loader.stepper._prefetcher.tasks)
            sent, received = np.sum([node.traffic() for node in nodes], axis=0)
            login = AuthenticationTokenLoader.instance().get_token_for_http_header()
            page = Request(f"http://{namespaces.HEAD}:8090/metrics", headers=login)
            wait_until(lambda: b"ray_ingest_images_per_second{" in urlopen(page).read(), 60)
        assert samples_of(batches) == on_one_node(source, 200, 20)
        assert {n for batch in batches for n in batch["node"]} == {node.id for node in nodes}
    pixels = 4000 * SIDE * SIDE * 3
    print(f"sent {sent / pixels:.3f}, received {received / pixels:.3f}, ahead {ahead}")
    assert pixels < sent < 1.03 * pixels * (1 + ahead / 4000) and received < 0.03 * pixels


def test_nodes_may_die_and_join_in_mid_epoch(network, source, tmp_path):
    with namespaces.cluster(tmp_path) as cluster:
        doomed, batches = [cluster.add(), cluster.add()][0], []
        with ingest.Loader(source, traced(0.005), batch_size=10, steps_per_epoch=10**6) as loader:
            stream = iter(loader)

            def comes_from(node):
                batches.append(next(stream))
                return node in batches[-1]["node"]

            wait_until(lambda: comes_from(doomed.id))
            doomed.kill()
            batches += islice(stream, 100)
            before = loader.stepper._prefetcher.executor.plan.open_tickets
            joined = cluster.add(cpus=3).id
            wait_until(lambda: comes_from(joined))

            def asks_for_more():
                batches.extend(islice(stream, 50))  # without a pause, so that blocks are late
                return loader.stepper._prefetcher.executor.plan.open_tickets > before

            wait_until(asks_for_more)
    assert samples_of(batches) == on_one_node(source, len(batches), 10)


def test_a_node_that_is_lost_while_it_reads_from_s3_changes_no_batch(
    network, photos, source, tmp_path
):
    with (
        serving(namespaces.HEAD) as bucket,
        namespaces.cluster(tmp_path, **bucket.environment) as cluster,
        mock.patch.dict(os.environ, bucket.environment),
    ):
        doomed, *others = [cluster.add() for _ in range(3)]
        remote, lost, batches = ingest.open(bucket.upload(photos, "photos")), doomed.id, []
        with ingest.Loader(remote, traced(), batch_size=10, steps_per_epoch=10**6) as loader:
            stream = iter(loader)
            wait_until(lambda: batches.append(next(stream)) or lost in batches[-1]["node"])
            doomed.kill()
            # Unless a task was on the node, loading goes on before Ray has noticed the loss.
            wait_until(lambda: batches.append(next(stream)) or doomed.id is None)
            batches += islice(stream, 150)
        assert batches[-1]["node"][0] in {node.id for node in others}
    assert samples_of(batches) == on_one_node(source, len(batches), 10)


def test_a_kuberay_cluster_of_fixed_size_does_not_wait_for_nodes(network, source, tmp_path):
    """KubeRay sets these on every pod, and passes --no-monitor only if it autoscales."""
    pod = {"RAY_USAGE_STATS_KUBERAY_IN_USE": "1", "RAY_CLOUD_INSTANCE_ID": "head-abcde"}
    with (
        namespaces.cluster(tmp_path, **pod, RAY_NODE_TYPE_NAME="headgroup"),
        pytest.raises(ingest.ClusterError, match="the cluster has 0 CPUs"),
        ingest.Loader(source, traced(), batch_size=4) as loader,
    ):
        next(iter(loader))


def test_a_rank_decodes_on_its_own_node_while_that_has_room(network, source, tmp_path):
    with namespaces.cluster(tmp_path, head_cpus=2) as cluster:
        cluster.add(cpus=2)
        own, shares = ray.get_runtime_context().get_node_id(), []
        for pool in (ingest.Pool("cpu", workers=1), ingest.Pool("cpu")):
            options = {"batch_size": 10, "steps_per_epoch": 150, "pool": pool}
            with ingest.Loader(source, traced(0.005), **options) as loader:
                shares.append(Counter(batch["node"][0] for batch in loader)[own] / 150)
    assert shares[0] > 0.9 and 0.2 < shares[1] < 0.9


def test_a_path_that_workers_cannot_see_is_an_early_error(network, photos, tmp_path):
    hidden = write_photos(tmp_path / "hidden/photos", 8).parent
    with namespaces.cluster(tmp_path) as cluster:
        node = cluster.add(hide=hidden)
        for arguments in (["bench", hidden / "photos"], ["pack", photos, hidden / "pack"]):
            error = command(*arguments, status=1)["error"]
            assert f"cannot see {hidden}" in error.replace("the output ", "")
            assert node.address in error
        loader = ingest.Loader(ingest.open(hidden / "photos"), traced(), batch_size=4)
        with loader, pytest.raises(ingest.SourceError, match="visible at the same path"):
            next(iter(loader))


def test_elastic_training_keeps_its_global_batch_as_nodes_come_and_go(network, tmp_path):
    photos, log = write_photos(tmp_path / "photos", 100), []
    flags = ["--workers", "1:2", "--size", 16, "--batch-size", 8, "--epochs", 10**4]
    flags += ["--output", tmp_path / "run"]
    with namespaces.cluster(tmp_path) as cluster:
        cluster.add(seat=1)
        with started(BIN / "ingest", "train", photos, *flags, "--trainer-resource", "seat") as job:

            def wait_for(text):
                for line in job.stderr:
                    log.append(line)
                    if text in line:
                        return
                pytest.fail("".join(log))

            wait_for("epoch 2:")
            second = cluster.add(seat=1)
            wait_for("with 2 of 2 trainers")
            wait_for("epoch ")
            second.kill()
            wait_for("with 1 of 2 trainers")
            wait_for("epoch ")
    done = 0
    for words in map(str.split, log):
        if words[:2] == ["continuing", "after"]:
            # Ray Train takes a checkpoint over while the next epoch runs, so two can be lost.
            assert max(1, done - 2) <= int(words[2]) <= done, "".join(log)
            done = int(words[2])
        elif words[:1] == ["epoch"]:
            assert words[1] == f"{(done := done + 1)}:", "".join(log)


def test_every_command_runs_as_a_job_on_object_storage(network, data, tmp_path):
    for file in sorted(write_photos(tmp_path / "photos/train", 72).glob("*/*"))[::9]:
        os.renames(file, tmp_path / "photos/val" / file.parent.name / file.name)
    with (
        serving(namespaces.HEAD) as bucket,
        namespaces.cluster(tmp_path, dashboard=True, **bucket.environment) as cluster,
    ):
        cluster.add(cpus=2)
        photos = bucket.upload(tmp_path / "photos", "photos")
        task = bucket.upload(data / "msd/Task04_Hippocampus", "Task04_Hippocampus")

        def submit(*arguments):
            jobs = "http://127.0.0.1:8265"
            words = ["job", "submit", "--", "ingest", *arguments, "--json"]
            output = run(BIN / "ray", *words, RAY_ADDRESS=jobs).stdout
            return next(json.loads(line) for line in output.splitlines() if line[:2] == '{"')

        assert submit("check", photos)["samples"] == 72
        assert submit("preview", photos, "--output", "s3://data/sheet.png")["bad"] == []
        assert submit("pack", photos, "s3://data/pack")["samples"] == 72
        assert submit("bench", "s3://data/pack", "--rounds", 1, "--steps", 2)["samples"] == 64
        train = [
            "train",
            "s3://data/pack",
            "--size",
            16,
            "--workers",
            2,
            "--output",
            "s3://data/run",
        ]
        assert submit(*train, "--epochs", 1)["model"] == "s3://data/run/model.pt"
        continued = submit(*train, "--epochs", 2)
        assert len(continued["losses"]) == 2 and continued["stats"]["batches"] == 1
        model = ["--model", "resnet18", "--weights", "none", "--size", 32, "--workers", 1]
        assert submit("features", photos, "s3://data/features", *model)["written"] == 1
        assert submit("prepare", task, "s3://data/volumes", "--mode", "test")["written"] == 6
        with pytest.MonkeyPatch.context() as patch:
            for name, value in bucket.environment.items():
                patch.setenv(name, value)
            features = batch_of(ingest.open("s3://data/features"), ingest.Recipe([]))
            volumes = ingest.open("s3://data/volumes", split="test")
            assert features["image"].shape == (64, 512)
            assert batch_of(volumes, ingest.recipes.nnunet(), [0])["image"].shape[1:4] == (
                40,
                56,
                40,
            )


@pytest.fixture
def autoscaled(no_ray, tmp_path):
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

    def kind(most, **resources):
        resources["object_store_memory"] = 100_000_000
        return {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most}

    provider = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    config = {
        "cluster_name": "fake",
        "max_workers": 6,
        "idle_timeout_minutes": 0.15,
        "provider": {
            "type": "external",
            "module": provider,
            "gcs_address": "127.0.0.1:6391",
            **dict.fromkeys(["use_node_id_as_ip", "launch_multiple"], True),
            **dict.fromkeys(["disable_node_updaters", "disable_launch_config_check"], True),
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": kind(0, CPU=0),
            "cpu": kind(3, CPU=1),
            "gpu": kind(3, CPU=0, GPU=1),
        },
        "auth": {},
        "upscaling_speed": 1.0,
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }
    for when in ("initialization", "setup", "head_setup", "worker_setup"):
        config[f"{when}_commands"] = []
    config |= {"head_start_ray_commands": [], "worker_start_ray_commands": []}
    (tmp_path / "fake.json").write_text(json.dumps(config))
    namespaces.ensure_token_if_auth_enabled()
    environment = {
        "RAY_FAKE_CLUSTER": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        "RAY_NODE_TYPE_NAME": "ray.head.default",
        "PYTHONUNBUFFERED": "1",
    }
    flags = ["--head", "--port=6391", "--num-cpus=0", "--include-dashboard=false"]
    flags.append(f"--autoscaling-config={tmp_path / 'fake.json'}")
    with started(*namespaces.START, *flags, **environment) as head:
        assert any("Ray runtime started" in line for line in head.stdout)
        ray.init("127.0.0.1:6391", logging_level=logging.ERROR, log_to_driver=False)
        yield
        ray.shutdown()
        namespaces.reset_ray_address()


@pytest.mark.parametrize("resource", ["GPU", "CPU"])
def test_the_autoscaler_adds_nodes_while_trainers_wait_and_takes_them_back(
    autoscaled, source, resource
):
    pool = ingest.Pool("cpu")
    if resource == "GPU":
        pool = ingest.Pool("dali", device="cpu", workers=(1, 3), gpus_per_worker=1)
    options = {"batch_size": 4, "steps_per_epoch": 10**6, "pool": pool}
    with ingest.Loader(source, traced(0.2 if resource == "GPU" else 0.1), **options) as loader:
        stream, batches = iter(loader), []

        def step(seconds):
            time.sleep(seconds)
            batches.append(next(stream))
            return ray.cluster_resources().get(resource, 0)

        clock = time.monotonic()
        wait_until(lambda: step(0) == 3 == len({b["node"][0] for b in batches[-12:]}), 240)
        grown = time.monotonic()
        wait_until(lambda: step(2.5) == 1, 240)
        print(f"grew in {grown - clock:.0f} s, shrank in {time.monotonic() - grown:.0f} s")
    ids = [sample for sample, _ in samples_of(batches)]
    assert ids == [sample for sample, _ in on_one_node(source, len(batches), 4)]
