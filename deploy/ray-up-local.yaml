# A cluster of your own machines, over ssh. Each needs rsync and `pip install ".[cluster]"`, with
# that environment activated in ~/.bashrc. Set the addresses, the user and the key, then:
#   ray up deploy/ray-up-local.yaml
#   ray dashboard deploy/ray-up-local.yaml    # forwards port 8265; leave it running
#   RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265 deploy/submit.sh atari --actors 32 \
#     --out /data/runs/pong --set cluster.reliable_nodes=tier=reliable
#   ray down deploy/ray-up-local.yaml
# `ray stop` ends all of the ssh user's Ray processes on a machine, including other runs'.
cluster_name: bathyal
auth_mode: token # `ray up` creates ~/.ray/auth_token if needed, and copies it to every node

provider:
  type: local
  head_ip: 192.0.2.1
  worker_ips: [192.0.2.2, 192.0.2.3]
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/bathyal # no passphrase: it is copied to the head, which starts the workers

head_start_ray_commands:
  - ray stop
  # Autoscaler v2 never starts a worker here: the local provider does not register the head with it.
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --labels=tier=reliable
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
