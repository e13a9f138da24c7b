"""Encodes missed pieces in shared memory. A block is one warp, and takes pieces of one size class.

Each lane brings some cells, and a piece that needs more gets a team of lanes:

    lanes    | 0  1  2  3 | 4  5  6  7 | ...        128 bytes to a piece, at 32 cells to a lane
    cells    | a piece    | a piece    | ...
"""

from typing import NamedTuple, Protocol

from gputok.backends.cuda.queues import SMALLEST_CLASS, Queues
from gputok.backends.cuda.slots import EMPTY, Slots
from gputok.models.model import Model, Scratch
from gputok.runtime.kernel import Kernel
from gputok.runtime.language import device, highest_bit
from gputok.runtime.warp import WARP, shared_f64, shared_i32, shared_i64, warp_barrier
from gputok.stages.stream import Stream

_CELLS_PER_LANE = 16
_CELLS = WARP * (_CELLS_PER_LANE + 1)
# Beyond 64 bytes so few lanes would have a piece that global memory is the better place.
ONE_LANE_CLASSES = 4


class Team(NamedTuple):
    """The lanes that have one piece. If they have none, `start == stop`."""

    start: int
    stop: int
    size: int  # The most bytes in a piece of its class.
    base: int  # Its first cell. Each lane brings a spare one, which spreads the teams over the banks.
    leader: int  # Its first lane.
    lanes: int
    member: int  # This lane's number among them.


class Worker(Protocol):
    def cells_per_lane(self) -> int: ...

    def encode(self, stream: Stream, team: Team, slots: Slots) -> None:
        """The whole warp calls this, each lane with its own team."""


class OneLane(NamedTuple):
    """A worker for any model: the leader runs it."""

    model: Model

    @device
    def cells_per_lane(self) -> int:
        return _CELLS_PER_LANE

    @device
    def encode(self, stream: Stream, team: Team, slots: Slots) -> None:
        """A plane that the model never touches takes no memory."""
        planes = shared_i32(_CELLS), shared_i32(_CELLS), shared_i32(_CELLS), shared_i32(_CELLS)
        scratch = Scratch(*planes, shared_i64(_CELLS), shared_f64(_CELLS))
        if team.member == 0 and team.start < team.stop:
            count = self.model.encode(stream, team.start, team.stop, scratch, team.base)
            slots.place(team.start, scratch, team.base, count)


@Kernel
def encode_short(item: int, worker: Worker, stream: Stream, slots: Slots, queues: Queues, warps: int) -> None:
    """The warps take turns at the tasks, which are numbered from the longest class down."""
    task, lane, cells = item // WARP, item & (WARP - 1), worker.cells_per_lane()
    for size_class in range(queues.short_classes - 1, -1, -1):
        team_bits = max(highest_bit(SMALLEST_CLASS << size_class) - highest_bit(cells), 0)
        count, teams = queues.length(stream.state, size_class), WARP >> team_bits
        tasks = (count + teams - 1) >> highest_bit(teams)
        while task < tasks:
            index, member, start, size = task * teams + (lane >> team_bits), lane & ~(-1 << team_bits), 0, 0
            if index < count:
                start = queues.piece(size_class, index)
                size = slots.ids[start]
            warp_barrier()
            if size and member == 0:
                slots.ids[start] = EMPTY
            leader, most = lane - member, SMALLEST_CLASS << size_class
            team = Team(start, start + size, most, leader * (cells + 1), leader, 1 << team_bits, member)
            worker.encode(stream, team, slots)
            task += warps
        task -= tasks
