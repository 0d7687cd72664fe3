#!/usr/bin/env bash
# Makes the presets a100, h100 and h200. It takes about seven minutes.
set -euo pipefail
cd "$(dirname "$0")"
presets=../mlu_sim/chip/presets
mkdir -p models

# Every second row of an A100 is fitted and every third of an H100, in which all sizes occur.
# compare_servers.py predicts the others.
for name in products attention_steps all_reduce serving; do
    awk -F, 'NR == 1 || ($1 == "A100" ? NR % 2 == 0 : NR % 3 == 2)' servers/$name.csv |
        grep -Ev ',(fp8|int)' > models/$name.csv
done

for card in a100 h100; do
    lite-mlu fit models/{products,attention_steps,all_reduce}.csv --card $card \
        --chip servers/$card.toml -o models/$card.toml --json models/$card.json \
        --free launch_cycles,barrier_cycles,dram.efficiency \
        --free interconnect.bytes_per_second,interconnect.latency_seconds
done

lite-mlu fit models/serving.csv --chip models/h100.toml -o models/engine.toml --json models/engine.json \
    --free engine.efficiency,engine.request_seconds \
    --set engine.efficiency=0.88 --set engine.request_seconds=7e-5

for card in h100 a100; do
    { grep -v '^engine' models/$card.toml; grep '^engine' models/engine.toml; } > $presets/$card.toml
done
# An H200 is the same chip with other DRAM.
sed -E -e 's/^(dram.bytes_per_second =).*/\1 4800e9/' -e 's/^(dram.capacity_bytes =).*/\1 151_397_597_184/' \
    -e 's/^(stands_for =).*/\1 "The fitted h100 with the DRAM of an H200. No H200 was measured."/' \
    $presets/h100.toml > $presets/h200.toml
