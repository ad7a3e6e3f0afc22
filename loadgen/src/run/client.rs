//! A connection with its channels: frames in, checks, frames out.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use leveret::amqp::{Ack, Deliver, FieldTable, Frame, FrameKind, Method};

use super::assembly::Assembly;
use super::consumer::{Consumer, consume};
use super::publisher::{Publisher, Turn};
use super::ready::Ready;
use super::script::REPLY_TO;
use super::topology::Topology;
use crate::net::{Endpoint, Link, refuse_closing};
use crate::workload::Workload;

/// The most that a connection writes before the others have their turn.
const BATCH_BYTES: usize = 128 * 1024;

enum Role {
    Publisher(Publisher),
    Consumer(Consumer),
}

struct Channel {
    role: Role,
    assembly: Assembly,
}

pub struct Client {
    pub link: Link,
    state: State,
}

struct State {
    /// Channel 1 comes first.
    channels: Vec<Channel>,
    /// The broker's reason, while it blocks this connection.
    blocked: Option<String>,
    consumers_starting: usize,
    channels_per_connection: u32,
    frame_max: u32,
    rpc: bool,
}

impl Client {
    pub fn publishing(endpoint: &Endpoint, workload: &Workload, indexes: Range<u32>) -> Result<Self> {
        Self::open(endpoint, workload, indexes, |link, index, channel| {
            if workload.confirms().is_some() {
                link.call(channel, Method::ConfirmSelect { no_wait: false })?;
            }
            if workload.transaction.is_some() {
                link.call(channel, Method::TxSelect)?;
            }
            if workload.rpc {
                link.call(channel, consume(REPLY_TO, true, &FieldTable::new()))?;
            }
            Ok(Role::Publisher(Publisher::new(index, channel)))
        })
    }

    pub fn consuming(endpoint: &Endpoint, workload: &Workload, indexes: Range<u32>) -> Result<Self> {
        Self::open(endpoint, workload, indexes, |link, index, channel| {
            let qos = Method::BasicQos { prefetch_size: 0, prefetch_count: workload.prefetch, global: false };
            link.call(channel, qos)?;
            Ok(Role::Consumer(Consumer::new(workload, index, channel)))
        })
    }

    fn open(
        endpoint: &Endpoint,
        workload: &Workload,
        indexes: Range<u32>,
        role: impl Fn(&mut Link, u32, u16) -> Result<Role>,
    ) -> Result<Self> {
        let mut link = Link::open(endpoint, workload.patience)?;
        let limit = link.channel_max;
        ensure!(indexes.len() <= limit.into(), "the broker allows only {limit} channels on a connection");
        let mut channels = Vec::new();
        for (index, channel) in indexes.zip(1..=u16::MAX) {
            link.call(channel, Method::ChannelOpen)?;
            channels.push(Channel { role: role(&mut link, index, channel)?, assembly: Assembly::default() });
        }
        let state = State {
            channels,
            blocked: None,
            consumers_starting: 0,
            channels_per_connection: workload.channels.into(),
            frame_max: link.frame_max,
            rpc: workload.rpc,
        };
        Ok(Self { link, state })
    }

    pub fn start_consumers(&mut self, workload: &Workload, topology: &Topology) {
        for channel in &mut self.state.channels {
            if let Role::Consumer(consumer) = &mut channel.role {
                consumer.start(workload, &topology.queue(consumer.queue), &mut self.link.output);
                self.state.consumers_starting += usize::from(!workload.get);
            }
        }
    }

    pub fn is_starting(&self) -> bool {
        self.state.consumers_starting > 0
    }

    pub fn blocked(&self) -> Option<&str> {
        self.state.blocked.as_deref()
    }

    /// Handles the frames that were read, and marks the connections whose publishers they make room for.
    pub fn receive(&mut self, turn: &mut Turn, ready: &mut Ready) -> Result<()> {
        self.link.each_frame(|frame, out| self.state.handle(frame, turn, ready, out))
    }

    /// Publishes one batch and writes. Tells whether there is more to publish at once.
    pub fn send(&mut self, turn: &mut Turn) -> Result<bool> {
        if !self.link.flush()? || self.state.blocked.is_some() {
            return Ok(false);
        }
        let room = BATCH_BYTES.div_ceil(self.state.channels.len());
        let mut more = false;
        for channel in &mut self.state.channels {
            let Role::Publisher(publisher) = &mut channel.role else { return Ok(false) };
            more |= publisher.produce(turn, room, self.state.frame_max, &mut self.link.output);
        }
        Ok(self.link.flush()? && more)
    }

