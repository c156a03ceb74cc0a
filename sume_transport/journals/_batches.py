"""What every store does with a batch, whatever it keeps the records in."""

from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter

from ._protocol import Record, Swap


def record_id(swap: Swap) -> str:
    old, new = swap
    record = old or new
    if record is None:
        raise ValueError("A swap needs an old record or a new one.")
    return record.id


def written_at(swaps: Sequence[Swap]) -> float:
    """The time by the writer's clock, which is the one that set each `expires`."""
    return max((new.updated for _, new in swaps if new), default=0.0)


def oldest_of_each_owner(records: Iterable[Record], limit: int) -> list[Record]:
    oldest = []
    counts: Counter[str | None] = Counter()
    for record in sorted(records, key=attrgetter("created")):
        counts[record.owner] += 1
        if counts[record.owner] <= limit:
            oldest.append(record)
    return oldest
