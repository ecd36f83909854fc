#!/usr/bin/env bash
# A router, prefillers and decoders in one job, on nodes of eight H200s. deploy/README.md has the details.
#
#   SHUNTER_API_KEY=... sbatch --nodes=N serve.sbatch qwen3-235b|deepseek-v3 MODEL efa|verbs [PREFILL_NODES]
#
#SBATCH --job-name=shunter
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --gpus-per-node=8
#SBATCH --signal=B:TERM@330
set -euo pipefail

readonly router_port=8000 first_replica_port=8100 first_master_port=29501
readonly drain_seconds=300 most_starts=5

fail() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

(($# == 3 || $# == 4)) || fail "the arguments are: qwen3-235b|deepseek-v3 MODEL efa|verbs [PREFILL_NODES]"
preset=$1 model=$2 transport=$3 prefill_nodes=${4:-1}
case $preset in
  qwen3-235b)
    both=(--served-model-name=Qwen3-235B-A22B-FP8 --max-model-len=40960)
    prefiller_gpus=("0,1,2,3" "4,5,6,7") tensor_parallel_size=4 nodes_a_decoder=1
    ;;
  deepseek-v3)
    both=(--served-model-name=DeepSeek-V3 --max-model-len=163840 '--speculative-config={"method":"mtp"}')
    prefiller_gpus=("0,1,2,3,4,5,6,7") tensor_parallel_size=8 nodes_a_decoder=2
    ;;
  *) fail "the preset must be qwen3-235b or deepseek-v3, but is '$preset'" ;;
esac
[[ $transport == efa || $transport == verbs ]] || fail "the transport must be efa or verbs, but is '$transport'"
[[ $prefill_nodes =~ ^[1-9][0-9]*$ ]] || fail "PREFILL_NODES must be a number from 1, but is '$prefill_nodes'"
[[ ${SHUNTER_API_KEY:-} ]] || fail "set SHUNTER_API_KEY, because every user of the cluster can reach the router"
[[ ${SLURM_JOB_NODELIST:-} ]] || fail "this is not a Slurm job; submit it with sbatch"

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
decode_nodes=$((${#nodes[@]} - prefill_nodes))
((decode_nodes > 0 && decode_nodes % nodes_a_decoder == 0)) ||
  fail "of ${#nodes[@]} nodes, prefill leaves $decode_nodes, but each decoder needs $nodes_a_decoder"

# The router gives it to replicas, and a replica's nodes prove it to each other, along with their srun's step.
SHUNTER_CLUSTER_SECRET=${SHUNTER_CLUSTER_SECRET:-$(head -c 32 /dev/urandom | base64)}
export SHUNTER_CLUSTER_SECRET

# run_replica ROLE SLOT GPUS "NODE..." FLAG... starts it again when it fails. SLOT tells apart those of one node.
run_replica() {
  local role=$1 slot=$2 gpus=$3 hosts start
  read -ra hosts <<<"$4"
  for ((start = 1; start <= most_starts; start++)); do
    srun --nodes="${#hosts[@]}" --ntasks="${#hosts[@]}" --ntasks-per-node=1 --nodelist="${4// /,}" \
      --overlap --cpu-bind=none --kill-on-bad-exit=1 --mpi=none --export=ALL --propagate=NONE \
      --output="shunter-$SLURM_JOB_ID-$role-${hosts[0]}-$slot.log" --open-mode=append \
      env -u SHUNTER_API_KEY CUDA_VISIBLE_DEVICES="$gpus" \
      shunter serve "$model" --role="$role" --device=cuda --transport="$transport" --host=0.0.0.0 \
      --port=$((first_replica_port + slot)) --master-port=$((first_master_port + slot)) "${both[@]}" "${@:5}" ||
      echo "The $role replica on ${hosts[*]} exited with $?" >&2
    sleep 10
  done
  fail "the $role replica on ${hosts[*]} ended $most_starts times"
}

replicas=()
for node in "${nodes[@]:0:prefill_nodes}"; do
  for slot in "${!prefiller_gpus[@]}"; do
    run_replica prefill "$slot" "${prefiller_gpus[slot]}" "$node" --tensor-parallel-size="$tensor_parallel_size" &
    replicas+=("--prefill=http://$node:$((first_replica_port + slot))")
  done
done
for ((first = prefill_nodes; first < ${#nodes[@]}; first += nodes_a_decoder)); do
  run_replica decode 0 0,1,2,3,4,5,6,7 "${nodes[*]:first:nodes_a_decoder}" \
    --data-parallel-size=$((8 * nodes_a_decoder)) --max-num-seqs=64 &
  replicas+=("--decode=http://${nodes[first]}:$first_replica_port")
done

shunter route --host=0.0.0.0 --port="$router_port" --shutdown-timeout="$drain_seconds" "${replicas[@]}" &
router=$!
echo "The API will be at http://${SLURMD_NODENAME:-${nodes[0]}}:$router_port/v1"

# The replicas outlive the router's drain. Slurm ends them when this script exits.
drain() {
  kill "$router" 2>/dev/null && wait "$router"
}
trap 'drain; exit' TERM
wait -n || true
drain || true
fail "the router or a replica has stopped for good"
