"""Opening, tuning, keeping alive and closing connections and channels."""

import time

import pytest
from wire import (
    HEARTBEAT,
    PROTOCOL_HEADER,
    ConnectionClosed,
    Field,
    SocketClosed,
    Stopwatch,
    encode_entries,
    frame,
    method_frame,
)


def test_the_broker_opens_with_version_0_9_and_offers_plain_and_amqplain(broker):
    start = broker.dial().greet()
    assert (start.major, start.minor) == (0, 9)
    assert {"PLAIN", "AMQPLAIN"} <= set(start.mechanisms.split(" "))
    assert "en_US" in start.locales.split(" ")


def test_server_properties_name_a_product_and_version_and_list_the_extensions(conn):
    properties = conn.start.server_properties
    assert [properties[key].type for key in ("product", "version", "capabilities")] == ["S", "S", "F"]
    expected = [
        "authentication_failure_close",
        "basic.nack",
        "connection.blocked",
        "consumer_cancel_notify",
        "consumer_priorities",
        "direct_reply_to",
        "exchange_exchange_bindings",
        "per_consumer_qos",
        "publisher_confirms",
    ]
    offered = properties["capabilities"].value
    assert {key: offered.get(key) for key in expected} == dict.fromkeys(expected, Field("t", True))


@pytest.mark.parametrize("greeting", [b"AMQP\x00\x00\x09\x02", b"GET / HT"], ids=["version", "http"])
def test_a_wrong_protocol_header_is_answered_with_a_supported_one_and_a_hang_up(broker, greeting):
    conn = broker.dial()
    conn.write(greeting)
    # A broker that also speaks AMQP 1.0 may name that version instead.
    assert conn.rest() in (PROTOCOL_HEADER, b"AMQP\x00\x01\x00\x00", b"AMQP\x03\x01\x00\x00")


def test_amqplain_takes_the_login_as_table_entries_without_a_length(broker):
    response = encode_entries({"LOGIN": broker.user, "PASSWORD": broker.password})
    broker.connect(mechanism="AMQPLAIN", response=response).channel().sync()


def test_a_wrong_password_or_unknown_user_is_refused_with_403(broker):
    for user, password in [(broker.user, broker.password + "x"), ("no-such-user", broker.password)]:
        conn = broker.dial()
        with conn.refuses(403, None, "Login was refused"):
            conn.handshake(response=f"\0{user}\0{password}")


def test_a_client_without_authentication_failure_close_is_just_hung_up_on(broker):
    with pytest.raises(SocketClosed):
        broker.connect(response=f"\0{broker.user}\0{broker.password}x", capabilities={})


def test_an_unknown_virtual_host_is_refused_with_530(broker):
    conn = broker.dial()
    with conn.refuses(530, "connection.open"):
        conn.handshake(vhost="no-such-vhost")


def test_the_default_tuning_is_2047_channels_128_kib_frames_and_60_s_heartbeats(conn):
    assert (conn.tune.channel_max, conn.tune.frame_max, conn.tune.heartbeat) == (2047, 131072, 60)


def test_tuning_outside_the_brokers_limits_ends_the_connection_unopened(broker):
    attempts = []
    for channel_max, frame_max in [(1, 1024), (1, 2**30), (65535, 8192)]:
        conn = broker.dial()
        conn.greet()
        conn.log_in()
        conn.send("connection.tune-ok", channel_max=channel_max, frame_max=frame_max)
        conn.send("connection.open", vhost=broker.vhost)
        attempts.append(conn)
    for conn in attempts:
        # RabbitMQ only hangs up; explaining first is allowed.
        with pytest.raises((SocketClosed, ConnectionClosed)):
            conn.expect("connection.open-ok")


def test_no_more_channels_can_be_opened_than_were_negotiated(broker):
    conn = broker.connect(channel_max=2)
    conn.channel(2).sync()
    conn.channel(1).sync()
    with conn.refuses(530, ...):
        conn.channel(3)


def test_heartbeats_keep_an_idle_connection_alive_and_a_silent_peer_is_dropped(broker):
    alive, silent, clock = broker.connect(heartbeat=1), broker.connect(heartbeat=1), Stopwatch()
    with pytest.raises(SocketClosed):
        while clock.ms < 6000:
            alive.write(frame(HEARTBEAT, 0, b""))
            alive.pump(time.monotonic())
            silent.pump(time.monotonic() + 0.2)
    assert not silent.is_open
    assert clock.ms > 1500, "a peer may miss one heartbeat"
    alive.channel().sync()
    assert alive.heartbeats >= 1


