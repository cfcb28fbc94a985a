"""Pixtral Large's tower has heads of 88, where the image tiles were chosen for 64."""

from mbuild.targets.cubins import compile_cubins
from mbuild_plugins.gpu.launchers import images
from mbuild_plugins.gpu.launchers.call import OpCall, TargetConfig, Tensor
from mbuild_plugins.gpu.skus import SKUS
from support import sass

HEADS, DIM, SKU = 16, 88, SKUS["l40s"]


def test_its_attention_fits_in_the_smallest_shared_memory(tmp_path):
    widths = {"qkv": 3 * HEADS * DIM, "rotary": DIM, "out": HEADS * DIM}
    tensors = {name: Tensor.named(name, "BF16", 1024, width) for name, width in widths.items()}
    call = OpCall(TargetConfig(SKU, "BF16", 1), tensors, {"heads": HEADS})
    kernels = [tactic.launches[-1].kernel for tactic in images.attention(call)]
    for kernel in compile_cubins(kernels, SKU.architecture, tmp_path):
        assert sass.resources(tmp_path / f"{kernel.key}.cubin")["STACK"] == 0
