"""Most miniatures share their modules, and an export takes a second, so each is done once."""

from mbuild.graph import trace


def remember_exports():
    export, known = trace._export, {}

    def remembered(module, *rest):
        settings = [
            (name, type(each), {k: v for k, v in vars(each).items() if not k.startswith("_")})
            for name, each in module.named_modules()
        ]
        # A meta tensor prints as its shape and type.
        key = repr((settings, list(module.named_buffers()), rest))
        if key not in known:
            known[key] = export(module, *rest)
        return known[key]

    trace._export = remembered
