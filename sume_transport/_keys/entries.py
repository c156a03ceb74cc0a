"""What a call can put in the writer's queue. The writer fills in the answer, and sets `done`."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from .._io import Wakeup
from ..journals import Record, State
from .lifecycle import Cause


@dataclass(slots=True, eq=False, kw_only=True)
class Entry:
    done: Wakeup = field(default_factory=Wakeup)
    problem: str | None = None  # why the journal failed it
    races_lost: int = 0


@dataclass(slots=True, eq=False, kw_only=True)
class Question(Entry):
    """Worth answering only while its caller waits. If the journal fails, it is dropped."""

    withdrawn: bool = False


@dataclass(slots=True, eq=False, kw_only=True)
class News(Entry):
    """Something that has happened. If the journal fails, it is kept and written later."""


@dataclass(slots=True, eq=False)
class Claim(Question):
    """Asks for a key to send. `record` stays None while another call is sending the named one."""

    caller: str
    draft: Record  # the new key, should there be none to take
    by_name: bool = False  # the draft's id is a name, which every such call shares
    takes_over: bool = True  # an identical request's open key will do
    continues: str | None = None  # the id of a record that this caller wrote last
    resumes: bool = False  # and so will its left one
    numbered: bool = False  # a new record gets this request's lowest unused number as its key
    usual_numbers: Iterable[int] = ()  # or the first of these that is unused

    record: Record | None = None
    previous: Record | None = None  # what the claim replaced
    previous_state: State | None = None
    passed_over: Record | None = None  # an open or left key that it would not take


@dataclass(slots=True, eq=False)
class Lookup(Question):
    """Asks for notes by their ids."""

    note_ids: Collection[str] = ()
    notes: dict[str, Record] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Series(Question):
    """Asks for the notes whose ids are a prefix and a number from zero up, with few gaps."""

    prefix: str
    values: Mapping[int, str] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Listing(Question):
    """Asks for every record that has not expired, with its state."""

    records: list[tuple[Record, State]] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Report(News):
    """An event, for the record of a claim, of a job, or with an id."""

    cause: Cause
    claim: Claim | None = None
    job_id: str | None = None
    record_id: str | None = None
    only_if_ours: bool = False  # it is about a record that this process owns, or about none

    record: Record | None = None  # as it was found


@dataclass(slots=True, eq=False)
class Note(News):
    """A small fact that is kept in the journal beside the keys."""

    id: str
    value: str
    lifetime: float
    first_wins: bool = False
    copies: str | None = None  # the id of a note whose value it takes, if there is one
    on_written: Callable[[str], object] | None = None  # gets the value, on the writer's thread

    written: bool = False
    standing: str | None = None  # the value that the journal holds afterwards
