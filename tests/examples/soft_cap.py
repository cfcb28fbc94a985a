"""An example of a new op: cap * tanh(x / cap), which bounds an activation smoothly."""

from mbuild_plugins.schema import Schema

SOFT_CAP = Schema(
    "SoftCap", ("x",), attributes={"cap": float}, reference=lambda x, cap: (x / cap).tanh() * cap
)
