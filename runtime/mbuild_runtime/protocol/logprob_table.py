"""A compact store for a reply's log-probabilities."""

from array import array
from collections.abc import Mapping, Sequence
from typing import overload

Row = dict[int, float]


class LogprobTable(Sequence[Row]):
    """Reads like a list of dicts, but takes 12 bytes for each entry instead of about 100."""

    def __init__(self) -> None:
        self._tokens, self._values, self._offsets = array("i"), array("d"), array("q", [0])

    def append(self, row: Mapping[int, float] | None) -> None:
        """None, which a prompt's first token has, is read back as an empty row."""
        if row:
            self._tokens.extend(row)
            self._values.extend(row.values())
        self._offsets.append(len(self._tokens))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...

    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        entries = slice(self._offsets[position], self._offsets[position + 1])
        return dict(zip(self._tokens[entries], self._values[entries], strict=True))
