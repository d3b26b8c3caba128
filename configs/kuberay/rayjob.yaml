# Trains configs/gpt-gpu.yaml on a Ray cluster that grows to two 4-GPU pods and goes with the job.
# Put in your image (see the Dockerfile beside this file) and your bucket, then:
#   kubectl apply -f configs/kuberay/rayjob.yaml
# docs/clusters.md has the changes for a TPU slice.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: xla-orch-gpt
spec:
  entrypoint: >-
    xla-orch run /app/configs/gpt-gpu.yaml
    results_dir=gs://BUCKET/runs/gpt cluster.cache_dir=gs://BUCKET/cache
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # The head runs the driver alone.
      template:
        spec:
          containers:
            - name: head
              image: REGISTRY/xla-orch
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 3  # One to spare, in case the preflight drops a node.
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: REGISTRY/xla-orch
                resources:
                  limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}
