model: mistralai/Codestral-22B-v0.1
targets: [a100, h100, h200, b200]
serve:
  max_model_len: 32768 # its params.json states no limit
