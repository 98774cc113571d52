# A cluster on AWS: a GPU head for the driver, learner and shards, and spot instances for actors.
# Push the images of deploy/Dockerfile to a registry, and set the image names, region and ImageIds.
# Then, with AWS credentials and `pip install ".[cluster]" boto3`:
#   ray up deploy/ray-up.yaml
#   ray dashboard deploy/ray-up.yaml    # forwards port 8265; leave it running in another terminal
#   RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265 deploy/submit.sh atari --actors 32 \
#     --out s3://my-bucket/pong --set learner.device=cuda --set replay.shards=4 \
#     --set cluster.reliable_nodes=tier=reliable --set cluster.room_seconds=1800
#   ray down deploy/ray-up.yaml
# The IAM role that Ray creates for the head can access S3. Workers get no role.
cluster_name: bathyal
auth_mode: token # `ray up` creates ~/.ray/auth_token if needed, and copies it to every node
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu # its user ID must be the image's USER_ID, 1000 by default

docker:
  head_image: my-registry/bathyal:cuda
  worker_image: my-registry/bathyal:cpu
  container_name: bathyal
  run_options: ["--ulimit nofile=65536:65536"]
initialization_commands: [] # run on every host before the pull: `docker login` goes here

head_node_type: learner
available_node_types:
  learner:
    resources: {}
    node_config:
      InstanceType: g5.2xlarge
      # Needs Docker, the NVIDIA Container Toolkit and a driver for the image's CUDA version.
      # Ray's default is an Ubuntu 18.04 AMI.
      ImageId: ami-my-gpu-image
      BlockDeviceMappings:
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 150 } }
  actors: # launched while actors are pending, and replaced after preemption
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: c6a.2xlarge
      ImageId: ami-my-docker-image # needs Docker
      InstanceMarketOptions: { MarketType: spot }
      BlockDeviceMappings:
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 150 } }

setup_commands: [] # Ray's defaults would install packages that the images already have
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  # Autoscaler v1, with which `make drill-ray-up` tests these commands (see ray-up-local.yaml).
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --labels=tier=reliable
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
