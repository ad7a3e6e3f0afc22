"""Keeps out the steps whose outcome may rightly differ.

There are two kinds: races, which one broker may decide either way, and the differences on purpose that
docs/compatibility.md lists.
"""

from collections import defaultdict

from generate import HOUR
from state import LIMITS, SETTLEMENTS, Consumer, Queue, priority_of
from wire import plain


def allows(state, step):
    channel = state.channels[step.channel]
    if step.arguments.get("if_selected") and channel.uncommitted is None:
        return False
    # On purpose: RabbitMQ closes the connection if a queue went away before the commit.
    if step.method == "tx.commit" and channel.reached - {each.probe for each in state.queues.values()}:
        return False
    if step.method == "tx.commit" and any(
        each.arguments.get("requeue") for each in channel.uncommitted or []
    ):
        return returns_alike(state, channel.settled.values())
    if step.method in (*SETTLEMENTS, "basic.recover"):
        return allows_settlement(state, step, channel)
    if step.method in ("channel.close", "connection.close", "connection.drop"):
        return allows_end(state, step.channel if step.method == "channel.close" else step.channel[0])
    return step.method not in RULES or RULES[step.method](state, step.arguments, channel)


def allows_end(state, ending):
    """Whether a channel, or given a letter a connection, ends in just one way."""
    channels = [each for name, each in state.channels.items() if ending in (name, name[0])]
    busy = [each for each in channels if each.consumers or each.held or each.settled]
    # Race: the channels of a connection end in any order, and hand messages to each other meanwhile.
    if len(busy) > 1:
        return False
    # Race: RabbitMQ may deliver the dead letter of a returned message to the channel that is ending,
    # since `rabbit_channel:notify_queues` tells its consumers' queues one after another.
    if any(
        len(each.consumers) > 1 and state.queues[held.queue].has("dead-letter-exchange")
        for each in busy
        for held in (each.held | each.settled).values()
        if held.queue in state.queues
    ):
        return False
    # On purpose: when the last message of an outranked consumer passes its delivery limit, RabbitMQ puts that
    # consumer back in line although its channel is gone (`rabbit_fifo:update_or_remove_con`).
    for held in (held for each in busy for held in (each.held | each.settled).values()):
        queue = state.queues.get(held.queue)
        if queue and queue.has("delivery-limit") and held.source in queue.outranked:
            return False
    return all(returns_alike(state, [*each.held.values(), *each.settled.values()]) for each in busy)


def returns_alike(state, held):
    for name, queue in state.queues.items():
        own = [each for each in held if each.queue == name]
        # On purpose: returned messages go to a waiting consumer before a length limit is applied.
        if own and queue.has(*LIMITS) and state.consumers_of(name):
            return False
        # On purpose: a quorum queue's returned messages go back to their places, not in the order of return.
        if queue.kind == "quorum" and own:
            is_shuffled = len({each.source for each in own}) > 1 or any(each.redelivered for each in own)
            if queue.has_returned or (len(own) > 1 and is_shuffled):
                return False
    return True


def allows_settlement(state, step, channel):
    covered = state.covered(step, state.sides[0])
    if "pick" in step.arguments and not covered:
        return False
    # Race: deliveries from several queues get their tags in any order.
    if any(set(state.covered(step, side)) != set(covered) for side in state.sides):
        return False
    # Race: RabbitMQ serves consumers between the parts of a commit, and of a settlement of many.
    if channel.uncommitted and (step.method != "basic.ack" or not is_plain_transaction(state, channel)):
        return False
    held, sources = [channel.held[name] for name in covered], defaultdict(set)
    for each in held:
        sources[each.queue].add(each.source)
    if step.arguments.get("requeue") and not returns_alike(state, held):
        return False
    # Race: one queue fills the freed place just before or just after another's dead letter reaches it.
    discards = step.method != "basic.ack" and not step.arguments.get("requeue")
    if discards and len(sources) > 1:
        return False
    # Race: a place in a shared prefetch is free just before or just after a dead letter needs it.
    has_dead_letters = any(queue.has("dead-letter-exchange") for queue in state.queues.values())
    if discards and channel.shared_prefetch and has_dead_letters:
        return False
    # Race: a place in a shared prefetch is free just before or just after its message is back.
    if (
        step.arguments.get("requeue")
        and channel.shared_prefetch
        and any(is_contested(state, queue) for queue in sources)
    ):
        return False
    return all(len(each) == 1 or is_order_blind(state, queue, step) for queue, each in sources.items())


def is_contested(state, name):
    queue = state.queues.get(name)
    return queue and (queue.ready or len(state.consumers_of(name)) > 1 or queue.has("message-ttl"))


def is_plain_transaction(state, channel):
    limited = any(queue.has(*LIMITS, "max-priority", "message-ttl") for queue in state.queues.values())
    return not limited and all(step.method in ("basic.publish", "basic.ack") for step in channel.uncommitted)


def is_order_blind(state, name, step):
    if step.method == "basic.ack":
        return len(state.consumers_of(name)) <= 1
    queue = state.queues.get(name)
    return not queue or not (state.consumers_of(name) or queue.has(*LIMITS, "dead-letter-exchange"))


