model: mistralai/Devstral-Small-2-24B-Instruct-2512
targets: [a100, l40s, rtx5090, h100, h200, b200]
serve:
  speculate: ngram  # an edit repeats most of its file
  max_batch_tokens: 2048
