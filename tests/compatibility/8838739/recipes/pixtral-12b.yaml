model: mistralai/Pixtral-12B-2409
targets: [a100, l40s, rtx5090, h100, h200, b200]
