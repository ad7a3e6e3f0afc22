"""One broker's side of a run: it carries steps out, and writes down what the clients see."""

from collections import Counter, defaultdict
from contextlib import suppress

from generate import REPLY_TO
from wire import Broker, ChannelClosed, Closed, ConnectionClosed, Field, SocketClosed, method_frame

#: Small, so that bodies span frames.
FRAME_MAX = 8192
#: How many seconds an answer may take, on a busy machine too.
PATIENCE = 60


def substitute(value, rename):
    if isinstance(value, str):
        return rename(value)
    if isinstance(value, Field):
        return Field(value.type, substitute(value.value, rename))
    if isinstance(value, dict):
        return {key: "<time>" if key == "time" else substitute(item, rename) for key, item in value.items()}
    return [substitute(item, rename) for item in value] if isinstance(value, list) else value


class Side:
    """`seen` maps (channel, strand) to what came in this step. Only within a strand does order count."""

    def __init__(self, url, prefix):
        self.broker, self.prefix = Broker(url), prefix
        self.connections, self.channels, self.aliases = {}, {}, {}
        self.seen, self.counts = defaultdict(list), {}
        #: For each channel, the tag of each delivery by a name that all sides agree on.
        self.tags = defaultdict(dict)
        self.number, self.lives, self.last_refusal = 0, Counter(), None
        #: The channel that each step published on, and the one that `$reply` leads to.
        self.publishers, self.requester = {}, None

    def real(self, name):
        return self.aliases.get(name) or name.replace("$", self.prefix)

    def abstract(self, name):
        for start, alias in (("amq.gen-", "$named"), (REPLY_TO + ".", "$reply")):
            if name.startswith(start):
                return alias
        return name.replace(self.prefix, "$")

    def channel(self, name):
        """Opens it, and its connection, if they are not open."""
        if name not in self.channels:
            if name[0] not in self.connections:
                self.connections[name[0]] = self.broker.connect(frame_max=FRAME_MAX)
            # RabbitMQ may go on answering on a channel that it has closed, so its number rests for a life.
            self.lives[name] += 1
            number = int(name[1:]) + 1000 * (self.lives[name] % 2)
            channel = self.channels[name] = self.connections[name[0]].channel(number)
            channel.confirmed, channel.last_tag = set(), 0
        return self.channels[name]

    def forget(self, start):
        """Drops a channel, or given a letter a whole connection."""
        for name in [name for name in self.channels if start in (name, name[0])]:
            self.collect(name)
            del self.channels[name]
            self.tags.pop(name, None)
        if start in self.connections:
            self.connections.pop(start).drop()

    def perform(self, number, step, pick):
        """`pick` names the delivery to settle."""
        self.number, self.seen = number, defaultdict(list)
        channel, arguments = self.channel(step.channel), substitute(step.arguments, self.real)
        times, size = arguments.pop("times", 1), arguments.pop("size", 0)
        arguments.pop("if_selected", None)
        if arguments.pop("pick", None) is not None:
            arguments["delivery_tag"] = self.tags[step.channel][pick]
        if step.method.endswith(".declare"):
            kind = step.method.removesuffix(".declare")
            if arguments[kind].startswith(self.prefix):
                names = self.broker.queues if kind == "queue" else self.broker.exchanges
                names += {arguments[kind]} - set(names)

        if step.method in ("channel.close", "connection.close", "connection.drop"):
            if step.method != "connection.drop":
                (channel if step.method == "channel.close" else channel.connection).close()
            return self.forget(step.channel if step.method == "channel.close" else step.channel[0])
        if step.method == "basic.publish":
            self.publishers[number] = channel
            bodies = [f"{number}.{index}".ljust(size) for index in range(times)]
            frames = [frame for body in bodies for frame in channel.content_frames(body=body, **arguments)]
        else:
            frames = [method_frame(channel.number, step.method, **arguments)] * times
        # RabbitMQ takes no other method while a commit is under way.
        frames += [method_frame(channel.number, "channel.flow", active=True)] * (step.method != "tx.commit")
        channel.connection.write(b"".join(frames))

    def finish(self, step):
        for _ in range(1 + (step.method == "channel.flow")):
            self.wait(step.channel, "tx.commit-ok" if step.method == "tx.commit" else "channel.flow-ok")

    def wait(self, name, reply):
        """None if the broker closed the channel instead."""
        try:
            return self.channels[name].expect(reply, patience=PATIENCE) if name in self.channels else None
        except AssertionError as error:
            error.add_note(f"Step {self.number}, at {self.broker.url}")
            raise
        except Closed as error:
            close, ended = error.method, name[0] if isinstance(error, ConnectionClosed) else name
            self.forget(ended)
            refusal = (close.reply_code, close.reply_text.split(" ")[0], close.class_id, close.method_id)
            self.seen[ended, "closed"].append(refusal)
            self.last_refusal = close.reply_text

    def ask_counts(self, probes):
        """`probes` maps queues to the channels that watch them."""
        for queue, name in probes.items():
            self.channel(name).send("queue.declare", queue=self.real(queue), passive=True)

    def read_counts(self, probes):
        self.counts = {}
        for queue, name in probes.items():
            try:
                reply = self.channels[name].expect("queue.declare-ok", patience=PATIENCE)
                self.counts[queue] = {key: getattr(reply, key) for key in ("message_count", "consumer_count")}
            except ChannelClosed:
                self.forget(name)

    def await_quorum_log(self):
        """RabbitMQ's quorum queues act on a command once their common log has it, and tell counts at once.

        So this sends a command through that log, by way of a queue that is there for nothing else.
        """
        channel, name = self.channel("z1"), self.prefix + "barrier"
        if name not in self.broker.queues:
            self.broker.queues.append(name)
            channel.send("queue.declare", queue=name, durable=True, arguments={"x-queue-type": "quorum"})
            channel.expect("queue.declare-ok", patience=PATIENCE)
        channel.send("basic.get", queue=name)
        channel.expect("basic.get-empty", patience=PATIENCE)

    def ask_sync(self, names):
        for name in names & self.channels.keys():
            self.channels[name].send("channel.flow", active=True)

    def read_sync(self, names):
        for name in names:
            self.wait(name, "channel.flow-ok")
        for name in self.channels:
            self.collect(name)

    def collect(self, name):
        channel = self.channels[name]
        for method in channel.inbox:
            if method.name in ("basic.ack", "basic.nack"):
                self.note_confirms(name, method)
            else:
                self.note(name, method)
        channel.inbox.clear()

    def note_confirms(self, name, method):
        """How confirms are grouped and ordered is up to the broker."""
        confirmed, last = self.channels[name].confirmed, method.delivery_tag
        assert last not in confirmed, f"publish {last} was answered twice"
        for sequence in set(range(1 if method.multiple else last, last + 1)) - confirmed:
            confirmed.add(sequence)
            self.seen[name, f"confirm {sequence}"].append(method.name)

    def note(self, name, method):
        channel, event = self.channels[name], dict(vars(method))
        strand = "returns" if method.name == "basic.return" else "replies"
        if method.name == "basic.deliver":
            strand = "consumer " + event.pop("consumer_tag")
        if method.name == "basic.cancel":
            strand = "cancel " + method.consumer_tag
        if method.name == "queue.declare-ok" and method.queue.startswith("amq.gen-"):
            self.aliases["$named"] = method.queue
            self.broker.queues.append(method.queue)
        if "body" in event:
            event["body"] = event["body"].decode().rstrip()
            del event["headers"]
            # On purpose: RabbitMQ's streams convert messages, which changes their properties.
            if "x-stream-offset" in method.fields:
                event |= {"properties": None, "fields": method.fields["x-stream-offset"]}
            if method.properties.get("reply_to", "").startswith(REPLY_TO + "."):
                self.aliases["$reply"] = method.properties["reply_to"]
                self.requester = self.publishers[int(event["body"].partition(".")[0])]
        if tag := event.pop("delivery_tag", None):
            assert tag == channel.last_tag + 1, f"delivery tag {tag} follows {channel.last_tag}"
            channel.last_tag = tag
            self.tags[name][self.number, strand, len(self.seen[name, strand])] = tag
        self.seen[name, strand].append(substitute(event, self.abstract))

    def close(self):
        with suppress(Closed, SocketClosed):
            self.broker.clean_up()
