model: mistralai/Mistral-Small-4-119B-2603
targets: [h200, b200]
serve:
  served_model_name: mistral-small-4
  max_batch_tokens: 4096  # a step of prefill reads every expert, so long steps pay
