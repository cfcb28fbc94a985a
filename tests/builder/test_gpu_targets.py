"""Full-size GPU builds, with no GPU: what is in their launches, cubins and plans."""

import functools
import re
import struct
import tomllib
from collections import Counter
from functools import partial
from importlib.metadata import version
from pathlib import Path

import onnx
import pytest

import gpu_waves
from gpu_check import experts
from gpu_check.formats import FORMATS, LAYERS, launches_for
from mbuild.targets.cubins import compile_cubins
from mbuild.targets.fit import working_bytes
from mbuild_plugins.gpu.launch import Arena
from mbuild_plugins.gpu.launchers.call import TargetConfig
from mbuild_plugins.gpu.skus import SKUS
from mbuild_runtime import MbuildError
from mbuild_runtime.executors.gpu.buckets import LARGEST, Bucket
from mbuild_runtime.executors.gpu.direct import place_activations
from mbuild_runtime.executors.gpu.encoder import ImageLayout
from mbuild_runtime.executors.gpu.executor import RESERVE_BYTES
from mbuild_runtime.executors.gpu.function import parameter_formats
from mbuild_runtime.executors.gpu.sampler import sampling_scratch
from mbuild_runtime.executors.gpu.step_inputs import StepLayout
from mbuild_runtime.format.launches import StoredLaunches
from mbuild_runtime.format.manifest import Manifest
from mbuild_runtime.format.program import Program
from support import sass
from support.cli import invoke, mbuild
from support.miniature import CONFIGS, FAMILIES

BF16_INSTRUCTIONS = {80: "HMMA", 86: "HMMA", 89: "HMMA", 90: "HG?MMA", 100: "HMMA", 120: "HMMA"}
FP8_INSTRUCTIONS = {89: "QMMA", 90: "QGMMA", 100: "UTCQMMA", 120: "QMMA"}
HELD = ("h100", "a100", "l40s")
"""The targets whose waves and hot loops are held to limits."""
BUILDS = {
    "small-3.1-fp8": (HELD, []),
    "ministral-8b": (HELD, ["--kv-dtype", "fp8"]),
    "ministral-3": (("b200", "rtx5090", "a10"), []),
}


def format_launches(formats, sku):
    """The other layers' kernels have the same main loops as these."""
    return launches_for(sku, formats, {"gate_up": LAYERS["gate_up"]})


def expert_launches(mixtures, latents, cache, sku, largest=LARGEST):
    return experts.launches_for(TargetConfig(sku, cache, 36), mixtures, latents, largest)


MIXTURES, LATENTS = experts.MIXTURES.values(), experts.LATENTS.values()
# Each entry has a SKU, and a function that returns some layers' launches for it.
LAYER_BUILDS = {
    "int4": ("l40s", partial(format_launches, ["int4_g32_u8_asym"])),
    # A latent of 512 needs the most shared memory, and this SKU has the least.
    "large 3 decoding": (
        "l40s",
        partial(
            expert_launches,
            [experts.MIXTURES["Large 3 at tp 8"]],
            [experts.LATENTS["Large 3 at tp 8"]],
            "BF16",
            largest=Bucket(1, 1),
        ),
    ),
}
for _sku in (*HELD, "a10", "b200", "rtx5090"):
    LAYER_BUILDS |= {
        # The last format has the most scales and zero points, and so needs the most shared memory.
        f"every format on {_sku}": (
            _sku,
            partial(format_launches, [*FORMATS, "int8_g16_f32_asym"]),
        ),
        f"every mixture on {_sku}": (_sku, partial(expert_launches, MIXTURES, [], "BF16")),
        f"every latent on {_sku}": (_sku, partial(expert_launches, [], LATENTS, "BF16")),
        f"every FP8 latent on {_sku}": (_sku, partial(expert_launches, [], LATENTS, "F8_E4M3")),
    }
