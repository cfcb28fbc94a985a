"""Reads the keys of a mixture of experts, in either layout."""

from dataclasses import replace

from mbuild.checkpoints.fields import Fields
from mbuild_plugins import panels
from mbuild_runtime.format.spec import DecoderSpec, ExpertsSpec

_MAX_EXPERTS = 1024


def with_native_experts(spec: DecoderSpec, fields: Fields) -> DecoderSpec:
    if not fields.get("moe") or (moe := fields.block("moe")) is None:
        return spec
    for key in ("route_every_n", "num_expert_groups", "num_expert_groups_per_tok"):
        moe.choice(key, 1)
    moe.choice("renorm_strategy", "WEIGHTS")
    moe.choice("use_load_balancing_bias", False)
    moe.ignore("expert_parallel", "expert_model_parallel")  # they describe training
    size = moe.count("expert_hidden_dim", spec.mlp_size)
    experts = ExpertsSpec(
        count=moe.count("num_experts"),
        chosen=moe.count("num_experts_per_tok"),
        size=size,
        shared_size=size * moe.count("num_shared_experts", 0, minimum=0),
        routed_scale=moe.number("routed_scale", 1),
    )
    dense_layers = moe.count("first_k_dense_replace", 0, minimum=0)
    moe.finish()
    size_key = "moe.expert_hidden_dim" if moe.states("expert_hidden_dim") else "hidden_dim"
    _check_counts(experts, moe, "num_experts")
    _check_sizes(spec, fields, "activation", {"dim": spec.hidden_size, size_key: size})
    return _with_experts(spec, experts, dense_layers)


def with_mixtral_experts(spec: DecoderSpec, text: Fields) -> DecoderSpec:
    count_key = "num_experts" if text.states("num_experts") else "num_local_experts"
    experts = ExpertsSpec(
        count=text.count(count_key, 8),
        chosen=text.count("num_experts_per_tok", 2),
        size=spec.mlp_size,
    )
    text.ignore("num_local_experts")
    return _with_hf_experts(spec, experts, text, count_key, "intermediate_size", dense_layers=0)


def with_mistral4_experts(spec: DecoderSpec, text: Fields) -> DecoderSpec:
    count_key = "num_local_experts" if text.states("num_local_experts") else "n_routed_experts"
    size = text.count("moe_intermediate_size", 2048)
    experts = ExpertsSpec(
        count=text.count(count_key, 128),
        chosen=text.count("num_experts_per_tok", 4),
        size=size,
        shared_size=size * text.count("n_shared_experts", 1, minimum=0),
        routed_scale=text.number("routed_scaling_factor", 1),
    )
    text.ignore("n_routed_experts")
    dense_layers = text.count("first_k_dense_replace", 0, minimum=0)
    return _with_hf_experts(spec, experts, text, count_key, "moe_intermediate_size", dense_layers)


def _with_hf_experts(
    spec: DecoderSpec,
    experts: ExpertsSpec,
    text: Fields,
    count_key: str,
    size_key: str,
    dense_layers: int,
) -> DecoderSpec:
    for key in ("moe_layer_freq", "n_group", "topk_group"):
        text.choice(key, 1)
    text.choice("norm_topk_prob", True)
    text.choice("scoring_func", "softmax")
    text.choice("topk_method", "greedy")
    text.ignore("output_router_logits", "router_aux_loss_coef", "router_jitter_noise")
    _check_counts(experts, text, count_key)
    sizes = {"hidden_size": spec.hidden_size, size_key: experts.size}
    _check_sizes(spec, text, "hidden_act", sizes)
    return _with_experts(spec, experts, dense_layers)


def _check_counts(experts: ExpertsSpec, fields: Fields, count_key: str) -> None:
    if experts.count > _MAX_EXPERTS:
        fields.fail(count_key, f"is {experts.count}, and mbuild builds at most {_MAX_EXPERTS}")
    if experts.chosen > experts.count:
        fields.fail("num_experts_per_tok", f"is {experts.chosen}, of only {experts.count} experts")


def _check_sizes(
    spec: DecoderSpec, fields: Fields, activation_key: str, sizes: dict[str, int]
) -> None:
    if spec.activation != "silu":
        fields.fail(activation_key, f"is {spec.activation}, and experts are implemented for silu")
    for key, size in sizes.items():
        if size % panels.WIDTH:
            fields.fail(
                key, f"is {size}, and the experts' kernels take multiples of {panels.WIDTH}"
            )


def _with_experts(spec: DecoderSpec, experts: ExpertsSpec, dense_layers: int) -> DecoderSpec:
    if not (sparse := [layer.with_experts(experts) for layer in spec.layers[dense_layers:]]):
        return spec
    return replace(spec, experts=experts, layers=(*spec.layers[:dense_layers], *sparse))
