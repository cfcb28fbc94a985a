model: mistralai/Mistral-Large-3-675B-Instruct-2512
targets: [h200, b200]
tp: 8
serve:
  served_model_name: mistral-large-3
  max_batch_tokens: 4096