resources, hot_loop = functools.cache(sass.resources), functools.cache(sass.hot_loop)


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    @functools.cache
    def build(family):
        folder, (targets, flags) = tmp_path_factory.mktemp(family), BUILDS[family]
        flags = [*flags, *(word for target in targets for word in ("--target", target))]
        done = mbuild("compile", CONFIGS / FAMILIES[family], "-o", folder, "--no-weights", *flags)
        return folder, done.stderr

    return build


def each_target(folder):
    for name in Manifest.read(folder).targets:
        yield SKUS[name], (files := folder / "targets" / name), StoredLaunches.read(files)


def kernels_of_layers(build, folder):
    name, launches = LAYER_BUILDS[build]
    sku = SKUS[name]
    for kernel, cubin in compile_cubins(launches(sku).kernels(), sku.architecture, folder).items():
        yield kernel, sku, cubin, folder / f"{kernel.key}.cubin"


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.clients] * name.startswith("every"))
        for name in ("models", *LAYER_BUILDS)
    ],
)
def kernels(request, builds, tmp_path_factory):
    """Every different one, with its architecture, its facts and its cubin's path."""
    if (build := request.param) in LAYER_BUILDS:
        return list(kernels_of_layers(build, tmp_path_factory.mktemp("layers")))
    found = {}
    for family in BUILDS:
        for sku, files, launches in each_target(builds(family)[0]):
            on_disk = {path.stem for path in files.glob("*.cubin")}
            assert on_disk == {kernel.key for kernel in launches.kernels()}
            for kernel, cubin in launches.cubins.items():
                found[sku.name, kernel] = kernel, sku, cubin, files / f"{kernel.key}.cubin"
    return list(found.values())


def is_matrix_kernel(kernel):
    return re.search(r"gemm\.gemm|attend_", kernel.function)


@pytest.mark.parametrize("family", BUILDS)
def test_targets_get_a_plan_where_one_can_be_built(builds, family):
    folder, said = builds(family)
    for target, entry in Manifest.read(folder).targets.items():
        planned = target in ("a100", "a10", "l40s", "rtx5090")
        plans = {path.stem for path in (folder / "targets" / target).glob("*.plan")}
        assert plans == {path.stem for path in folder.glob("*.onnx") if planned}
        assert bool(entry["plan"]) == planned
        assert (f"{target} has cubins for the direct executor, and no" in said) != planned


@pytest.mark.parametrize("family", ["small-3.1-fp8", "ministral-8b"])
def test_only_paged_attention_and_fp8_gemms_are_plugins(builds, family):
    folder, _ = builds(family)
    for graph, layers in Manifest.read(folder).targets["l40s"]["plan"]["layers"].items():
        ops = Counter(node.op_type for node in onnx.load(folder / f"{graph}.onnx").graph.node)
        plugins = {op: ops[op] for op in ("PagedWindowAttention", "Fp8Gemm") if ops[op]}
        assert {k[7:]: n for k, n in layers.items() if k.startswith("plugin ")} == plugins
        assert bool(plugins) == (graph == "decoder")
        assert layers["MATRIX_MULTIPLY"] == ops["Bf16Gemm"] > 0
        assert layers.get("ATTENTION_OUTPUT", 0) == ops["ImageAttention"]
        # What each plugin will be made from when the plan is loaded.
        plan = (folder / f"targets/l40s/{graph}.plan").read_bytes()
        assert len(re.findall(rb'{"op": [ -~]*?"workspace": \d+}', plan)) >= sum(plugins.values())


@pytest.mark.parametrize("family", ["small-3.1-fp8", "ministral-8b"])
def test_no_launch_with_enough_work_uses_under_70_percent_of_its_waves(builds, family):
    for sku, _, launches in each_target(builds(family)[0]):
        rows = [
            row for row in gpu_waves.table(launches, sku.multiprocessors) if row.has_enough_work
        ]
        assert [row for row in rows if row.use < 0.7] == [], sku.name
        steps = {
            "1 x 4 speculative rows at 131072",
            "1 decode beside 15 of 500 at 131072",
            "1 rows",
        }
        assert steps <= {row.step for row in rows}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.clients] * (name != "rtx4090")) for name in SKUS]
)
def test_no_format_uses_under_70_percent_of_its_waves(name):
    launches = launches_for(SKUS[name], FORMATS)
    rows = gpu_waves.table(launches, SKUS[name].multiprocessors)
    assert min(row.use for row in rows if row.has_enough_work) >= 0.7


