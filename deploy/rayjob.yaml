# Needs the KubeRay operator, 1.5.1 or later (for authOptions). Push the images of
# deploy/Dockerfile to a registry, and set the image names and the bucket. Then:
#   kubectl create secret generic bathyal-storage \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f deploy/rayjob.yaml
#   kubectl logs -f job/bathyal
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: bathyal
spec:
  entrypoint: >-
    bathyal train atari --address auto --out s3://my-bucket/pong --steps 50000000 --actors 32
    --set learner.device=cuda --set replay.shards=4
    --set cluster.reliable_nodes=tier=reliable --set cluster.room_seconds=1800
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "120"
  backoffLimit: 5 # each retry gets a new cluster, and resumes from the bucket
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    # KubeRay submits the job only when all desired pods are ready. So the spot groups start at 0
    # replicas, and the autoscaler adds pods for the pending actors.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2

    # The driver runs here. It alone reads and writes the bucket.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          containers:
            - name: ray
              image: my-registry/bathyal:cpu
              # Otherwise a pod that is scheduled on a GPU node advertises GPUs it did not request.
              env: &no-gpus
                - { name: NVIDIA_VISIBLE_DEVICES, value: void }
              envFrom:
                - secretRef:
                    name: bathyal-storage
              resources:
                requests: { cpu: "2", memory: 8Gi }
                limits: { cpu: "2", memory: 8Gi }

    workerGroupSpecs:
      # The learner and the replay shards. Without a toleration, it stays off the spot nodes.
      # It starts with the cluster, because the driver checks replay's size against its memory.
      - groupName: learner
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        labels:
          tier: reliable
        rayStartParams: {}
        template:
          metadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          spec:
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray
                image: my-registry/bathyal:cuda
                resources:
                  requests: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "1" }
                  limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "1" }

      # Actors, one per CPU. Two pod sizes, so that a shortage of one instance type affects half.
      # Set the selector and the taint to your spot nodes'. This selector is EKS's; GKE's is
      # cloud.google.com/gke-spot: "true".
      - groupName: actors-small
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            nodeSelector: { eks.amazonaws.com/capacityType: SPOT }
            tolerations:
              - { key: spot, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray
                image: my-registry/bathyal:cpu
                env: *no-gpus
                resources:
                  requests: { cpu: "4", memory: 6Gi }
                  limits: { cpu: "4", memory: 6Gi }
      - groupName: actors-large
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            nodeSelector: { eks.amazonaws.com/capacityType: SPOT }
            tolerations:
              - { key: spot, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray
                image: my-registry/bathyal:cpu
                env: *no-gpus
                resources:
                  requests: { cpu: "8", memory: 12Gi }
                  limits: { cpu: "8", memory: 12Gi }
