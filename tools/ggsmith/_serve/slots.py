"""Which job gets which slot, and what it need not compute there."""

from collections.abc import Callable
from dataclasses import dataclass, field

from .._generate.context import Context
from .jobs import Job

# Another conversation's cache is overwritten only to gain this many more tokens than it loses.
WORTHWHILE_TOKENS = 64
LONGEST_OPENING = 64  # tokens that a template puts between the end of the last message and the reply


@dataclass
class Slot:
    number: int  # of its sequence in the context
    job: Job | None = None
    prompt_length: int = 0  # of its latest job
    last_used: int = 0
    # Where each of its replies was opened. A template that drops their reasoning leaves the conversation there.
    openings: list[range] = field(default_factory=list)


@dataclass(frozen=True)
class Seat:
    """A free slot, and the slot that holds the start of the prompt: the same one, or one to copy from."""

    slot: Slot
    source: Slot
    cached: int


class Slots:
    def __init__(self, context: Context, ends_turn: Callable[[int], bool]) -> None:
        self._context, self._ends_turn = context, ends_turn
        self._slots = [Slot(number) for number in range(len(context.held))]
        self._admitted = 0

    def busy(self) -> list[tuple[Slot, Job]]:
        """The oldest first."""
        pairs = [(slot, job) for slot in self._slots if (job := slot.job)]
        return sorted(pairs, key=lambda pair: pair[0].last_used)

    def free_finished(self) -> None:
        for slot, job in self.busy():
            if job.is_over:
                slot.job = None

    def length_of(self, slot: Slot) -> int:
        return len(self._context.held[slot.number])

    def pictured_job(self) -> Job | None:
        """The one whose pictures are not all in its slot yet."""
        return next((job for slot, job in self.busy() if self.length_of(slot) < job.pictures_end), None)

    def _awaits_sibling(self, job: Job) -> bool:
        return any(
            other.prompt is job.prompt and self.length_of(slot) < len(job.prompt) - 1 for slot, other in self.busy()
        )

    def seat_for(self, job: Job) -> Seat | None:
        """In the slot whose conversation it continues, or else in the one that has been idle longest.

        A job lets later ones pass while a sibling computes its prompt. So does one with new pictures while another's
        are encoded, which leaves the other slots to texts, and keeps one picture in memory.
        """
        free = [slot for slot in self._slots if not slot.job]
        if not free or self._awaits_sibling(job):
            return None
        sources = self._slots if job.has_siblings else free
        keys = job.keys[:1] if job.scores_prompt else job.keys
        kept = {slot.number: self._context.reusable(slot.number, keys) for slot in sources}

        def preference(slot: Slot) -> tuple[int, int]:
            own = kept[slot.number]
            continues = own >= slot.prompt_length - 1 or any(own in opening for opening in slot.openings)
            gain = own if continues or own - (self.length_of(slot) - own) >= WORTHWHILE_TOKENS else 0
            return gain, -slot.last_used

        slot = source = max(free, key=preference)
        if job.has_siblings:
            source = max((slot, *sources), key=lambda each: kept[each.number])
        if kept[source.number] < job.pictures_end and self.pictured_job():
            return None
        return Seat(slot, source, kept[source.number])

    def _opening_of(self, job: Job) -> range:
        """The lengths that have all of a prompt's messages. It is empty if the prompt is no chat."""
        length = len(job.prompt)
        places = reversed(range(max(length - LONGEST_OPENING, 0), length))
        end = next((i for i in places if job.keys[i] >= 0 and self._ends_turn(job.keys[i])), length)
        return range(end + 1, length + 1)

    def fill(self, seat: Seat, job: Job) -> None:
        slot = seat.slot
        if seat.source is slot:
            self._context.truncate(slot.number, seat.cached)
        else:
            self._context.copy(seat.source.number, slot.number, seat.cached)
        job.cached = self._context.reused(slot.number, len(job.prompt) - seat.cached)
        slot.openings = [*(each for each in seat.source.openings if each.stop <= seat.cached), self._opening_of(job)]
        self._admitted += 1
        slot.job, slot.prompt_length, slot.last_used = job, len(job.prompt), self._admitted
