"""The plugin ops and weight formats, with their torch references and GPU kernels."""
