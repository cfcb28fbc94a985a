model: mistralai/Mixtral-8x7B-Instruct-v0.1
targets: [a100, h100]
tp: 2
serve:
  max_batch_tokens: 2048  # a step of prefill reads every expert, so long steps pay
