model: mistralai/Ministral-3-8B-Instruct-2512
targets: [a100, l40s, rtx4090, rtx5090, h100, h200, b200]
