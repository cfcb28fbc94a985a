"""The model's tensors and their types. Those of Triton's vLLM backend keep their meanings."""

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
} | OPTIONAL_OUTPUTS
INPUTS = {
    **dict.fromkeys(["text_input", "messages", "tools", "tool_choice"], "STRING"),
    **dict.fromkeys(["image", "sampling_parameters"], "STRING"),
    **dict.fromkeys(["stream", "exclude_input_in_output"], "BOOL"),
    **{f"return_{name}": "BOOL" for name in OPTIONAL_OUTPUTS},
}
