//! A message's way through a queue and its memory window: publish, deliver, acknowledge.

use std::sync::Arc;

use divan::Bencher;
use divan::counter::ItemsCount;
use leveret::message::{ConnectionId, Message, Now, Span, View};
use leveret::queue::{ChannelId, Context, Event, Operation, Origin, Queue, Subscription, Verdict};
use leveret::store::{self, MemoryDisk, Options, Store};
use leveret::topology::{QueueDefinition, QueueSettings, Topology};

const CHANNEL: ChannelId =
    ChannelId { connection: ConnectionId { shard: 0, slot: 0, serial: 0 }, number: 1, epoch: 0 };
const BATCH: usize = 1000;

fn main() {
    divan::main();
}

fn pass_batches(bencher: Bencher, settings: QueueSettings, consumers: u32) {
    let mut recovered = store::open(Arc::new(MemoryDisk::new(0)), 1, &|_| true, Options::default()).unwrap();
    let mut context =
        Context::new(Store::new(recovered.remove(0)), Topology::default(), 0, 1, Now::default());
    let definition = QueueDefinition { settings: settings.into(), ..Default::default() };
    let mut queue = Queue::new(definition.into(), Vec::new(), &mut context);
    for source in 0..consumers {
        let subscription = Subscription { source, ..Default::default() };
        queue.operate(CHANNEL, &Operation::Consume(Box::new(subscription)), &mut context);
    }
    let message = |priority| Message::new(&View { body: &[0; 256], priority, ..View::default() });
    let messages: Vec<_> = (0..7).map(message).collect();

    bencher.counter(ItemsCount::new(BATCH)).bench_local(|| {
        for message in messages.iter().cycle().take(BATCH) {
            queue.publish(Origin::Channel(CHANNEL), message, false, &mut context);
        }
        queue.work(&mut context);
        for event in context.post.take_local().unwrap().events {
            if let Event::Deliver { source, delivery } = event {
                let (consumer, span) = (Some(source), Span::one(delivery.position, 256, false));
                let ack = Operation::Settle { consumer, lane: delivery.lane, verdict: Verdict::Ack, span };
                queue.operate(CHANNEL, &ack, &mut context);
            }
        }
        context.links.refill(
            CHANNEL.connection,
            (BATCH * (messages[0].flat_len() + leveret::queue::MESSAGE_CHARGE)) as u32,
        );
        context.store.end_turn(0);
    });
}

#[divan::bench(args = [1, 10, 1000])]
fn consumers(bencher: Bencher, count: u32) {
    pass_batches(bencher, QueueSettings::default(), count);
}

#[divan::bench(args = [10, 255])]
fn max_priority(bencher: Bencher, max_priority: u8) {
    pass_batches(bencher, QueueSettings { max_priority, ..Default::default() }, 1);
}

#[divan::bench]
fn message_ttl(bencher: Bencher) {
    pass_batches(bencher, QueueSettings { message_ttl_ms: Some(60_000), ..Default::default() }, 1);
}
