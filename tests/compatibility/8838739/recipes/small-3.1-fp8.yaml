# small-3.1.yaml has the command for MMMU, which suits this server too.
model: RedHatAI/Mistral-Small-3.1-24B-Instruct-2503-FP8-dynamic
draft: alamios/Mistral-Small-3.1-DRAFT-0.5B
targets: [a100, l40s, rtx5090, h100, h200, b200]
serve:
  served_model_name: mistral-small-3.1
  speculate: draft
  max_batch_tokens: 2048