    pub fn close(mut self) -> Result<()> {
        for channel in &mut self.state.channels {
            if let Role::Consumer(consumer) = &mut channel.role {
                consumer.ack(&mut self.link.output);
            }
        }
        self.link.close()
    }
}

impl State {
    #[inline]
    fn handle(&mut self, frame: Frame, turn: &mut Turn, ready: &mut Ready, out: &mut Vec<u8>) -> Result<()> {
        let Some(channel) = self.channels.get_mut(usize::from(frame.channel).wrapping_sub(1)) else {
            return self.handle_rare(frame, turn);
        };
        if frame.kind == FrameKind::Method {
            return match (Deliver::decode(frame.payload), &mut channel.role) {
                (Some(deliver), _) => channel.assembly.begin(deliver.delivery_tag, deliver.redelivered),
                (None, Role::Publisher(publisher)) if let Some(ack) = Ack::decode(frame.payload) => {
                    publisher.answer(turn, ack.delivery_tag, ack.multiple, true)
                }
                (None, Role::Consumer(consumer)) if consumer.polls() => match Method::decode(frame.payload) {
                    Ok(Method::BasicGetOk { delivery_tag, redelivered, .. }) => {
                        channel.assembly.begin(delivery_tag, redelivered)
                    }
                    Ok(Method::BasicGetEmpty) => {
                        consumer.poll(out);
                        Ok(())
                    }
                    _ => self.handle_rare(frame, turn),
                },
                _ => self.handle_rare(frame, turn),
            };
        }
        let Some(delivery) = channel.assembly.add(frame)? else { return Ok(()) };
        let arrival = turn.script.check(delivery.properties, delivery.body);
        turn.ledger.faults.damaged += u64::from(arrival.is_none());
        let copy = match &mut channel.role {
            Role::Consumer(consumer) => {
                let accepted =
                    arrival.as_ref().filter(|arrival| !consumer.rejects(arrival, &delivery, turn.ledger));
                consumer.settle(delivery.tag, arrival.is_some() && accepted.is_none(), out);
                let Some(arrival) = accepted else { return Ok(()) };
                consumer.check(arrival, &mut turn.ledger.faults);
                if self.rpc {
                    return consumer.reply(delivery.properties, delivery.body, self.frame_max, out);
                }
                consumer.copy
            }
            Role::Publisher(publisher) => {
                let stray = arrival.as_ref().is_some_and(|reply| reply.stamp.publisher != publisher.index);
                turn.ledger.faults.misrouted += u64::from(stray);
                0
            }
        };
        if let Some(arrival) = arrival {
            turn.ledger.receive(&arrival, copy, turn.now_ns);
            ready.mark((arrival.stamp.publisher / self.channels_per_connection) as usize);
        }
        Ok(())
    }

    #[inline(never)]
    fn handle_rare(&mut self, frame: Frame, turn: &mut Turn) -> Result<()> {
        if frame.kind == FrameKind::Heartbeat {
            return Ok(());
        }
        ensure!(frame.kind == FrameKind::Method, "the broker sent content on channel {}", frame.channel);
        let method = refuse_closing(Method::decode(frame.payload).context("the broker sent a bad method")?)?;
        let channel = self.channels.get_mut(usize::from(frame.channel).wrapping_sub(1));
        match (method, channel.map(|channel| &mut channel.role)) {
            (Method::ConnectionBlocked { reason }, _) => self.blocked = Some(reason.to_owned()),
            (Method::ConnectionUnblocked, _) => self.blocked = None,
            (Method::BasicConsumeOk { .. }, _) if self.consumers_starting > 0 => self.consumers_starting -= 1,
            (Method::BasicNack { delivery_tag, multiple, .. }, Some(Role::Publisher(publisher))) => {
                publisher.answer(turn, delivery_tag, multiple, false)?;
            }
            (Method::TxCommitOk, Some(Role::Publisher(publisher))) => publisher.committed(turn)?,
            _ => bail!("the broker sent an unexpected {} on channel {}", method.name(), frame.channel),
        }
        Ok(())
    }
}
