# Devstral Small 2 on one 24 GiB card. `mbuild inspect` shows how much context fits beside it.
model: mistralai/Devstral-Small-2-24B-Instruct-2512
quantize: int4
kv_dtype: fp8  # which doubles that context
targets: [rtx4090]
serve:
  speculate: ngram  # an edit repeats most of its file
  max_num_seqs: 16
