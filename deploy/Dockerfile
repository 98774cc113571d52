# From the repository's root:
#   docker build -f deploy/Dockerfile -t bathyal:cpu .
#   docker build -f deploy/Dockerfile -t bathyal:cuda --build-arg DEVICE=cuda .
# DEVICE=cuda installs torch's CUDA 13 build, for NVIDIA driver 580 and compute capability 7.5 or
# later. For an older driver or GPU (a V100), use DEVICE=cu126. The host needs only the driver.
ARG BASE=python:3.14-slim-trixie
FROM ${BASE}

# libgomp1: without it numba's threading layer aborts when two threads call a parallel kernel.
# openssh-client, rsync: the head of a `ray up` cluster sets up its workers with them.
# wget: KubeRay's probes call it.
RUN apt-get update \
 && apt-get install -y --no-install-recommends libgomp1 openssh-client rsync wget \
 && rm -rf /var/lib/apt/lists/*

# Dependencies get their own layer, which a source change does not invalidate.
# The autoscaler of `ray up` needs boto3 on AWS.
ARG DEVICE=cpu
WORKDIR /src
COPY constraints.txt pyproject.toml ./
RUN pip install --no-cache-dir --constraint constraints.txt uv \
 && if [ "$DEVICE" != cuda ]; then export UV_TORCH_BACKEND="$DEVICE"; fi \
 && uv pip install --system --no-cache --compile-bytecode --constraint constraints.txt \
      --requirement pyproject.toml --extra cluster --extra gcs --extra s3 boto3
COPY . .
RUN pip install --no-cache-dir --no-deps . && rm -r /src/*

# `ray up` bind-mounts the token, with mode 600, in ~/.ray. So USER_ID must be the ssh user's, and
# the directory must exist, or Docker creates it as root.
ARG USER_ID=1000
RUN useradd --create-home --uid "$USER_ID" bathyal \
 && install -d -m 700 -o bathyal -g bathyal /home/bathyal/.ray
USER $USER_ID
WORKDIR /home/bathyal

# `ray up` reads HOME from the image's configuration, and assumes /root without it.
ENV HOME=/home/bathyal
# /tmp is writable even in a pod with a read-only root file system, since Ray needs it too.
ENV NUMBA_CACHE_DIR=/tmp/numba-cache
# `docker run --runtime=nvidia`, which `ray up` uses, exposes no GPU without these.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver in /usr/local/nvidia.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENV RAY_USAGE_STATS_ENABLED=0
CMD ["bathyal", "--help"]
