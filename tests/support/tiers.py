"""Chooses the tests of `make test-quick`, and the order in which files run."""

# The files that take longest, longest first. They start first, so that both workers end together.
_LONG_FILES = (
    "gpu/test_gpu_check",
    "builder/test_gpu_targets",
    "gpu/test_executors",
    "runtime/test_ranks",
    "gpu/test_gpu_ranks",
    "end_to_end/test_parity",
    "end_to_end/test_install",
)
# The quick tier runs every test of a file that is not named here, so a new file is in it. Of these
# files, it runs only the tests whose names hold one of the given texts. What it leaves out
# compiles cubins, installs packages, needs real weights, or starts many processes.
_PARTLY_QUICK = {
    "builder/test_compile": ("stacked_projection", "standard_onnx", "only_an_engine"),
    "builder/test_compile_options": ("template", "defaults", "recipe"),
    "builder/test_engine_cache": ("a_mistake", "hosts_gpu", "new_weights"),
    "builder/test_extending": (),
    "builder/test_gpu_targets": (),
    "builder/test_lora": ("agrees_with_peft", "refused_by_name", "gguf"),
    "builder/test_more_models": ("v0.1", "gelu_in_its_tower"),
    "builder/test_python_compile": ("keywords", "bad_argument", "loads_no"),
    "builder/test_quantize": ("probe", "layouts", "formats", "fewer_bits"),
    "builder/test_quantized_checkpoints": ("params_json", "are_read", "refused", "each_name"),
    "builder/test_recipes": ("every_config", "a_bad_recipe", "editor", "every_option"),
    "builder/test_wide_image_heads": (),
    "chat/test_demo_model_tools": (),
    "chat/test_fill_in_the_middle": (),
    "chat/test_reasoning_effort": ("nearest", "template"),
    "chat/test_sentencepiece_engines": (),
    "chat/test_tagged_calls": (),
    "chat/test_tokenize_and_batches": (),
    "chat/test_tool_calls": ("one_call", "none_forbids", "cut_off", "sent_back"),
    "compatibility/test_old_files": ("same_output", "folder_alone", "gpu_target", "recipes"),
    "end_to_end/test_endings": (),
    "end_to_end/test_experts": ("transformers[mixtral",),
    "end_to_end/test_install": (),
    "end_to_end/test_parity": ("ministral-3-native", "each_kernel", "fp8_cache"),
    "end_to_end/test_published_formats": (),
    "end_to_end/test_smollm": (),
    "end_to_end/test_weight_formats": ("int4-asym", "one_export", "whole_groups"),
    "gpu/test_attention": ("ragged_step[h100", "speculative"),
    "gpu/test_checkpoint_variants": ("each_activation",),
    "gpu/test_description": (),
    "gpu/test_encoder": (),
    "gpu/test_executors": ("('windows'", "wrong_gpu", "known_by", "cannot_do", "bucket"),
    "gpu/test_expert_engines": (),
    "gpu/test_expert_kernels": ("once", "tie"),
    "gpu/test_gemm": ("h100-W8A8Gemm", "fp8_code", "panels"),
    "gpu/test_gpu_check": (),
    "gpu/test_gpu_ranks": (),
    "gpu/test_late_masks": (),
    "gpu/test_latent_attention": ("h100",),
    "gpu/test_prompt_logprobs": (),
    "gpu/test_quantized_engines": (),
    "gpu/test_quantized_kernels": ("exact", "embedding", "concat"),
    "gpu/test_sampler": ("penalties", "masks", "ties"),
    "gpu/test_tune": ("winner",),
    "grammar/test_fuzz": (),
    "grammar/test_isolation": (),
    "grammar/test_structured_output": ("regex", "choices", "lark", "refused", "matcher_error"),
    "images/test_limits": (),
    "images/test_parity": ("each_kernel", "70_by_30"),
    "images/test_serving": (),
    "runtime/test_ranks": ("does_not_divide",),
    "runtime/test_speculation": ("greedy_output", "ngram_finds", "refused", "loses_no_page"),
    "runtime/test_speculation_costs": ("timed", "context"),
    "runtime/test_windows": ("inspect",),
    "serving/test_bench": ("regression", "baseline"),
    "serving/test_block_images": (),
    "serving/test_faults": ("a_bad_chat", "a_bad_body", "unknown_route"),
    "serving/test_fim_and_tokenize": (),
    "serving/test_hangs": (),
    "serving/test_messages_api": (),
    "serving/test_operation": (),
    "serving/test_request_fields": (),
    "serving/test_responses_api": (),
    "serving/test_router": (),
    "serving/test_slow_clients": (),
    "serving/test_soak": (),
    "serving/test_triton": ("never_replaced",),
}


def _file(item):
    return f"{item.path.parent.name}/{item.path.stem}"


def is_quick(item):
    # Most processors emulate AVX-512 BF16, slowly. The parity tests still run those kernels.
    if "avx512_bf16" in item.name and item.path.stem != "test_parity":
        return False
    wanted = _PARTLY_QUICK.get(_file(item))
    return wanted is None or any(text in item.name for text in wanted)


def longest_first(item):
    return _LONG_FILES.index(_file(item)) if _file(item) in _LONG_FILES else len(_LONG_FILES)
