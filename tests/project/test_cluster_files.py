"""The cloud configurations, as far as they can be checked without a cloud."""

import re
import secrets
import shlex
import tomllib

import boto3
import botocore.session
import pytest
import requests
import yaml
from botocore.validate import validate_parameters
from moto import mock_aws
from moto.ec2.models.instance_types import INSTANCE_TYPES
from ray.autoscaler._private.aws import config as aws
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

from jobs.cli import _parser
from tests.support import namespaces
from tests.support.buckets import LOGIN
from tests.support.processes import BIN, REPOSITORY, run, started


def text(name):
    return (REPOSITORY / name).read_text()


@pytest.fixture(scope="module")
def launcher():
    config = prepare_config(yaml.safe_load(text("cluster.yaml")))
    validate_config(config)
    return config


def test_only_gpu_nodes_get_the_gpu_image_and_its_packages(launcher):
    resolved = AutoscalingConfig(launcher, skip_content_hash=True)
    for name, kind in launcher["available_node_types"].items():
        has_gpu = "GPU" in kind["resources"]
        assert resolved.get_docker_config(name)["image"].endswith("-gpu" if has_gpu else "-cpu")
        commands = " ".join(resolved.get_worker_setup_commands(name))
        assert ("cuda13" in commands) == has_gpu and "gcc" in commands and "nightly" not in commands
        assert kind["node_config"]["ImageId"] and not kind.get("min_workers")
    assert launcher["available_node_types"]["head"]["resources"] == {"CPU": 0}


def test_the_launcher_keeps_our_firewall_and_the_disks_are_encrypted(launcher, monkeypatch):
    for name, value in {**LOGIN, "AWS_DEFAULT_REGION": launcher["provider"]["region"]}.items():
        monkeypatch.setenv(name, value)
    given = {"Bucket": "data", "SshFrom": "203.0.113.7/32"}
    with mock_aws():
        (stacks := boto3.client("cloudformation")).create_stack(
            StackName="ingest",
            TemplateBody=text("cluster-roles.yaml"),
            Parameters=[{"ParameterKey": k, "ParameterValue": v} for k, v in given.items()],
        )
        group = stacks.describe_stacks()["Stacks"][0]["Outputs"][0]["OutputValue"]
        filled = yaml.safe_load(text("cluster.yaml").replace("YOUR-SECURITY-GROUP", group))
        config = aws._configure_security_group(aws._configure_subnet(prepare_config(filled)))
        (found,) = boto3.client("ec2").describe_security_groups(GroupIds=[group])["SecurityGroups"]
    rules = found["IpPermissions"]
    outside = [(rule["ToPort"], one["CidrIp"]) for rule in rules for one in rule["IpRanges"]]
    assert outside == [(22, given["SshFrom"])]
    assert [one["GroupId"] for rule in rules for one in rule["UserIdGroupPairs"]] == [group]
    for kind in config["available_node_types"].values():
        assert kind["node_config"]["SecurityGroupIds"] == [group]
        assert all(disk["Ebs"]["Encrypted"] for disk in kind["node_config"]["BlockDeviceMappings"])


def test_every_node_may_read_the_bucket_and_the_head_may_pass_the_workers_role(launcher):
    parts = yaml.safe_load(text("cluster-roles.yaml"))["Resources"]
    parts = {name: part["Properties"] for name, part in parts.items()}
    profiles = {
        p["InstanceProfileName"]: p["Roles"][0]["Ref"] for p in parts.values() if "Roles" in p
    }
    roles = {
        name: profiles[kind["node_config"]["IamInstanceProfile"]["Name"]]
        for name, kind in launcher["available_node_types"].items()
    }

    def allowed(role):
        policies = [parts[arn["Ref"]] for arn in parts[role]["ManagedPolicyArns"]]
        policies += parts[role].get("Policies", [])
        rules = [rule for policy in policies for rule in policy["PolicyDocument"]["Statement"]]
        return {action: rule for rule in rules for action in rule["Action"]}

    head = allowed(roles.pop("head"))
    assert (
        launcher["cluster_name"]
        in head["ec2:TerminateInstances"]["Condition"]["StringEquals"].values()
    )
    for role in roles.values():
        assert {"s3:GetObject", "s3:ListBucket"} <= allowed(role).keys() & head.keys()
        assert head["iam:PassRole"]["Resource"] == {"Fn::GetAtt": [role, "Arn"]}


