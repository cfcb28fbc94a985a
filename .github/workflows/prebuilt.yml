name: Prebuilt engines

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-24.04
    outputs:
      recipes: ${{ steps.list.outputs.recipes }}
    steps:
      - uses: actions/checkout@v7
      - id: list
        run: echo "recipes=$(make -s recipes)" >> "$GITHUB_OUTPUT"

  build:
    needs: list
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        recipe: ${{ fromJSON(needs.list.outputs.recipes) }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make prebuilt
        env:
          RECIPE: ${{ matrix.recipe }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }} # some of Mistral's configs are gated
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.recipe }}
          path: dist/
          if-no-files-found: error
