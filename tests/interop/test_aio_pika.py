"""aio-pika's robust connection and its ready-made patterns."""

import asyncio

import pytest
from aio_pika import DeliveryMode, Message, connect_robust
from aio_pika.exceptions import DeliveryError, PublishError
from aio_pika.patterns import JsonMaster, JsonRPC, NackMessage


def run(leveret, scenario):
    async def connected():
        async with await connect_robust(leveret.url + "?reconnect_interval=0.1") as connection:
            await scenario(connection, await connection.channel(on_return_raises=True))

    asyncio.run(connected())


def test_a_worker_gets_every_task_and_again_those_that_it_gave_back(leveret):
    async def scenario(_, channel):
        attempts = asyncio.Queue()
        failing = {3, 7}

        async def work(number):
            attempts.put_nowait(number)
            if number in failing:
                failing.remove(number)
                raise NackMessage(requeue=True)

        await channel.set_qos(prefetch_count=4)
        master = JsonMaster(channel)
        await master.create_worker("work", work, durable=True)
        await asyncio.gather(*(master.proxy.work(number=number) for number in range(50)))
        assert sorted([await attempts.get() for _ in range(52)]) == sorted([*range(50), 3, 7])

    run(leveret, scenario)


def test_concurrent_calls_are_answered(leveret):
    async def scenario(connection, channel):
        async def square(number):
            return number**2

        server, client = await JsonRPC.create(channel), await JsonRPC.create(await connection.channel())
        await server.register("square", square, auto_delete=True)
        answers = await asyncio.gather(*(client.proxy.square(number=number) for number in range(50)))
        assert answers == [number**2 for number in range(50)]

    run(leveret, scenario)


def test_each_of_many_confirms_in_flight_has_its_own_outcome(leveret):
    async def scenario(_, channel):
        await channel.declare_queue(
            "small", durable=True, arguments={"x-max-length": 20, "x-overflow": "reject-publish"}
        )
        publish = channel.default_exchange.publish
        messages = [Message(b"m", delivery_mode=DeliveryMode.PERSISTENT) for _ in range(30)]
        outcomes = await asyncio.gather(
            *(publish(each, "small") for each in messages), return_exceptions=True
        )
        assert [isinstance(each, DeliveryError) for each in outcomes] == [False] * 20 + [True] * 10
        with pytest.raises(PublishError):
            await publish(Message(b"lost"), "nowhere")

    run(leveret, scenario)


def test_the_connection_restores_its_topology_and_consumers_after_a_kill(leveret):
    async def scenario(connection, channel):
        events, received, restored = (
            await channel.declare_exchange("events", "fanout"),
            asyncio.Queue(),
            asyncio.Event(),
        )
        for queue in (
            await channel.declare_queue("kept", durable=True),
            await channel.declare_queue(exclusive=True),
        ):
            await queue.bind(events)
            await queue.consume(received.put)

        async def take(count):
            return sorted([((each := await received.get()).body, each.redelivered) for _ in range(count)])

        await events.publish(Message(b"before", delivery_mode=DeliveryMode.PERSISTENT), "")
        assert await take(2) == [(b"before", False)] * 2
        connection.reconnect_callbacks.add(lambda _: restored.set())
        await asyncio.to_thread(leveret.crash_and_restart)
        await restored.wait()
        await events.publish(Message(b"after"), "")
        assert await take(3) == [(b"after", False), (b"after", False), (b"before", True)]

    run(leveret, scenario)
