"""The diagnosis and the judge, on moments that are too short to catch in a real job."""

import msgspec
import pytest

from torch_npu_watchdog.board.records import (
    Call,
    Membership,
    Node,
    Queue,
    RankState,
    Roster,
    Snapshot,
    Timings,
    pack_ranks,
    unpack_ranks,
)
from torch_npu_watchdog.diagnosis import diagnose
from torch_npu_watchdog.monitor.incident_tracker import IncidentTracker
from torch_npu_watchdog.monitor.messages import Report
from torch_npu_watchdog.settings import Settings


def member(rank, queue, failure="", size=2, **state):
    group = Membership("0", "0", members=[0, 1, size], failure=failure, unchecked=True)
    group.queues, group.failed_for = [queue], 1
    return RankState(rank, groups=[group], **state)


def in_barrier(rank, seconds, **more):
    queue = Queue(enqueued=1, started=1, awaited=True, waited=seconds)
    queue.calls = [Call("barrier", 1, age=seconds)]
    return member(rank, queue, blocked=True, **more)


def absent(rank, **more):
    return member(rank, Queue(), **more)


def having_signed(rank, *marks, **more):
    count = marks[-1][0]
    return member(rank, Queue("collective", -1, 0, count, count, count, marks=list(marks)), **more)


@pytest.mark.parametrize(("latest", "due_in"), [(0.25, 29.75), (31, 0)])
def test_an_operation_hangs_only_from_when_its_last_rank_came(latest, due_in):
    verdict = diagnose(Snapshot([in_barrier(0, 100), in_barrier(1, latest)]))
    assert (verdict.kind, verdict.due_in) == ("hung", due_in)


@pytest.mark.parametrize(
    ("failure", "kind"), [("", "hung"), ("timeout", "hung"), ("error", "mismatch")]
)
def test_queued_calls_are_compared_once_an_error_keeps_them_from_starting(failure, kind):
    ranks = [in_barrier(rank, 1, failure=failure) for rank in (0, 1)]
    for rank in ranks:
        rank.groups[0].queues[0].enqueued = 2
        rank.groups[0].queues[0].calls.append(Call("broadcast", 2, root=rank.rank))
    assert diagnose(Snapshot(ranks)).kind == kind


@pytest.mark.parametrize("failure", ["", "error", "timeout"])
def test_a_node_whose_monitor_was_never_reached_is_only_a_suspect(failure):
    far = RankState(1, node=1, state="unknown", node_silent=500)
    ranks = [in_barrier(0, 500, failure=failure), far]
    verdict = diagnose(Snapshot(ranks, age=500, is_connected=False))
    assert (verdict.culprit_ranks, verdict.suspect_ranks) == ([], [1])
    assert verdict.fatal == bool(failure) and diagnose(Snapshot(ranks)).culprit_ranks == [1]


@pytest.mark.parametrize(("failed_for", "is_dead"), [(0.1, False), (1, True)])
def test_a_silent_node_has_a_second_from_the_failure_to_answer(failed_for, is_dead):
    near = in_barrier(0, 4, failure="error")
    near.groups[0].failed_for = failed_for
    verdict = diagnose(Snapshot([near, RankState(1, node=1, state="unknown", node_silent=4)]))
    assert (verdict.kind == "dead") == is_dead


@pytest.mark.parametrize("gap", ["group", "transfers"])
def test_a_gap_in_the_record_of_a_rank_that_has_finished_proves_nothing(gap):
    send = Queue("send", 1, 0, 1, 1, awaited=True, waited=5, calls=[Call("send", 1)])
    sender, gone = member(0, Queue(), blocked=True), absent(1, state="exited", ending="finished")
    sender.groups[0].queues.append(send)
    assert diagnose(Snapshot([sender, gone])).fatal
    gone.groups[0].lacks_transfers = True
    gone.groups *= gap != "group"
    assert not diagnose(Snapshot([sender, gone])).fatal
    gone.silent = 2
    assert diagnose(Snapshot([sender, gone])).fatal


def test_a_victim_of_a_node_that_was_never_reached_is_not_blamed():
    victim = absent(1, size=3, failure="error", state="exited", ending="exception")
    victim.groups[0].failed_for = 4
    ranks = [in_barrier(0, 5, size=3, failure="error"), victim, RankState(2, 1, state="unknown")]
    verdict = diagnose(Snapshot(ranks, age=5, is_connected=False))
    assert (verdict.culprit_ranks, verdict.suspect_ranks) == ([], [2])


