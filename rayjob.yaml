# One training run on an autoscaling KubeRay cluster: `kubectl apply -f rayjob.yaml`.
# It needs KubeRay 1.5.1 or later, and has never been run on Kubernetes. docs/clusters.md says what to edit.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ingest-train
spec:
  entrypoint: >-
    ingest train s3://YOUR-BUCKET/imagenet --output s3://YOUR-BUCKET/runs/resnet50
    --model resnet50 --batch-size 128 --epochs 90 --trainers 4:16
    --trainer-resource GPU --trainer-resource trainer
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray does not start without a token, which KubeRay then makes
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 180
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        metadata: &ours {labels: {app: ingest-train}}
        spec:
          serviceAccountName: ingest  # which must have access to the bucket
          containers:
            - name: ray
              image: &cpu YOUR-REGISTRY/ingest:cpu  # from the Dockerfile
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: cpu-decode
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          metadata: *ours
          spec:
            serviceAccountName: ingest
            containers:
              - name: ray
                image: *cpu
                resources:
                  limits: {cpu: 30, memory: 56Gi}
      - groupName: gpu-decode
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata: *ours
          spec:
            serviceAccountName: ingest
            tolerations: &on_gpu [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: &gpu YOUR-REGISTRY/ingest:gpu
                resources:
                  limits: {cpu: 7, memory: 28Gi, nvidia.com/gpu: 1}
      - groupName: trainer
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {resources: '"{\"trainer\": 4}"'}
        template:
          metadata: *ours
          spec:
            serviceAccountName: ingest
            tolerations: *on_gpu
            containers:
              - name: ray
                image: *gpu
                resources:
                  limits: {cpu: 44, memory: 170Gi, nvidia.com/gpu: 4}
---
# The token does not guard the trainers' own ports, so only these may reach the pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ingest-train
spec:
  podSelector: &pods {matchLabels: {app: ingest-train}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: *pods}]
    - ports: [{port: 8265}]  # the Jobs API
      from:
        - podSelector: {matchLabels: {job-name: ingest-train}}  # the pod that submits the job
        - namespaceSelector: {}
          podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}
