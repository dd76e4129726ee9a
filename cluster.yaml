# An autoscaling cluster on AWS: run `ray up cluster.yaml` in this folder.
# It has never been run on a cloud. docs/clusters.md says what to edit.
cluster_name: ingest
max_workers: 24
idle_timeout_minutes: 3

# The launcher's own security group admits SSH, and the nodes to each other.
provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # one zone, since traffic between zones is billed
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: ingest
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  cpu_decode:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 32}
    node_config:
      InstanceType: c6a.8xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
  gpu_decode:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
  trainer:
    min_workers: 0
    max_workers: 4
    # `--trainer-resource trainer` keeps trainers off the spot GPUs.
    resources: {CPU: 48, GPU: 4, trainer: 4}
    node_config:
      InstanceType: g5.12xlarge
      BlockDeviceMappings: *disk

file_mounts:
  ~/ray-ingest: .
rsync_exclude: ["**/.git", "**/.venv", "**/build", "**/data", "**/runs"]
rsync_filter: [.gitignore]

# Ray's default commands would install a nightly Ray.
setup_commands:
  - pip install "$HOME/ray-ingest[torch,dali,medical,timm]"
head_setup_commands:
  - pip install boto3
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
