"""Usage: prebuilt.py [RECIPE FOLDER]

Builds each target of RECIPE with --no-weights, and writes archives and checksums to FOLDER.
With no arguments, it lists the recipes as JSON.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path


def build(path: Path, output: Path) -> None:
    from mbuild.compiler.compile import compile_checkpoint
    from mbuild.config.recipe import read_recipe
    from mbuild_runtime.format.manifest import file_sha256

    recipe = read_recipe(path)
    for target in recipe.build.targets or ():
        name = f"{path.stem}-{target}"
        with tempfile.TemporaryDirectory() as work:
            compile_checkpoint(
                replace(recipe.build, targets=(target,), weights=False), Path(work, name)
            )
            archive = Path(shutil.make_archive(str(output.resolve() / name), "gztar", work, name))
        Path(f"{archive}.sha256").write_text(f"{file_sha256(archive)}  {archive.name}\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        build(*map(Path, sys.argv[1:]))
    else:
        print(json.dumps(sorted(path.stem for path in Path("recipes").glob("*.yaml"))))