def test_connection_close_is_answered_with_close_ok_even_with_channels_open(conn):
    conn.channel()
    conn.send("connection.close", reply_code=200, reply_text="bye")
    assert conn.expect().name == "connection.close-ok"
    conn.drop()


def test_a_reopened_channel_number_remembers_nothing(ch, q):
    ch.put(q, "a", "b")
    assert ch.get(q, no_ack=True).delivery_tag == 1
    ch.close()
    ch.open()
    assert ch.get(q).delivery_tag == 1
    ch.call("tx.select")  # would be refused if confirm mode had survived


def test_opening_an_open_channel_is_a_connection_error(conn):
    channel = conn.channel()
    with conn.refuses(504, "channel.open"):
        channel.send("channel.open")


def test_a_method_on_a_channel_that_was_never_opened_is_a_connection_error(conn):
    with conn.refuses(504, "basic.qos"):
        conn.write(method_frame(7, "basic.qos"))


def test_a_channel_error_leaves_the_other_channels_working(conn, ch, q):
    failing = conn.channel()
    ch.consume(q)
    with failing.refuses(404, "queue.declare"):
        failing.inspect(q + ".missing")
    ch.put(q, "still here")
    assert ch.delivery().text == "still here"


def test_methods_sent_behind_a_failing_one_are_discarded(conn, ch, q):
    failing = conn.channel()
    bad = method_frame(failing.number, "queue.declare", queue=q + ".missing", passive=True)
    with failing.refuses(404, "queue.declare"):
        conn.write(bad + b"".join(failing.content_frames("", q, "discarded")))
    ch.put(q, "kept")
    assert ch.drain(q) == ["kept"]


def test_when_both_sides_close_a_channel_at_once_each_answers_the_other(broker, conn):
    channel = conn.channel()
    channel.answers_close = False
    channel.send("queue.declare", queue=broker.queue_name(), passive=True)
    assert channel.expect("channel.close").reply_code == 404
    channel.send("channel.close", reply_code=200)
    channel.send("channel.close-ok")
    channel.expect("channel.close-ok")
    channel.open()
    channel.sync()


def test_channel_flow_on_is_acknowledged(ch):
    assert ch.call("channel.flow", active=True).active is True


def test_nowait_methods_take_effect_without_a_reply(broker, conn):
    ch, queue, exchange = conn.channel(), broker.queue_name(), broker.exchange_name()
    ch.send("exchange.declare", exchange=exchange, type="fanout", nowait=True)
    ch.send("queue.declare", queue=queue, durable=True, nowait=True)
    ch.send("queue.bind", queue=queue, exchange=exchange, nowait=True)
    ch.send("queue.purge", queue=queue, nowait=True)
    ch.send("basic.consume", queue=queue, consumer_tag="c", nowait=True)
    ch.publish(exchange, "", "hello")
    assert ch.expect().name == "basic.deliver"
    ch.send("basic.cancel", consumer_tag="c", nowait=True)
    ch.send("queue.delete", queue=queue, nowait=True)
    ch.send("exchange.delete", exchange=exchange, nowait=True)
    ch.assert_quiet()
    assert (ch.has_queue(queue), ch.has_exchange(exchange)) == (False, False)


def test_pipelined_requests_are_answered_in_order(broker, conn):
    ch, names = conn.channel(), [broker.queue_name() for _ in range(3)]
    requests = [method_frame(ch.number, "queue.declare", queue=name, durable=True) for name in names]
    conn.write(b"".join(requests))
    assert [ch.expect("queue.declare-ok").queue for _ in names] == names


def test_server_properties_name_the_platform_and_the_cluster(conn):
    assert [conn.start.server_properties[name].type for name in ("platform", "cluster_name")] == ["S", "S"]


def test_update_secret_is_answered_and_the_connection_goes_on(conn, ch, q):
    conn.call("connection.update-secret", new_secret=conn.broker.password, reason="renewal")
    ch.put(q, "m")
    assert ch.drain(q) == ["m"]