@pytest.mark.parametrize(
    "name",
    [
        "h200",
        *(pytest.param(n, marks=pytest.mark.clients) for n in ("a100", "l40s", "rtx5090", "b200")),
    ],
)
def test_experts_and_latent_attention_use_70_percent_of_their_waves(name):
    launches = expert_launches(MIXTURES, LATENTS, "BF16", SKUS[name])
    rows = [r for r in gpu_waves.table(launches, SKUS[name].multiprocessors) if r.has_enough_work]
    assert [row for row in rows if row.use < 0.7] == []
    assert {row.op for row in rows} == set(launches.ops)


def test_a_decode_step_takes_at_most_ten_launches_a_layer(builds):
    for _, files, launches in each_target(builds("small-3.1-fp8")[0]):
        ops = [each.op for each in Program.read(files).instructions]
        first, second, *_ = (i for i, op in enumerate(ops) if op.startswith("PagedWindowAttention"))
        for batch in (2**n for n in range(11)):
            count = 0
            for name, next_adds_splits in launches.graphs["decoder"][first:second]:
                op = launches.ops[name]
                tactics = op.tactics[op.shape(batch, batch)]
                count += max(len(t.launches) - (next_adds_splits and t.splits > 1) for t in tactics)
            assert count <= 10


def test_the_fit_estimate_covers_what_an_engine_allocates(builds):
    folder, _ = builds("small-3.1-fp8")
    spec = Manifest.read(folder).spec
    steps = {
        "decoder": StepLayout(Arena(), Bucket.largest(512, 256), 1, 1),
        "encoder": ImageLayout(0, spec.vision),
    }
    for _, files, launches in each_target(folder):
        sampling_scratch(arena := Arena(), 256, spec.vocab_size)
        for graph, step in steps.items():
            place_activations(arena, Program.read(files, graph), launches, graph, step)
        assert 2**30 < arena.used < working_bytes(spec) - RESERVE_BYTES - 2**29


def test_launch_arguments_match_the_ptx(kernels):
    sizes = {"u32": 4, "f32": 4, "u64": 8}
    for kernel, sku, cubin, path in kernels:
        ptx = path.with_suffix(".ptx").read_text()
        entry = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
        theirs = re.findall(r"\.param \.(\w+)", entry)
        ours = [(struct.calcsize(each), each == "f") for each in parameter_formats(kernel)]
        assert [(sizes[kind], kind == "f32") for kind in theirs] == ours, path
        assert f".reqntid {cubin.threads}" in ptx
        assert f".target sm_{sku.architecture.sm}" in ptx
        assert ("griddepcontrol.wait" in ptx) == kernel.overlaps


def test_no_hot_kernel_spills_and_an_sm_holds_the_blocks_that_were_planned(kernels):
    # Sine and cosine keep a table on the stack, and few requests ask for log-probabilities.
    may_use_the_stack = ("rowwise.rotary_table", "images.grid_rotary_table", "sampling.report")
    for kernel, sku, cubin, path in kernels:
        used = resources(path)
        assert kernel.function in may_use_the_stack or used["STACK"] == used["LOCAL"] == 0, kernel
        by_memory = sku.architecture.shared_kib * 1024 // (cubin.shared_bytes + 1024)
        by_registers = 2**16 // (cubin.threads * -(-used["REG"] // 8) * 8)
        assert min(by_memory, by_registers) == kernel.blocks_per_sm or not is_matrix_kernel(kernel)


