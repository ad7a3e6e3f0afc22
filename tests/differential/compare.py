"""Runs a sequence on several brokers in lockstep, and shrinks one on which they differ."""

import signal
import time
import uuid
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

from generate import CHANNELS, EXCHANGES, Step
from referee import allows, allows_end
from side import Side
from state import State
from wire import SocketClosed

#: Brokers that disagree are looked at again after each of these pauses, in case one is only late.
#: Shrinking, which mostly meets differences, makes do with the short ones.
SHORT_PAUSES = [0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2]
PAUSES = [*SHORT_PAUSES, 0.5, 1, 2, 4]
#: Unless they are refused, these move no message.
STILL = {
    "queue.bind",
    "queue.unbind",
    "exchange.bind",
    "exchange.unbind",
    "exchange.declare",
    "exchange.delete",
    "confirm.select",
    "tx.select",
}


class Difference(NamedTuple):
    #: The steps that were carried out. The last one shows it.
    steps: list
    #: For each strand that differs, what each side saw.
    views: dict
    refusals: list


def is_unanimous(views):
    return views.count(views[0]) == len(views)


def view(side, state, step):
    """What must be the same on all sides."""
    # RabbitMQ refreshes a stream's counts every few seconds, and counts as a quorum queue's consumers all
    # who hold one of its messages.
    vague = {"stream": ("message_count", "consumer_count"), "quorum": ("consumer_count",)}

    def exact(event, name):
        hidden = vague.get(str(state.queues[name].kind), ()) if name in state.queues else ()
        return {key: value for key, value in event.items() if key not in hidden}

    seen = {key: events for key, events in side.seen.items() if events}
    if step.method.startswith("queue.") and (replies := seen.get((step.channel, "replies"))):
        name = state.channels[step.channel].named(step.arguments["queue"])
        seen[step.channel, "replies"] = [exact(reply, name) for reply in replies]
    return seen | {(name, "counts"): exact(counts, name) for name, counts in side.counts.items()}


def observe(state, step, thoroughly):
    """A round trip through each queue and then each channel, which brings in what they had sent before."""
    listening = set()
    if thoroughly or any(side.seen for side in state.sides):
        probes = {name: queue.probe for name, queue in state.queues.items()}
        listening = {name for name, channel in state.channels.items() if channel.consumers}
        listening |= {step.channel} if step.method in ("basic.publish", "basic.consume") else set()
        for side in state.sides:
            side.ask_counts(probes)
        for side in state.sides:
            side.read_counts(probes)
            side.ask_sync(listening)
    for side in state.sides:
        side.read_sync(listening)
    return [view(side, state, step) for side in state.sides]


def disagreement(state, step, pauses):
    """For each strand on which the sides still differ after all the pauses, what each saw."""
    for pause in pauses:
        time.sleep(pause)
        views = observe(state, step, pause or step.method not in STILL)
        # Agreement may only mean that a dead letter is still on its way. Each round brings it one queue on.
        for _ in range(0 if step.method in STILL else state.unseen_hops()):
            if is_unanimous(views):
                if any(queue.kind == "quorum" for queue in state.queues.values()):
                    for side in state.sides:
                        side.await_quorum_log()
                views = observe(state, step, True)
        if is_unanimous(views):
            return {}
    strands = {strand: [each.get(strand) for each in views] for strand in set().union(*views)}
    return {strand: each for strand, each in strands.items() if not is_unanimous(each)}


def with_ending(steps, state):
    """In the end all is given back and read out, so that no difference stays hidden in a queue."""
    yield from steps
    for name in CHANNELS:
        if state.channels[name].held or state.channels[name].consumers:
            yield Step(name, "channel.close", {})
    for name, queue in list(state.queues.items()):
        if queue.kind != "stream" and queue.ready:
            yield Step(
                queue.probe[0] + "3", "basic.get", {"queue": name, "no_ack": True, "times": queue.ready}
            )
    for name in EXCHANGES:
        if any(
            step.arguments.get("exchange") == name and step.arguments.get("auto_delete") for step in steps
        ):
            yield Step("a3", "exchange.declare", {"exchange": name, "passive": True})


def run(urls, steps, pauses=PAUSES, tally=None):
    """The first difference, if there is one. The first URL is the reference."""
    while True:
        signal.sigtimedwait({signal.SIGCONT}, 0)
        try:
            return run_once(urls, steps, pauses, tally)
        except (AssertionError, OSError, SocketClosed):
            # Time limits on both ends run out while this process is suspended, which proves nothing.
            if signal.SIGCONT not in signal.sigpending():
                raise


def run_once(urls, steps, pauses, tally):
    prefix = f"differential.{uuid.uuid4().hex[:8]}."
    with ExitStack() as stack:
        sides = [stack.enter_context(closing(Side(url, prefix))) for url in urls]
        state, done = State(sides, steps), []
        for step in (step for step in with_ending(steps, state) if allows(state, step)):
            done.append(step)
            pick, covered = state.pick(step), state.covered(step, sides[0])
            state.foresee(step)
            for side in sides:
                side.perform(len(done), step, pick)
            for side in sides:
                side.finish(step)
            refused = [name for name, strand in sides[0].seen if strand == "closed"]
            if refused and not allows_end(state, refused[0]):
                closes = [side.seen.get((refused[0], "closed")) for side in sides]
                if is_unanimous(closes):
                    return None
            if views := disagreement(state, step, pauses):
                return Difference(done, views, [side.last_refusal for side in sides])
            state.follow(len(done), step, covered)
            if tally is not None:
                tally.update([step.method])
                tally.update(
                    strand.split()[0] for (_, strand), events in sides[0].seen.items() for _ in events
                )
    return None


def simpler(step):
    """The step with one optional argument less, or with one entry less in a table."""
    needed = {
        "queue",
        "exchange",
        "key",
        "source",
        "destination",
        "consumer_tag",
        "pick",
        "prefetch_count",
        "if_selected",
    }
    for name, value in step.arguments.items():
        if isinstance(value, dict):
            for key in value:
                yield step._replace(
                    arguments=step.arguments | {name: {k: v for k, v in value.items() if k != key}}
                )
        elif name not in needed and step.method != "exchange.declare":
            yield step._replace(arguments={k: v for k, v in step.arguments.items() if k != name})


def shrink(urls, difference):
    """Takes away steps, in ever smaller runs, and then arguments, as long as the brokers still differ."""
    attempt = partial(run, urls, pauses=SHORT_PAUSES)
    size = len(difference.steps) // 2
    while size:
        for end in range(len(difference.steps) - 1, 0, -size):
            steps = difference.steps
            if end < len(steps):
                difference = attempt(steps[: max(0, end - size)] + steps[end:]) or difference
        size //= 2
    index = 0
    while index < len(steps := difference.steps):
        attempts = (attempt([*steps[:index], step, *steps[index + 1 :]]) for step in simpler(steps[index]))
        shorter = next((each for each in attempts if each and len(each.steps) <= len(steps)), None)
        difference, index = (shorter, index) if shorter else (difference, index + 1)
    return difference
