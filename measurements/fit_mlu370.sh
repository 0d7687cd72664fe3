#!/usr/bin/env bash
# Makes the preset mlu370-s4, and models/fit.json for compare.py. It takes about ten minutes.
set -euo pipefail
cd "$(dirname "$0")"
python architectures.py
# The card has six clusters, and the logs show that it keeps to 69 W. They have no bfloat16, which
# is taken to cost as much as float16. docs/fitting.md explains the other values that are set here.
# It has no MLU-Link. The keys that are free get first guesses.
lite-mlu fit mlu370.csv --chip mlu370 --json models/fit.json -o ../mlu_sim/chip/presets/mlu370-s4.toml \
    --set clusters=6 --set power.limit_watts=69 \
    --set interconnect.bytes_per_second=13.7e9 --set interconnect.cards_per_server=0 \
    --set compiler.whole_items=true --set matrix.overlap=false --set matrix.packs_groups=false \
    --set dram.efficiency=0.5 \
    --free barrier_cycles,sram.bytes_per_cycle,vector.bytes_per_cycle \
    --set barrier_cycles=2000 --set sram.bytes_per_cycle=46 --set vector.bytes_per_cycle=50 \
    --free power.board_watts,energy.sram_byte,energy.mac.int8,energy.mac.float32 \
    --free energy.mac.float16+energy.mac.bfloat16 --set energy.mac.float16=3.9 --set energy.mac.bfloat16=3.9 \
    --set energy.sram_byte=12 --set energy.mac.int8=0.6 --set energy.mac.float32=12
