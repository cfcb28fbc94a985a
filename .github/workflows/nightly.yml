# Needs a runner with eight H200s, and with vLLM and SGLang on its PATH.
name: Nightly benchmark

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  bench:
    runs-on: [self-hosted, linux, h200x8]
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
      # The baseline is the last run that passed. A run that fails saves none.
      - uses: actions/cache@v4
        with:
          path: bench-results/results.json
          key: nightly-${{ github.run_id }}
          restore-keys: nightly-
      - run: make nightly
        env:
          RECIPE: devstral-2-123b
          BASELINE: ${{ hashFiles('bench-results/results.json') && 'bench-results/results.json' || '' }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results
          path: bench-results/
