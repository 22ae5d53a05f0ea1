#!/bin/bash
# Starts Ray on a Slurm allocation and trains on all of it. See docs/clusters.md.
#
#   sbatch --nodes=4 examples/slurm.sbatch dpo output_dir=/shared/runs/dpo data.train.data_path=/shared/pairs.jsonl
#
# Submit it with the environment activated. At its time limit it saves and requeues itself, and then it resumes.
#SBATCH --job-name=nemo-rl-lite
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit only this script is signalled, so the workers are still there to save.
#SBATCH --signal=B:USR1@600
set -euo pipefail
algorithm=${1:?name an algorithm, such as dpo}
shift

# A token for this job alone. srun hands it to every node in the environment, so that it is in no file or command line.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0 PYTHONUNBUFFERED=1
# So that a node that falls silent is given up within 20 s.
export RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=3000 RAY_health_check_failure_threshold=5

start() { srun --overlap --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=0 "$@" --block & }

wait_for_nodes() {
  local count='import ray, sys; ray.init(sys.argv[1]); print(sum(node["Alive"] for node in ray.nodes()))'
  local deadline=$((SECONDS + 600))
  until [[ $(timeout 60 python -c "$count" "$address" 2>/dev/null | tail -n 1) == "$1" ]]; do
    ((SECONDS < deadline)) || { echo "error: Ray did not have $1 node(s) after 10 minutes" >&2; exit 1; }
    sleep 2
  done
}

# This script runs on the first node, which becomes Ray's head.
head=$SLURMD_NODENAME
address=$head:6379
start --nodes=1 --ntasks=1 --nodelist="$head" ray start --head --port=6379 --include-dashboard=false
wait_for_nodes 1
others=$((SLURM_JOB_NUM_NODES - 1))
((others == 0)) || start --nodes="$others" --ntasks="$others" --exclude="$head" ray start --address="$address"
wait_for_nodes "$SLURM_JOB_NUM_NODES"

# A requeued job keeps its id, so it finds this output_dir again unless the arguments or the config name another.
folder=("output_dir=outputs/slurm-$SLURM_JOB_ID")
nemo-rl-lite "$algorithm" "$@" --cfg job | grep -x 'output_dir: null' >/dev/null || folder=()
nemo-rl-lite "$algorithm" "$@" "${folder[@]}" cluster.address="$address" cluster.num_nodes="$SLURM_JOB_NUM_NODES" &
driver=$!

at_time_limit=false
trap 'at_time_limit=true; kill -TERM $driver' USR1
trap 'kill -TERM $driver' TERM
while kill -0 $driver 2>/dev/null; do wait $driver || true; done # a signal ends a wait early
status=0
wait $driver || status=$?
if $at_time_limit && ((status == 143)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
