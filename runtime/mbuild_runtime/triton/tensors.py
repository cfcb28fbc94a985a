"""The model's tensors and their types. Those of NVIDIA's own backends keep their meanings."""

OPTIONAL_OUTPUTS = {
    "finish_reason": "STRING",
    "cumulative_logprob": "FP32",
    "logprobs": "STRING",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
}
"""Each of these is sent only if the request sets the input `return_NAME`."""
OUTPUTS = {
    "text_output": "STRING",
    "tool_calls": "STRING",
    "reasoning_content": "STRING",
    "cum_log_probs": "FP32",
    "output_log_probs": "FP32",
} | OPTIONAL_OUTPUTS
LIST_INPUTS = {
    "stop_words": "STRING",
    "bad_words": "STRING",
    "embedding_bias_words": "STRING",
    "embedding_bias_weights": "FP32",
}
"""The lists of Triton's TensorRT-LLM backend. Its scalars arrive as request parameters."""
INPUTS = {
    **dict.fromkeys(["text_input", "messages", "tools", "tool_choice"], "STRING"),
    **dict.fromkeys(["image", "sampling_parameters"], "STRING"),
    **dict.fromkeys(["stream", "exclude_input_in_output"], "BOOL"),
    **{f"return_{name}": "BOOL" for name in OPTIONAL_OUTPUTS},
    **LIST_INPUTS,
}
DIMENSIONS = {name: [-1] for name in ("image", *LIST_INPUTS, *OUTPUTS)} | {
    "output_log_probs": [-1, -1]
}
"""The shape of each tensor that is not a single value."""
