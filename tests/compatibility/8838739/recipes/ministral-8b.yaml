model: mistralai/Ministral-8B-Instruct-2410
targets: [a100, l40s, rtx4090, rtx5090, h100, h200, b200]
