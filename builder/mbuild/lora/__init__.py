"""LoRA adapters, which are merged into a checkpoint's weights while those stream."""