def test_matrix_kernels_use_tensor_cores(kernels):
    seen = set()
    for kernel, sku, _, path in kernels:
        w8a8, sm = "x_scale" in dict(kernel.parameters), sku.architecture.sm
        if is_matrix_kernel(kernel):
            ptx = path.with_suffix(".ptx").read_text()
            assert re.search(r"mma\S*\.e4m3|kind::f8" if w8a8 else "mma", ptx)
            # Disassembly is slow, so one of each kind shows what that PTX becomes.
            if (kind := (sm, w8a8, kernel.function)) not in seen:
                instruction = (FP8_INSTRUCTIONS if w8a8 else BF16_INSTRUCTIONS)[sm]
                assert re.search(instruction, " ".join(hot_loop(path))), path
                seen.add(kind)
    if len({sm for sm, *_ in seen}) > 1:  # as in the whole models
        assert all((sm, sm >= 89, "gemm.gemm") in seen for sm in BF16_INSTRUCTIONS)


def instruction_budget(kernel, loop):
    """For one thread and one iteration. Converting FP8 one value at a time would exceed it."""
    facts, types, threads = dict(kernel.constants), dict(kernel.parameters), 32 * kernel.warps
    multiplies, loads = loop.count("MMA"), loop.count("LDGSTS")
    if kernel.function == "gemm.gemm":
        converted = facts["BLOCK_OUTPUTS"] * facts["BLOCK_INPUTS"] * (types["x"] != types["weight"])
        converted *= 1 if facts["BLOCK_ROWS"] == 16 else 2  # then two warps share each weight
        return 70 + 1.5 * multiplies + 5 * loads + 3 * converted / threads
    if kernel.function == "quantized_gemm.gemm":
        if "x_scale" in types:  # each group's sums are scaled
            values = facts["BLOCK_OUTPUTS"] * facts["BLOCK_ROWS"]
        else:
            each = 4 if facts["CODES"] == "fp8" or facts["GROUP"] == 16 else 3.25
            values = each * facts["BLOCK_OUTPUTS"] * facts["BLOCK_INPUTS"]
        return 70 + 2 * multiplies + 5 * loads + values / threads
    scores = facts["BLOCK_QUERIES"] * facts["BLOCK_KEYS"] / threads
    # Without wgmma, the warps of each 16 queries convert the keys and values for themselves.
    conversions = 1 if "GMMA" in loop else min(facts["BLOCK_QUERIES"] // 16, kernel.warps)
    cached = 2 * facts["BLOCK_KEYS"] * facts["DIM"] * conversions / threads
    each = {"u8": 4.5, "fp8e4nv": 2.25}.get(facts.get("CACHE"), 0)
    if not facts.get("ROTARY"):
        return 260 + 3 * multiplies + 11 * scores + each * cached
    # Latent attention has more sums to rescale, and more channels to load. Where a large latent
    # leaves a tile no more keys than queries, every warp converts every key.
    sums = facts["BLOCK_QUERIES"] * facts["DIM"] / threads
    if "GMMA" not in loop and facts["BLOCK_KEYS"] <= facts["BLOCK_QUERIES"]:
        cached = max(cached, facts["BLOCK_KEYS"] * (facts["KEY_DIM"] / 32 + facts["DIM"] / threads))
    return 260 + 3 * multiplies + 11 * scores + each * cached + sums + 5 * loads


def test_hot_loops_keep_loads_in_flight_within_their_budgets(kernels):
    for kernel, sku, _, path in kernels:
        # The encoder's first GEMM reads unaligned pixels, once an image.
        if (
            sku.name not in HELD
            or not is_matrix_kernel(kernel)
            or ("x", "*fp32:16") in kernel.parameters
        ):
            continue
        loop = hot_loop(path)
        text, context = "\n".join(loop), f"{sku.name} {kernel}"
        assert "LDGSTS" in text, context
        if dict(kernel.constants).get("ROTARY"):  # the latents too, and not only the rotary keys
            assert not re.search(r"\bLDG\b", text), context
        assert not re.search(r"^DEPBAR.LE SB0, 0x0", text, re.MULTILINE), context
        # Attention waits for its scores, and before it converts an FP8 cache's next values into
        # shared memory. Any other full wait for wgmma was injected by ptxas.
        waits = ("attend" in kernel.function) + (("CACHE", "fp8e4nv") in kernel.constants)
        waits += bool(dict(kernel.constants).get("ROTARY"))  # whose scores take two products
        if kernel.function == "quantized_gemm.gemm":
            # W8A8 waits for a group's sums to scale them. Otherwise weights stay in registers.
            waits = "x_scale" in dict(kernel.parameters)
            assert waits or not re.search(r"\b(STS|SHFL)", text), context
            assert not re.search(r"\bLDG\b", text), context  # scales are prefetched too
        assert text.count("WARPGROUP.DEPBAR.LE gsb0, 0x0") <= waits, context
        assert len(loop) <= instruction_budget(kernel, text), context


def test_the_gpu_extra_pins_the_torch_and_triton_that_the_tests_run():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    torch_series = ".".join(version("torch").split(".")[:2])
    pins = {f"torch=={torch_series}.*", f"triton=={version('triton')}"}
    assert pins <= set(project["optional-dependencies"]["gpu"])


@pytest.mark.parametrize(
    ("model", "tp", "token_bytes"),
    [
        ("Mistral-Small-4-119B-2603", 1, 36 * 320 * 2),
        ("Mistral-Large-3-675B-Instruct-2512", 8, 61 * 576 * 2),
    ],
)
def test_the_context_that_fits_is_that_of_a_latent_cache(model, tp, token_bytes):
    """Every rank caches the whole latent and rotary key of each layer."""
    shown = mbuild("inspect", CONFIGS / model, "--target", "h200", "--tp", tp).stdout
    weights = re.findall(r"(?:parameters in|each with) ([\d.]+) GiB", shown)[-1]
    fits = re.search(r"([\d,]+) x ([\d,]+) tokens of context in the ([\d.]+) GiB", shown)
    sequences, tokens, usable = (float(each.replace(",", "")) for each in fits.groups())
    room = (usable - float(weights)) * 2**30 / token_bytes
    assert 0.98 * sequences * tokens < room < 1.02 * (sequences + 1) * tokens
    assert f"KV cache    {131072 * token_bytes / 2**30:.1f} GiB" in shown


def test_the_123b_builds_for_eight_gpus(tmp_path):
    config = CONFIGS / FAMILIES["devstral-2"]
    said = mbuild("compile", config, "-o", tmp_path, "--no-weights", "--target", "h200", "--tp", 8)
    assert "warning" not in said.stderr
    program = Program.read(tmp_path / "targets/h200")
    assert sum(instruction.op == "AllReduce" for instruction in program.instructions) == 2 * 88
    assert program.weights["layers.0.qkv.weight"].shape == ((12 + 2) * 128, 12288)
    assert program.weights["layers.0.down.weight"].shape == (12288, 3584)
    assert program.weights["head.weight.shard"].shape == (131072 // 8, 12288)
    shown = mbuild("inspect", tmp_path).stdout
    assert "8, each with 20.2 GiB of weights" in shown
    assert re.search(r"\d+ x 262,144 tokens of context in the 135.3 GiB that each h200", shown)


@pytest.mark.parametrize(
    ("family", "target", "advice"),
    [
        ("small-3.1", "rtx5090", "With --quantize fp8 the weights are 23.2 GiB, which fits"),
        ("devstral-small-2", "rtx4090", "With --quantize int4 the weights are"),
        ("devstral-2", "h100", "It would fit on 2 of them (--tp 2)"),
    ],
)
def test_a_model_that_cannot_fit_gets_a_warning(family, target, advice, tmp_path, monkeypatch):
    def stop(*_, **__):
        raise MbuildError("the warning comes first, so the build need not go on")

    monkeypatch.setattr("mbuild.targets.gpu.specialize", stop)
    config = CONFIGS / FAMILIES[family]
    said = invoke(
        "compile", config, "-o", tmp_path, "--no-weights", "--text-only", "--target", target
    ).stderr
    assert f"warning: this model will not fit one {target}: its weights are" in said
    assert advice in said
    assert "the weights alone do not fit" in mbuild("inspect", config, "--target", target).stdout
    assert "tokens of context" in mbuild("inspect", config, "--target", "b200").stdout
