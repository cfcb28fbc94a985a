model: mistralai/Mixtral-8x22B-Instruct-v0.1
targets: [a100, h100]
tp: 8
serve:
  max_batch_tokens: 2048
