"""The compiler. Its public interface is the `mbuild` command."""
