# An autoscaling cluster on AWS, with the roles of cluster-roles.yaml. In this folder, run:
#   python -m build --sdist --outdir build/cluster && ray up cluster.yaml
# It has never been run on a cloud. docs/clusters.md says what to edit.
cluster_name: ingest
max_workers: 24
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # one zone, since traffic between zones is billed
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: ingest
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: ingest-head}
      # From cluster-roles.yaml. The launcher's own group would open SSH to the whole internet.
      SecurityGroupIds: &firewall [YOUR-SECURITY-GROUP]
      # The region's newest image with Docker and NVIDIA's driver. Ray's default has CUDA 11.
      ImageId: &machine resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  cpu_decode:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 32}
    node_config:
      InstanceType: c6a.8xlarge
      IamInstanceProfile: &worker {Name: ingest-worker}
      SecurityGroupIds: *firewall
      ImageId: *machine
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
  gpu_decode:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    docker: &gpu_image {worker_image: "rayproject/ray:2.61.0-py311-gpu"}
    worker_setup_commands: &gpu_setup
      - &tools sudo apt-get update && sudo apt-get install -y gcc libc6-dev libjpeg-turbo-progs
      - pip install "$(echo ~/package/*.tar.gz)[cuda13,timm,masks,medical,s3]"
    node_config:
      InstanceType: g6.2xlarge
      IamInstanceProfile: *worker
      SecurityGroupIds: *firewall
      ImageId: *machine
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
  trainer:
    min_workers: 0
    max_workers: 4
    # `--trainer-resource trainer` keeps trainers off the spot GPUs.
    resources: {CPU: 48, GPU: 4, trainer: 4}
    docker: *gpu_image
    worker_setup_commands: *gpu_setup
    node_config:
      InstanceType: g5.12xlarge
      IamInstanceProfile: *worker
      SecurityGroupIds: *firewall
      ImageId: *machine
      BlockDeviceMappings: *disk

# The package alone. Ray reads every file below a mount to hash it, even one that is excluded.
file_mounts:
  ~/package: build/cluster

# Ray's default commands would install a nightly Ray. A GPU node has its own instead of these.
setup_commands:
  - *tools
  - pip install --index-url https://download.pytorch.org/whl/cpu torch torchvision
  - pip install "$(echo ~/package/*.tar.gz)[timm,masks,medical,s3]"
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
  - RAY_idle_worker_killing_time_threshold_ms=60000 RAY_free_objects_batch_size=1 ray start --address=$RAY_HEAD_IP:6379