def test_the_nodes_are_valid_requests_to_ec2(launcher):
    ec2 = botocore.session.get_session().get_service_model("ec2")
    for kind in launcher["available_node_types"].values():
        request = {**kind["node_config"], "MinCount": 1, "MaxCount": 1}
        validate_parameters(request, ec2.operation_model("RunInstances").input_shape)
        machine = INSTANCE_TYPES[request["InstanceType"]]
        gpus = sum(gpu["Count"] for gpu in machine.get("GpuInfo", {}).get("Gpus", []))
        assert kind["resources"]["CPU"] in (0, machine["VCpuInfo"]["DefaultVCpus"])
        assert kind["resources"].get("GPU", 0) == gpus


@pytest.mark.slow
def test_the_roles_fit_cloudformations_schema():
    assert not run(BIN / "cfn-lint", REPOSITORY / "cluster-roles.yaml").stdout.strip()


def test_nodes_and_images_get_the_package_and_nothing_else(launcher):
    project = tomllib.loads(text("pyproject.toml"))
    needed = {"pyproject.toml", "hatch_build.py", project["project"]["readme"]}
    needed |= {*project["project"]["license-files"]}
    needed |= {*project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]}
    assert [*launcher["file_mounts"].values()] == re.findall(
        r"--outdir (\S+)", text("cluster.yaml")
    )
    assert {*re.findall(r"^!(.*)", text(".dockerignore"), re.MULTILINE)} == needed
    files = text("cluster.yaml") + text("Dockerfile") + text("rayjob.yaml")
    extras = ",".join(re.findall(r"(?:tar\.gz\)\[|EXTRAS=)([\w,]+)", files)).split(",")
    assert {*extras} <= project["project"]["optional-dependencies"].keys()
    assert len({*re.findall(r'(?:ray:|RAY=|rayVersion: ")(2[\d.]+)', files)}) == 1


def test_the_rayjob_makes_sense_to_the_autoscaler_and_to_the_command():
    job, policy = (part["spec"] for part in yaml.safe_load_all(text("rayjob.yaml")))
    cluster = {"metadata": {"name": "a", "namespace": "b"}, "spec": job["rayClusterSpec"]}
    types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    options = _parser().parse_args(shlex.split(job["entrypoint"])[1:])
    for resource in options.trainer_resource:
        trainers = types["trainer"]["resources"][resource] * types["trainer"]["max_workers"]
        assert trainers == options.trainers[1]
    assert not types["headgroup"]["resources"].get("CPU")
    for group in [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]:
        assert group["template"]["metadata"]["labels"] == policy["podSelector"]["matchLabels"]
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        device = "gpu" if "nvidia.com/gpu" in container["resources"]["limits"] else "cpu"
        assert container["image"].endswith(f"/ingest:{device}") and pod["serviceAccountName"]
        assert f"docker build -t ingest:{device} " in text("Dockerfile")


@pytest.mark.slow
def test_the_rayjobs_head_starts_with_what_kuberay_gives_it(no_ray, tmp_path, monkeypatch):
    cluster = next(yaml.safe_load_all(text("rayjob.yaml")))["spec"]["rayClusterSpec"]
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    # A pod's home has no token. This file keeps Ray from asking which cloud it is on.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    pod, token = {**namespaces.ENVIRONMENT, "HOME": str(tmp_path)}, secrets.token_hex()
    if cluster.get("authOptions", {}).get("mode") == "token":
        pod |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    flags = [f"--{k}={v}" for k, v in cluster["headGroupSpec"]["rayStartParams"].items()]
    flags += [f"--{name}={namespaces.HEAD}" for name in ("node-ip-address", "dashboard-host")]
    command = [*namespaces.START, "--head", "--no-monitor", *flags]
    with namespaces.network(), started(*command, **pod, PYTHONUNBUFFERED="1") as head:
        assert any("Ray runtime started" in line for line in head.stdout), head.stderr.read()
        url, session = f"http://{namespaces.HEAD}:8265/api/jobs/", requests.Session()
        session.trust_env = False
        assert session.get(url).status_code == 401
        assert session.get(url, headers={"Authorization": f"Bearer {token}"}).json() == []
