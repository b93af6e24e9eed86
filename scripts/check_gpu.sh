#!/usr/bin/env bash
# The GPU tests and the GPU benchmark, in ten minutes at most. Neither needs a network.
cd "$(dirname "$0")/.." || exit 1
status=0
timeout 180 python -m pytest -q modeling_tests/gpu modeling_tests/model/test_reference.py \
    modeling_tests/generation/test_generate.py -k 'gpu_path or cuda or offloaded_cache' || status=1
timeout 410 python -m scripts.benchmark_gpu || status=1
exit $status
