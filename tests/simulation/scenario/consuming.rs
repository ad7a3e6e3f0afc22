//! What consumers do.

use leveret::amqp::Method;

use super::{Consumer, Scenario};
use crate::client::{Client, Delivery};
use crate::model::{Key, Queue};

impl Scenario {
    pub(super) fn delivered(&mut self, queue: Queue, delivery: &Delivery) -> Key {
        let number = delivery.body.first_chunk().copied().map(u64::from_le_bytes);
        self.note(format!("{queue:?} delivers {number:?}, redelivered: {}", delivery.redelivered));
        self.model.delivered(queue, delivery, self.world.now.clock_ms)
    }

    pub(super) fn settle_deliveries(&mut self) {
        let share = self.random.u8(1..=10);
        for (queue, mut consumer) in std::mem::take(&mut self.session.consumers) {
            if self.random.u8(..4) == 0
                && let Some(&(delivery_tag, _)) = self.random.choice(&consumer.held)
            {
                consumer.client.send(Method::BasicAck { delivery_tag, multiple: true });
                let covered = Vec::from_iter(consumer.held.extract_if(.., |(tag, _)| *tag <= delivery_tag));
                self.note(format!("{queue:?} gets an ack of {covered:?}"));
                covered.into_iter().for_each(|(_, key)| self.model.acknowledged(key));
            }
            for (tag, key) in Vec::from_iter(consumer.held.extract_if(.., |_| self.random.u8(..10) < share)) {
                self.settle_one(&mut consumer.client, queue, tag, key);
            }
            self.session.consumers.insert(queue, consumer);
        }
    }

    pub(super) fn settle_one(&mut self, client: &mut Client, queue: Queue, tag: u64, key: Key) {
        let verdict = match self.random.u8(..if queue == Queue::Retry { 5 } else { 10 }) {
            0 if !matches!(queue, Queue::Dead | Queue::Parked | Queue::Later) => {
                client.reject(tag, false);
                self.model.discarded(key);
                "discard"
            }
            1..4 => {
                client.reject(tag, true);
                self.model.requeued(key, queue, self.world.now.clock_ms);
                "requeue"
            }
            _ => {
                client.ack(tag);
                self.model.acknowledged(key);
                "ack"
            }
        };
        self.note(format!("{queue:?} is told to {verdict} {key:?}"));
    }

    pub(super) fn toggle_consumer(&mut self, queue: Queue) {
        if self.session.consumers.contains_key(&queue) {
            return self.disconnect(queue);
        }
        let (mut client, no_ack) = (Client::connect(&mut self.world), self.random.u8(..5) == 0);
        self.note(format!("consume {queue:?}, no_ack: {no_ack}"));
        client.consume(&mut self.world, &queue.name(), [1, 5, 50, 0][self.random.usize(..4)], no_ack);
        self.session.consumers.insert(queue, Consumer { client, no_ack, held: Vec::new() });
    }

    /// Hangs up with nothing on its way, so that the model knows what goes back.
    pub(super) fn disconnect(&mut self, queue: Queue) {
        self.rest();
        if let Some(consumer) = self.session.consumers.remove(&queue) {
            self.note(format!("the consumer of {queue:?} hangs up"));
            consumer
                .held
                .iter()
                .for_each(|&(_, key)| self.model.requeued(key, queue, self.world.now.clock_ms));
        }
        self.rest();
    }

    /// Fetches a few messages from a broker at rest, where the model knows which are next.
    pub(super) fn inspect(&mut self, queue: Queue) {
        self.disconnect(queue);
        let mut client = Client::connect(&mut self.world);
        for _ in 0..self.random.u8(1..20) {
            self.catch_up();
            let asked_ms = self.world.now.clock_ms;
            let got = client.get(&mut self.world, &queue.name());
            let got = got.map(|delivery| (delivery.tag, self.delivered(queue, &delivery)));
            if self.world.is_down() {
                return;
            }
            self.note(format!("got {got:?} from {queue:?}"));
            if self.world.now.clock_ms == asked_ms {
                self.model.got(queue, got.map(|(_, key)| key), asked_ms);
            }
            let Some((tag, key)) = got else { return };
            self.settle_one(&mut client, queue, tag, key);
        }
    }
}
