"""What a server logs about a GPU engine when it starts."""

from contextlib import closing

from mbuild_runtime.engine.runner import Runner
from support.gpu_models import SMALL


def test_the_description_names_the_gpu_and_its_executor(built, use_gpu, own_sku):
    use_gpu(own_sku)
    with closing(Runner(built("windows", own_sku)[2], **SMALL)) as runner:
        description = runner.describe()
        assert description.startswith('device=cuda:0 gpu="NVIDIA ')
        assert f" target={own_sku} executor=direct " in description
        assert f" kv_pages={runner.loop.stats.total_pages} " in description