def allows_publish(state, message, channel):
    queues = state.queues
    # On purpose: a message expires on time behind a live one too.
    in_use = any(
        queue.ready or queue.has(*LIMITS) or state.consumers_of(name) for name, queue in queues.items()
    )
    if message.get("expiration") == "0" and (in_use or channel.uncommitted is not None):
        return False
    # Race: the rest of a burst meets its own dead letters, when they come round or it has several targets.
    shedding = sum(
        each.has(*LIMITS, "message-ttl") and each.has("dead-letter-exchange") for each in queues.values()
    )
    spreads = bool(message["exchange"] or {"CC", "BCC"} & message.get("headers", {}).keys())
    if "times" in message and shedding + spreads > 1:
        return False
    # Race: a channel hands a message to its targets one by one, and the dead letter that it pushes out of
    # the first may reach the next before it does.
    sheds_at_once = any(
        each.has("dead-letter-exchange") and (each.has(*LIMITS) or each.arguments.get("x-message-ttl") == 0)
        for each in queues.values()
    )
    headers = message.get("headers", {})
    targets = {message["key"], *headers.get("CC", []), *headers.get("BCC", [])} & queues.keys()
    if sheds_at_once and len(queues if message["exchange"] else targets) > 1:
        return False
    # On purpose: RabbitMQ takes the first of equal keys for the BCC (`mc:record_death`), which moves a key
    # that is repeated there behind those of the CC.
    may_die = any(each.has("dead-letter-exchange") for each in queues.values())
    if may_die and headers.get("CC") and message["key"] in headers.get("BCC", []):
        return False
    # On purpose: after a BCC, RabbitMQ leaves a replaced key out of the next death's `routing-keys`.
    if "BCC" in message.get("headers", {}) and any(
        each.has("dead-letter-routing-key") for each in queues.values()
    ):
        return False
    # On purpose: a quorum queue mixes its two priorities in the same ratio, but not in the same rhythm.
    if message.get("priority", 0) >= 5 and state.expects_quorum:
        return False
    return not channel.uncommitted or is_plain_transaction(state, channel)


def allows_consume(state, asked, channel):
    name = channel.named(asked["queue"])
    queue = state.queues.get(name)
    # Race: which of a channel's queues gets a free place in its shared prefetch.
    if channel.shared_prefetch and channel.consumers:
        return False
    # Race: RabbitMQ's quorum queues pace a no-ack consumer by the prefetch, so a burst may outrun it.
    if queue and queue.kind == "quorum" and asked.get("no_ack") and channel.prefetch:
        return False
    if not queue or queue.kind == "stream":
        return True
    # On purpose: RabbitMQ credits a classic queue's settlements to whoever has the tag by then
    # (`rabbit_limiter:ack_from_queue`), and so sends that consumer more than its prefetch.
    strands = {
        strand for (_, strand, _), each in (channel.held | channel.settled).items() if each.queue == name
    }
    if queue.kind == "classic" and channel.prefetch and "consumer " + asked["consumer_tag"] in strands:
        return False
    if queue.kind == "classic" and queue.arguments.get("x-single-active-consumer"):
        return True
    # Race: consumers of one priority take turns, but in no set order once some have been busy.
    # On purpose: among a quorum queue's waiting ones, RabbitMQ prefers the larger prefetch (`sort_waiting`).
    return all(other.priority != priority_of(asked) for other in state.consumers_of(name))


def allows_qos(_, asked, channel):
    # On purpose: RabbitMQ counts the gets held when a shared prefetch is set, but no others.
    has_gets = any(type(each.source) is not Consumer for each in channel.held.values())
    return not asked.get("is_global") or (len(channel.consumers) <= 1 and not has_gets)


def allows_delete(state, asked, channel):
    # On purpose: RabbitMQ has no conditional delete for quorum queues and streams.
    queue = state.queues.get(channel.named(asked["queue"]))
    return not queue or queue.kind == "classic" or not (asked.get("if_empty") or asked.get("if_unused"))


def allows_declare(state, asked, channel):
    # On purpose: RabbitMQ asks an address's channel whether it is there (`rabbit_volatile_queue:exists`).
    # An Erlang process cannot call itself, so a channel gets 404 for its own address.
    if asked["queue"] == "$reply":
        return not any(
            state.channels.get(name) is channel and each is side.requester
            for side in state.sides
            for name, each in side.channels.items()
        )
    if asked.get("passive"):
        return True
    new = Queue(plain(asked.get("arguments", {})), probe=None)
    # On purpose: a classic queue may have a delivery limit too.
    if new.kind == "classic" and new.has("delivery-limit"):
        return False
    # On purpose: an age without a number crashes RabbitMQ's channel (`rabbit_amqqueue:check_max_age`).
    age = new.arguments.get("x-max-age")
    if new.kind == "stream" and type(age) is str and not age[:1].isdigit():
        return False
    lifetimes = [new.arguments.get(name) for name in ("x-message-ttl", "x-expires")]
    if any(type(each) is int and 0 < each < HOUR for each in lifetimes):
        return False
    if not asked["queue"] and ("$named" in state.queues or asked.get("nowait")):
        return False
    # Race: what the last consumer gives back may die before its queue is deleted, or with it.
    if asked.get("auto_delete") and new.has("dead-letter-exchange"):
        return False
    queues = {asked["queue"]: new} | state.queues
    sources = [each for each in queues.values() if each.has("dead-letter-exchange")]
    for source in sources:
        exchange, key = (
            source.arguments.get(f"x-dead-letter-{part}") for part in ("exchange", "routing-key")
        )
        for target in (each for name, each in queues.items() if exchange or key in (name, None)):
            # On purpose: a dead letter that a full queue refuses is kept, and tried again.
            if "reject" in str(target.arguments.get("x-overflow")):
                return False
            # On purpose: a dead letter starts its next queue with no deliveries counted.
            if target.kind == "quorum" and any(each.kind == "quorum" for each in sources):
                return False
    return True


RULES = {
    "basic.publish": allows_publish,
    "basic.consume": allows_consume,
    "basic.qos": allows_qos,
    "queue.delete": allows_delete,
    "queue.declare": allows_declare,
}
