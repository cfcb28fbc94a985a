model: mistralai/Ministral-3-3B-Instruct-2512
targets: [cpu, a100, l40s, rtx4090, rtx5090, h100, h200, b200]
