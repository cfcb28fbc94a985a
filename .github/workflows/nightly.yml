# Needs a runner of version 2.327.1 or later, with eight H200s, and with vLLM and SGLang on its PATH.
name: Nightly benchmark

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      new_baseline:
        description: Make this run the baseline, to keep a speedup or accept a slowdown
        type: boolean

permissions:
  contents: read

concurrency: nightly

jobs:
  bench:
    runs-on: [self-hosted, linux, h200x8]
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v7
      # Each run that passes saves the baselines again, with any that it has added.
      - uses: actions/cache@v6
        with:
          path: build/baselines
          key: baselines-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: baselines-
      - run: rm -rf build/baselines
        if: inputs.new_baseline
      - run: make nightly
        env:
          RECIPE: devstral-2-123b
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: results
          path: bench-results/
