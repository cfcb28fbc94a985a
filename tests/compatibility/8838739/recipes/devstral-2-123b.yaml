model: mistralai/Devstral-2-123B-Instruct-2512
targets: [h200]
tp: 8
serve:
  served_model_name: devstral-2
  max_batch_tokens: 4096
bench:
  concurrency: [1, 4, 16, 64]
  input_tokens: 4096
  output_tokens: 512
  startup_timeout: 3600
  peers:
    vLLM: >
      vllm serve {model} --served-model-name {name} --host 127.0.0.1 --port {port}
      --tensor-parallel-size 8 --enable-auto-tool-choice --tool-call-parser mistral
    SGLang: >
      sglang serve --model-path {model} --served-model-name {name} --host 127.0.0.1 --port {port}
      --tp-size 8 --tool-call-parser mistral
