model: mistralai/Mistral-Medium-3.5-128B
targets: [h100, h200]
tp: 8