@pytest.mark.parametrize(("age", "expected"), [(0.1, ("stalled", [1])), (60, ("hung", []))])
def test_a_rank_that_comes_just_as_the_others_time_out_has_stalled(age, expected):
    verdict = diagnose(Snapshot([in_barrier(0, 120, failure="timeout"), in_barrier(1, age)], age=9))
    assert verdict.fatal and (verdict.kind, verdict.culprit_ranks) == expected


def test_what_a_rank_said_before_it_took_the_gil_is_no_wait():
    later = Queue(enqueued=2, started=2, completed=1, awaited=True, waited=40)
    verdict = diagnose(Snapshot([member(0, later, blocked=True), in_barrier(1, 90, stale=True)]))
    assert (verdict.kind, verdict.culprit_ranks) == ("stalled", [1])


@pytest.mark.parametrize(("age", "waited", "due_in"), [(30, 28, 28), (50, 45, 25), (99, 60, 0)])
def test_a_rank_has_not_stalled_for_as_long_as_it_was_waiting_itself(age, waited, due_in):
    stage = absent(1)
    received = Call("recv", 1, age=age, waited=waited)
    stage.groups[0].queues.append(Queue("recv", 0, 0, 1, 1, 1, calls=[received]))
    verdict = diagnose(Snapshot([in_barrier(0, 30), stage]))
    assert (verdict.kind, verdict.culprit_ranks, verdict.due_in) == ("stalled", [1], due_in)


def after_steps(work_of, size=8, steps=32):
    """`work_of(rank, step)` is in milliseconds. A collective ends when its last rank comes."""
    work = [[1000 * work_of(rank, step) for step in range(steps)] for rank in range(size)]
    longest = [max(step) for step in zip(*work, strict=True)]
    queue = Queue("collective", -1, 0, steps, steps, steps, calls=[Call("barrier", steps)])
    ranks = [member(rank, queue, size=size) for rank in range(size)]
    for state, own in zip(ranks, work, strict=True):
        waits = [last - spent for last, spent in zip(longest, own, strict=True)]
        state.groups[0].timings = [Timings(1, steps, own, waits)]
    return diagnose(Snapshot(ranks))


def test_a_straggler_is_named_although_each_step_has_a_peer_that_is_late_too():
    verdict = after_steps(lambda rank, step: 80 if rank in (7, step % 7) else 40)
    assert (verdict.kind, verdict.culprit_ranks, verdict.fatal) == ("straggler", [7], False)


@pytest.mark.parametrize(
    "work_of",
    [
        pytest.param(lambda rank, step: 80 if rank == step % 8 else 40, id="late in turns"),
        pytest.param(lambda rank, step: 5000 if rank == step % 8 == 0 else 40, id="checkpoints"),
        pytest.param(lambda rank, step: 80 if rank < 2 else 40, id="two alike"),
        pytest.param(lambda rank, step: 48 if rank == 0 else 40, id="a fifth slower"),
    ],
)
def test_uneven_work_makes_no_straggler(work_of):
    assert not after_steps(work_of).kind


def test_signatures_are_compared_where_ranks_share_a_mark():
    ahead = [having_signed(rank, (8, 5), (10, 6), size=3) for rank in (0, 1)]
    assert not diagnose(Snapshot([*ahead, having_signed(2, (8, 5), (9, 1), size=3)])).kind
    verdict = diagnose(Snapshot([*ahead, having_signed(2, (8, 4), (9, 1), size=3)]))
    assert (verdict.kind, verdict.culprit_ranks, verdict.due_in) == ("mismatch", [2], 0)
    assert "#1 to #8" in verdict.summary and sorted(verdict.histories_wanted) == [0, 1, 2]


@pytest.mark.parametrize("ranks", [[], [3], [0, 2, 4, 5], [7, 5, 3, 9, 1]])
def test_runs_of_ranks(ranks):
    assert unpack_ranks(pack_ranks(ranks)) == ranks


@pytest.mark.parametrize("runs", [[0, 1, 2**40], [-1, 1, 2], [0, 0, 2**40], [2**20, 1, 1]])
def test_absurd_members_are_refused(runs):
    with pytest.raises(ValueError, match="ranks go from"):
        diagnose(Snapshot([RankState(groups=[Membership(members=runs)])]))


