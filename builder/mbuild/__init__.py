"""The compiler. Its public interface is the `mbuild` command and the function `mbuild.compile`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mbuild.api import compile
else:

    def __getattr__(name: str) -> object:
        # The command imports this package before it can handle Ctrl-C, so nothing loads until used.
        if name != "compile":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from mbuild.api import compile

        return compile


__all__ = ["compile"]
