"""The hub's models that tests use. Each is held at one commit, since a branch may move."""

SMOLLM_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
COMMITS = {
    GRANITE: "0da7a48b0276d500ce5922fd2b33944091fc6c09",
    SMOLLM_135M: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    SMOLLM_360M: "a10cc1512eabd3dde888204e902eca88bddb4951",
    SMOLLM_1_7B: "31b70e2e869a7173562077fd711b654946d38674",
}


def at_its_commit(model):
    """Returns the flags that make `mbuild compile` read that commit."""
    return "--revision", COMMITS[model]
