// amqplib with its own recovery. test_other_languages.py runs this, and kills the broker when asked.

import assert from 'node:assert/strict';
import { EventEmitter, on, once } from 'node:events';
import amqplib from 'amqplib';

const arrivals = new EventEmitter();
const forward = (name) => (message) => arrivals.emit(name, message);
const text = (message) => message.content.toString();
const numbers = (count) => Array.from({ length: count }, (_, number) => number);

/** Starts to collect the messages forwarded under this name, and gives a function that awaits some. */
function inbox(name) {
  const messages = on(arrivals, name);
  return (count) => Promise.all(numbers(count).map(async () => (await messages.next()).value[0]));
}

const orders = inbox('orders');
const connection = await amqplib.connect(process.argv[2], {
  recovery: {
    initialDelay: 50,
    maxDelay: 200,
    async setup(model) {
      const channel = await model.createChannel();
      await channel.assertQueue('orders', { arguments: { 'x-queue-type': 'quorum' } });
      await channel.consume('orders', forward('orders'));
    },
  },
});
// The kill may show as a reset socket.
connection.on('error', (error) => console.error(error.message));

async function workQueue() {
  const producer = await connection.createConfirmChannel();
  await producer.assertQueue('work', { maxPriority: 5 });
  for (const number of numbers(200)) {
    producer.sendToQueue('work', Buffer.from(`${number}`), { persistent: true, priority: number % 2 });
  }
  await producer.waitForConfirms();

  const worker = await connection.createChannel();
  const done = inbox('done');
  await worker.prefetch(10, true);
  await worker.consume('work', (task) => {
    worker.ack(task);
    arrivals.emit('done', task);
  });
  const urgentFirst = numbers(200).sort((one, other) => (other % 2) - (one % 2));
  assert.deepEqual((await done(200)).map(text).map(Number), urgentFirst);
  await worker.close();
  assert.equal((await producer.checkQueue('work')).messageCount, 0);
}

async function calls() {
  const [server, client] = [await connection.createChannel(), await connection.createChannel()];
  const { queue } = await server.assertQueue('', { exclusive: true });
  await server.consume(
    queue,
    ({ content, properties: { replyTo, correlationId } }) =>
      server.sendToQueue(replyTo, Buffer.from(`${content ** 2}`), { correlationId }),
    { noAck: true },
  );
  const replies = inbox('replies');
  const replyTo = 'amq.rabbitmq.reply-to';
  await client.consume(replyTo, forward('replies'), { noAck: true });
  for (const number of numbers(50)) {
    client.sendToQueue(queue, Buffer.from(`${number}`), { replyTo, correlationId: `${number}` });
  }
  assert.deepEqual(
    (await replies(50)).map((reply) => [reply.properties.correlationId, text(reply)]),
    numbers(50).map((number) => [`${number}`, `${number ** 2}`]),
  );
}

async function confirms() {
  const channel = await connection.createConfirmChannel();
  await channel.assertQueue('small', { maxLength: 3, overflow: 'reject-publish' });
  const accepted = (key) =>
    new Promise((resolve) => channel.sendToQueue(key, Buffer.from(key), { mandatory: true }, (error) => resolve(!error)));
  assert.deepEqual(await Promise.all(numbers(5).map(() => accepted('small'))), [true, true, true, false, false]);
  const [[returned], confirmed] = await Promise.all([once(channel, 'return'), accepted('nowhere')]);
  assert.deepEqual([returned.fields.replyCode, confirmed], [312, true]);
}

async function recovery() {
  // Not marked persistent: a quorum queue keeps them all the same.
  const channel = await connection.createConfirmChannel();
  numbers(100).forEach((number) => channel.sendToQueue('orders', Buffer.from(`${number}`)));
  await channel.waitForConfirms();
  await orders(100);
  console.log('kill');
  assert.deepEqual(
    (await orders(100)).map((order) => [text(order), order.fields.redelivered]),
    numbers(100).map((number) => [`${number}`, true]),
  );
  console.log('recovered');
}

for (const scenario of [workQueue, calls, confirms, recovery]) {
  await scenario();
}
await connection.close();
