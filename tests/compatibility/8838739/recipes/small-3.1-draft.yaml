# The draft alone. small-3.1-fp8.yaml uses it to speculate.
model: alamios/Mistral-Small-3.1-DRAFT-0.5B
targets: [cpu, a100, l40s, rtx4090, rtx5090, h100, h200, b200]
