# A KubeRay job on two nodes of eight GPUs. It fits KubeRay 1.7's schema, but has not run; see docs/clusters.md.
#
#   kubectl apply -f examples/kuberay.yaml
#
# It needs an image with nemo-rl-lite and ray[default], and a ReadWriteMany claim named "shared".
# KubeRay replaces a lost worker pod, and the run waits for it. A lost head is a new attempt, which resumes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: nemo-rl-lite
spec:
  entrypoint: >-
    nemo-rl-lite dpo
    output_dir=/shared/runs/dpo
    data.train.data_path=/shared/pairs.jsonl
    cluster.num_nodes=2
    cluster.gpus_per_node=8
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0" # the image's; KubeRay needs it to turn authentication on
    authOptions: { mode: token } # KubeRay makes a secret, and gives it to every pod and to the job's submitter
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # it runs the driver, and no worker
      template:
        spec:
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: { claimName: shared }
          containers:
            - name: ray-head
              image: &image your-registry/nemo-rl-lite
              env: &env
                - { name: HF_HOME, value: /shared/huggingface }
                - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
                # So that a node that falls silent is given up within 20 s.
                - { name: RAY_health_check_period_ms, value: "1000" }
                - { name: RAY_health_check_timeout_ms, value: "3000" }
                - { name: RAY_health_check_failure_threshold, value: "5" }
                # So that `ray job stop` leaves time to save.
                - { name: RAY_JOB_STOP_WAIT_TIME_S, value: "600" }
              volumeMounts: &mounts
                - { name: shared, mountPath: /shared }
              resources:
                limits: { cpu: "8", memory: 32Gi }
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            volumes: *volumes
            containers:
              - name: ray-worker
                image: *image
                env: *env
                volumeMounts: *mounts
                resources:
                  limits: { cpu: "64", memory: 512Gi, nvidia.com/gpu: "8" }
