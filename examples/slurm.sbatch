#!/bin/bash
# Starts Ray on a Slurm allocation and trains on all of it. It has not been run under Slurm; see docs/clusters.md.
#
#   sbatch --nodes=4 examples/slurm.sbatch dpo output_dir=/shared/runs/dpo data.train.data_path=/shared/pairs.jsonl
#
# Submit it with the environment activated. Submitted again or requeued, it resumes.
#SBATCH --job-name=nemo-rl-lite
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit only the driver gets SIGTERM, so the workers are still there to save.
#SBATCH --signal=B:TERM@600
set -euo pipefail

export RAY_USAGE_STATS_ENABLED=0
# So that a node that falls silent is given up within 20 s.
export RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=3000 RAY_health_check_failure_threshold=5

# This script runs on the first node, which becomes Ray's head.
head=$SLURMD_NODENAME
address=$head:6379
start() { srun --overlap --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=0 "$@" --block & }

start --nodes=1 --nodelist="$head" ray start --head --port=6379 --include-dashboard=false
others=$((SLURM_JOB_NUM_NODES - 1))
((others == 0)) || start --nodes="$others" --exclude="$head" ray start --address="$address"

for _ in $(seq 60); do
  ready=$(timeout 30 python -c 'import ray, sys; ray.init(sys.argv[1]); print(len(ray.nodes()))' "$address" 2>/dev/null) || true
  [[ $ready == "$SLURM_JOB_NUM_NODES" ]] && break
  sleep 5
done

exec nemo-rl-lite "$@" cluster.address="$address" cluster.num_nodes="$SLURM_JOB_NUM_NODES"
