# MMMU, against `mbuild serve recipes/small-3.1.yaml`:
#
#   OPENAI_API_BASE=http://127.0.0.1:8000/v1 OPENAI_API_KEY=none python -m lmms_eval \
#     --model openai_compatible --model_args model_version=mistral-small-3.1 \
#     --tasks mmmu_val --batch_size 1 --output_path mmmu
#
# SGLang has published 0.522 on that validation set. This command has not been run: mbuild has no figure.
model: mistralai/Mistral-Small-3.1-24B-Instruct-2503
targets: [a100, h100, h200, b200]
serve:
  served_model_name: mistral-small-3.1
  max_batch_tokens: 2048
