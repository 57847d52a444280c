#!/usr/bin/env bash
# A prefill and a decode worker behind vllm-router, at http://127.0.0.1:8000/v1. Ctrl-C stops them.
# Usage: [PORT=8000] examples/prefill_decode.sh [MODEL [FLAGS...]]. It takes four ports in a row.
set -euo pipefail
port=${PORT:-8000}
HLOSERVE_KV_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export HLOSERVE_KV_SECRET
serve=(hloserve serve --model="${1:-HuggingFaceTB/SmolLM2-135M-Instruct}")
serve+=(--threads=$(( ($(nproc) + 1) / 2 )) "${@:2}")  # the workers share this machine
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

"${serve[@]}" --port=$((port + 1)) --role=prefill --kv_address=127.0.0.1:0 &
"${serve[@]}" --port=$((port + 2)) --role=decode &
vllm-router --host 127.0.0.1 --port "$port" --prometheus-port $((port + 3)) --log-level warning \
    --worker-startup-check-interval 1 --vllm-pd-disaggregation \
    --prefill "http://127.0.0.1:$((port + 1))" --decode "http://127.0.0.1:$((port + 2))" &
wait -n
