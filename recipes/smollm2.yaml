model: HuggingFaceTB/SmolLM2-135M-Instruct
revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
targets: [cpu, l40s]
serve:
  served_model_name: smollm2
bench:
  concurrency: [1, 4, 16]
  input_tokens: 128
  output_tokens: 64
  requests_per_stream: 2
  startup_timeout: 120
  peers:
    # Convert the same checkpoint to this file, in BF16, with llama.cpp's convert_hf_to_gguf.py.
    llama.cpp: >
      llama-server --model engines/smollm2.gguf --host 127.0.0.1 --port {port}
      --parallel 16 --ctx-size 8192
