#!/usr/bin/env bash
# Two replicas behind vllm-router, at http://127.0.0.1:8000/v1. Ctrl-C stops all three.
# Usage: [PORT=8000] examples/replicas.sh [MODEL [FLAGS...]]. It takes four ports in a row.
set -euo pipefail
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
port=${PORT:-8000}
threads=$(( ($(nproc) + 1) / 2 ))  # the workers share this machine
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

for offset in 1 2; do
    hloserve serve --model="$model" --port=$((port + offset)) --threads="$threads" "${@:2}" &
done
vllm-router --host 127.0.0.1 --port "$port" --prometheus-port $((port + 3)) --log-level warning \
    --worker-startup-check-interval 1 --policy cache_aware \
    --worker-urls "http://127.0.0.1:$((port + 1))" "http://127.0.0.1:$((port + 2))" &
wait -n
