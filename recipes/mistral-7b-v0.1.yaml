model: mistralai/Mistral-7B-Instruct-v0.1
targets: [cpu, a100, l40s, rtx4090, rtx5090, h100, h200, b200]