class TrackerWithFakeClock:
    """For nodes with a rank each. It is asked ten times a second of made-up time."""

    def __init__(self, size=2, **settings):
        nodes = [Node(f"host{rank}", "", 0, [rank], [100 + rank]) for rank in range(size)]
        self.tracker = IncidentTracker(Roster("job", "", 0, nodes), Settings(**settings))
        self.now, self.warning = 0.0, None

    def run(self, seconds, *states):
        """Gives the incidents with their times. A state may be a function of the time."""
        issued = []
        for _ in range(round(10 * seconds)):
            self.now = round(self.now + 0.1, 1)
            current = [each(self.now) if callable(each) else each for each in states]
            reports = [Report.of(state.rank, [state]) for state in current]
            if incident := self.tracker.evaluate(reports, True, self.warning, self.now):
                self.warning = incident
                issued.append((self.now, incident.kind, incident.fatal, incident.resolved))
        return issued


def test_a_stall_warns_once_at_the_limit_waits_for_a_stack_and_is_resolved():
    job = TrackerWithFakeClock(stall_limit=3)
    assert job.run(2, lambda now: in_barrier(0, now), absent(1)) == []
    assert job.tracker.stacks_wanted == [1]
    stack = absent(1, stack='File "loader.py"')
    assert job.run(9, lambda now: in_barrier(0, now), stack) == [(3.0, "stalled", False, False)]
    assert "loader.py" in job.warning.report
    assert job.run(2, absent(0), absent(1)) == [(11.6, "stalled", False, True)]
    # Without a stack, it waits only so long.
    assert job.run(3, in_barrier(0, 9), absent(1))[0][0] == pytest.approx(14.3, abs=0.11)
    assert job.warning.number == 2


def test_a_silent_node_is_a_warning_and_then_fatal():
    issued = TrackerWithFakeClock(heartbeat_limit=8).run(8.2, lambda now: in_barrier(0, now))
    assert [each[1:3] for each in issued][:2] == [("unreachable", False), ("unreachable", True)]
    assert [each[0] for each in issued][:2] == pytest.approx([5.1, 8.1], abs=0.11)


def test_silence_counts_only_while_somebody_waits():
    job = TrackerWithFakeClock()
    assert job.run(3, in_barrier(0, 0.5), absent(1, silent=3600)) == []
    assert job.run(1, in_barrier(0, 3), absent(1, silent=3600))[0][1:3] == ("frozen", False)


def test_a_leaving_rank_is_held_until_its_peer_has_signed_or_for_a_moment():
    leaving = having_signed(0, (2, 7), state="exited", ending="finished")
    job = TrackerWithFakeClock()
    job.run(1, leaving, having_signed(1, (1, 3)))
    assert job.tracker.released == []
    job.run(0.1, leaving, having_signed(1, (2, 7)))
    assert job.tracker.released == [0]
    job.run(1, leaving, having_signed(1, (1, 3)))
    assert job.tracker.released == [0]
    odd = having_signed(1, (2, 8))
    assert TrackerWithFakeClock().run(1.5, leaving, odd)[0][1:3] == ("mismatch", True)


@pytest.mark.parametrize(("lag", "culprits"), [(1.7, [1]), (4, [0, 1])])
def test_a_third_rank_has_time_to_vote_however_long_the_monitors_have_been_looking(lag, culprits):
    def signed(*marks):
        return [having_signed(rank, mark, size=3) for rank, mark in enumerate(marks)]

    job = TrackerWithFakeClock(size=3)
    assert job.run(9, *signed((1, 3), (1, 3), (1, 3))) == []
    issued = job.run(lag, *signed((2, 7), (2, 8), (1, 3)))
    assert issued or job.run(2, *signed((2, 7), (2, 8), (2, 7)))
    assert (job.warning.kind, job.warning.culprit_ranks) == ("mismatch", culprits)


def test_a_report_cannot_speak_for_another_node_or_break_the_tracker():
    tracker = TrackerWithFakeClock().tracker
    forged = Report.of(0, [absent(0), absent(1, fault="device_error")])
    for reports in [forged], [Report(0, b"junk"), Report(7, msgspec.msgpack.encode([]))]:
        assert tracker.evaluate(reports, True, None, 0) is None
