//! A consuming channel: its checks of routing and order, and its acks.

use anyhow::{Context, Result};
use foldhash::HashMap;
use leveret::amqp::{FieldTable, Method, Properties, Publish, write_ack, write_content};

use super::assembly::Delivery;
use super::ledger::{Faults, Ledger};
use super::script::Arrival;
use crate::workload::{QueueType, Rejection, Workload};

pub struct Consumer {
    pub queue: u32,
    /// Which of each message's deliveries this consumer competes for.
    pub copy: u32,
    channel: u16,
    ack_every: Option<u32>,
    unacked: u32,
    last_tag: u64,
    /// The tags that await their acks, if those are shuffled.
    shuffled: Option<Vec<u64>>,
    rejection: Option<Rejection>,
    /// The `basic.get` to send after each answer, if it polls.
    get: Vec<u8>,
    /// By publisher and priority, the least sequence number that may still come.
    /// Mixed delays and rejected messages have no order.
    order: Option<HashMap<u32, u64>>,
}

impl Consumer {
    pub fn new(workload: &Workload, index: u32, channel: u16) -> Self {
        let queue = index % workload.queues;
        let reader = if workload.queue_type == QueueType::Stream { index / workload.queues } else { 0 };
        let ordered =
            workload.reject.is_none() && workload.delay.is_none_or(|times| times.least_ms == times.most_ms);
        Self {
            queue,
            copy: reader * workload.fanout() + queue % workload.fanout(),
            channel,
            ack_every: workload.ack_every(),
            unacked: 0,
            last_tag: 0,
            shuffled: workload.shuffle_acks.then(Vec::new),
            rejection: workload.reject,
            get: Vec::new(),
            order: ordered.then(HashMap::default),
        }
    }

    pub fn start(&mut self, workload: &Workload, queue: &str, out: &mut Vec<u8>) {
        if workload.get {
            Method::BasicGet { queue, no_ack: self.ack_every.is_none() }.encode(self.channel, &mut self.get);
            return self.poll(out);
        }
        let mut arguments = FieldTable::new();
        if workload.queue_type == QueueType::Stream {
            arguments.insert("x-stream-offset", "first".into());
        }
        consume(queue, self.ack_every.is_none(), &arguments).encode(self.channel, out);
    }

    #[inline]
    pub fn polls(&self) -> bool {
        !self.get.is_empty()
    }

    #[inline]
    pub fn poll(&self, out: &mut Vec<u8>) {
        if self.polls() {
            out.extend_from_slice(&self.get);
        }
    }

    /// Whether this delivery is to be rejected. One that has come back must say so, and no other may.
    #[inline]
    pub fn rejects(&self, arrival: &Arrival, delivery: &Delivery, ledger: &mut Ledger) -> bool {
        let marked = match self.rejection {
            None => return false,
            Some(Rejection::Requeue) => delivery.redelivered,
            Some(Rejection::DeadLetter) => {
                Properties::decode_trusted(delivery.properties).header("x-death").is_some()
            }
        };
        let account = &mut ledger.accounts[arrival.stamp.publisher as usize];
        let first = arrival.stamp.sequence < account.sent && account.rejected.insert(arrival.stamp.sequence);
        ledger.faults.mismarked += u64::from(first == marked);
        first
    }

    #[inline]
    pub fn check(&mut self, arrival: &Arrival, faults: &mut Faults) {
        faults.misrouted += u64::from(arrival.destination.is_some_and(|queue| queue != self.queue));
        if let Some(order) = &mut self.order {
            let next = order.entry(arrival.stamp.publisher << 8 | u32::from(arrival.priority)).or_default();
            // The same number again is a duplicate, which the ledger counts.
            faults.out_of_order += u64::from(arrival.stamp.sequence < *next);
            *next = arrival.stamp.sequence;
        }
    }

    /// Sends a request back to where it asks to be answered.
    pub fn reply(&self, properties: &[u8], body: &[u8], frame_max: u32, out: &mut Vec<u8>) -> Result<()> {
        let routing_key =
            Properties::decode_trusted(properties).reply_to.context("a request lost its reply-to")?;
        Publish { routing_key, ..Publish::default() }.encode(self.channel, out);
        write_content(out, self.channel, properties, body, frame_max);
        Ok(())
    }

    #[inline]
    pub fn settle(&mut self, delivery_tag: u64, rejected: bool, out: &mut Vec<u8>) {
        if rejected {
            let requeue = self.rejection == Some(Rejection::Requeue);
            Method::BasicReject { delivery_tag, requeue }.encode(self.channel, out);
        } else if let Some(ack_every) = self.ack_every {
            self.last_tag = delivery_tag;
            self.unacked += 1;
            if let Some(tags) = &mut self.shuffled {
                tags.push(delivery_tag);
            }
            if self.unacked == ack_every {
                self.ack(out);
            }
        }
        self.poll(out);
    }

    #[inline]
    pub fn ack(&mut self, out: &mut Vec<u8>) {
        if let Some(tags) = &mut self.shuffled {
            fastrand::shuffle(tags);
            tags.drain(..).for_each(|tag| write_ack(out, self.channel, tag, false));
        } else if self.unacked > 0 {
            write_ack(out, self.channel, self.last_tag, self.unacked > 1);
        }
        self.unacked = 0;
    }
}

pub fn consume<'a>(queue: &'a str, no_ack: bool, arguments: &'a FieldTable) -> Method<'a> {
    Method::BasicConsume {
        queue,
        consumer_tag: "loadgen",
        no_local: false,
        no_ack,
        exclusive: false,
        no_wait: false,
        arguments: arguments.as_table(),
    }
}
