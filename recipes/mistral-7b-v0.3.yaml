model: mistralai/Mistral-7B-Instruct-v0.3
targets: [cpu, a100, l40s, rtx4090, rtx5090, h100, h200, b200]
serve:
  max_model_len: 32768 # its params.json states no limit
