# Small 4 on eight consumer GPUs. Each of them holds the whole latent cache.
model: mistralai/Mistral-Small-4-119B-2603
targets: [rtx5090]
tp: 8
serve:
  served_model_name: mistral-small-4
  max_batch_tokens: 4096
