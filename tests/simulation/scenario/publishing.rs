//! What publishers do.

use leveret::amqp::{Method, Properties, Value};

use super::{DELAY_MAX_MS, FANNED_OUT, Scenario};
use crate::client::{Client, table};
use crate::model::{Key, MAX_PRIORITY, Message, Queue};

fn publish(client: &mut Client, message: &Message, homes: &[Queue]) -> u64 {
    let (id, expiration) = (message.number.to_string(), message.expiration_ms.map(|ms| ms.to_string()));
    let headers = table(&[("x-delay", Value::I64(message.delay_ms as i64))]);
    let properties = Properties {
        headers: Some(headers.as_table()),
        delivery_mode: Some(1 + u8::from(message.persistent)),
        priority: Some(message.priority),
        expiration: expiration.as_deref().map(str::as_bytes),
        message_id: Some(id.as_bytes()),
        ..Properties::default()
    };
    let exchange = match homes {
        [Queue::Later] => "delayed",
        [_] => "",
        _ => "amq.fanout",
    };
    client.publish(exchange, &homes[0].name(), properties, &message.body())
}

impl Scenario {
    pub(super) fn any_message(&mut self, in_transaction: bool) -> (Message, Vec<Queue>) {
        let random = &mut self.random;
        let home = self.busy[random.usize(..self.busy.len())];
        if home == Queue::Unique && !in_transaction && random.u8(..3) == 0 && !self.unique.is_empty() {
            return (self.unique[random.usize(..self.unique.len())], vec![home]);
        }
        self.next_number += 1;
        let may_expire = matches!(home, Queue::Plain | Queue::Priority | Queue::Ttl | Queue::Retry);
        let size_max = if random.u8(..30) == 0 { 30_000 } else { 400 };
        let lifetime_max = [30, 400, DELAY_MAX_MS][random.usize(..3)];
        let message = Message {
            number: self.next_number,
            size: random.usize(..size_max),
            persistent: home == Queue::Unique || random.u8(..5) > 0,
            priority: random.u8(..=MAX_PRIORITY + 1),
            expiration_ms: (may_expire && random.u8(..3) == 0).then(|| random.u64(1..lifetime_max)),
            delay_ms: if home == Queue::Later { random.u64(1..lifetime_max) } else { 0 },
            in_transaction,
        };
        if home == Queue::Unique && !in_transaction {
            self.unique.push(message);
        }
        (
            message,
            if FANNED_OUT.contains(&home) && random.u8(..4) == 0 { FANNED_OUT.to_vec() } else { vec![home] },
        )
    }

    pub(super) fn record(&mut self, message: Message, homes: &[Queue]) -> Vec<Key> {
        self.note(format!("publish to {homes:?}: {message:?}"));
        homes.iter().for_each(|&home| self.model.sent(message, home, self.world.now.clock_ms));
        homes.iter().map(|&home| (message.number, home)).collect()
    }

    pub(super) fn publish(&mut self) {
        let (message, homes) = self.any_message(false);
        let keys = self.record(message, &homes);
        self.session.unconfirmed.insert(publish(&mut self.session.publisher, &message, &homes), keys);
    }

    /// What is rolled back stays unknown to the model, which objects if it is delivered.
    pub(super) fn transact(&mut self) {
        let (commits, mut keys) = (self.random.u8(..4) > 0, Vec::new());
        for _ in 0..self.random.u8(1..8) {
            let (message, homes) = self.any_message(true);
            publish(&mut self.session.transactor, &message, &homes);
            if commits {
                keys.extend(self.record(message, &homes));
            }
        }
        self.session.transactor.send(if commits { Method::TxCommit } else { Method::TxRollback });
        self.session.commits.push(keys);
    }
}
