"""The cloud configurations, as far as they can be checked without a cloud."""

import shlex
import tomllib

import ray
import yaml
from processes import REPOSITORY
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config

from jobs.cli import _parser


def test_the_launchers_file_passes_rays_schema():
    config = prepare_config(yaml.safe_load((REPOSITORY / "cluster.yaml").read_text()))
    validate_config(config)
    types = config["available_node_types"]
    assert types.pop("head")["resources"] == {"CPU": 0}
    assert all(kind["min_workers"] == 0 for kind in types.values())
    assert "security_group" not in config["provider"]
    assert ray.__version__.rpartition(".")[0] in config["docker"]["image"]
    (install,) = config["worker_setup_commands"]  # so none of Ray's defaults
    extras = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    asked = install.partition("[")[2].partition("]")[0].split(",")
    assert set(asked) <= extras["optional-dependencies"].keys()


def test_the_rayjob_makes_sense_to_the_autoscaler_and_to_the_command():
    job = yaml.safe_load((REPOSITORY / "rayjob.yaml").read_text())["spec"]
    cluster = {"metadata": {"name": "a", "namespace": "b"}, "spec": job["rayClusterSpec"]}
    types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    options = _parser().parse_args(shlex.split(job["entrypoint"])[1:])
    for resource in options.trainer_resource:
        trainers = types["trainer"]["resources"][resource] * types["trainer"]["max_workers"]
        assert trainers == options.workers[1]
    assert not types["headgroup"]["resources"].get("CPU")
