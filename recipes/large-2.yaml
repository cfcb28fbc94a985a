model: mistralai/Mistral-Large-Instruct-2411
targets: [h100, h200, b200]
tp: 8
