//! Carries out a batch of commands, and decides when each confirm may be sent.

use std::mem;

use super::Engine;
use super::doorway::{Publish, without_queue};
use crate::message::{QueueId, Unpacked};
use crate::queue::{Answer, ChannelId, Command, Event, Intake, Operation, Origin};

/// Adds a confirm to the run before it, if it follows on from that.
#[inline]
fn extend(last: Option<&mut Event>, sequence: u64, outcome: bool) -> bool {
    match last {
        Some(Event::Confirmed { first, count, accepted })
            if *first + u64::from(*count) == sequence && *accepted == outcome =>
        {
            *count += 1;
            true
        }
        _ => false,
    }
}

impl Engine {
    #[inline(never)]
    pub(super) fn execute(&mut self, commands: &[Command], parcel: &Unpacked) {
        let Some(&Command::From(mut origin)) = commands.first() else {
            unreachable!("commands start with their sender")
        };
        // What became of the publishes since the last confirm.
        let (mut outcome, mut ballot) = (Intake::default(), None);
        for command in commands {
            match (command, &origin) {
                (&Command::From(next), _) => (origin, outcome, ballot) = (next, Intake::default(), None),
                (&Command::Publish { queue, message, durable, needs_room }, _) => {
                    let Some(hosted) = self.queues.get_mut(&queue) else {
                        outcome |= without_queue(origin);
                        continue;
                    };
                    hosted.mark(&mut self.dirty);
                    let publish = Publish { origin, message: parcel.message(message), durable, needs_room };
                    if hosted.doorway.is_some()
                        || hosted.queue.is_undecided_on(&publish.message, &mut self.shared)
                    {
                        self.hold_publish(queue, publish, ballot.get_or_insert_default());
                    } else {
                        outcome |= publish.enter(&mut hosted.queue, &mut self.shared);
                    }
                }
                (Command::Sync, _) => outcome.durable = true,
                (&Command::Confirm { sequence }, _) => match ballot.take() {
                    None => self.confirm(origin, sequence, mem::take(&mut outcome)),
                    Some(ballot) => self.close_ballot(ballot, origin, sequence, mem::take(&mut outcome)),
                },
                (&Command::Reply { to, serial, message }, _) => {
                    let outbox = self.shared.post.to(Origin::Channel(to));
                    let message = outbox.packer.share(&parcel.message(message));
                    outbox.events.push(Event::Reply { serial, message });
                }
                (&Command::Queue(id, ref operation), &Origin::Channel(channel)) => {
                    self.operate(channel, id, operation)
                }
                (&Command::Resume { queue }, &Origin::Queue(source)) => {
                    self.shared.end_refusing(source, queue)
                }
                (command, &Origin::Channel(channel)) => self.execute_for_connection(command, channel),
                (command, Origin::Queue(_)) => unreachable!("a queue only publishes, but sent {command:?}"),
            }
        }
    }

    #[inline]
    pub(super) fn confirm(&mut self, origin: Origin, sequence: u64, outcome: Intake) {
        let accepted = !outcome.refused;
        let confirmed = Event::Confirmed { first: sequence, count: 1, accepted };
        let waiting = if accepted && matches!(origin, Origin::Queue(_)) && self.shared.store.is_congested() {
            // Moves have no credit, so their confirms pace them. Refusals never wait, and so stay in order.
            &mut self.shared.after_relief
        } else if outcome.durable {
            &mut self.shared.after_sync
        } else {
            let events = &mut self.shared.post.to(origin).events;
            if !extend(events.last_mut(), sequence, accepted) {
                events.push(confirmed);
            }
            return;
        };
        let last = waiting.last_mut().filter(|(other, _)| *other == origin).map(|(_, event)| event);
        if !extend(last, sequence, accepted) {
            waiting.push((origin, confirmed));
        }
    }

    #[inline]
    fn operate(&mut self, channel: ChannelId, id: QueueId, operation: &Operation) {
        if operation.observes() {
            self.work(id);
        }
        match self.queues.get_mut(&id) {
            Some(hosted) if hosted.doorway.is_some() && operation.is_request() => {
                self.hold_request(id, channel, operation)
            }
            Some(hosted) => hosted.mark(&mut self.dirty).operate(channel, operation, &mut self.shared),
            None => operation
                .answer_when_gone()
                .into_iter()
                .for_each(|event| self.shared.post.tell(channel, event)),
        }
    }

    /// Once a turn, so that other clients are served in between.
    pub(super) fn repay_efforts(&mut self) {
        for (channel, bytes) in mem::take(&mut self.efforts) {
            self.shared.post.tell(channel, Event::PublishCredit { bytes });
        }
    }

    fn execute_for_connection(&mut self, command: &Command, channel: ChannelId) {
        match *command {
            Command::Charge { bytes } if self.shared.store.is_congested() => {
                self.shared.after_relief.push((Origin::Channel(channel), Event::PublishCredit { bytes }));
            }
            Command::Charge { bytes } => self.shared.post.tell(channel, Event::PublishCredit { bytes }),
            Command::Effort { bytes } => self.efforts.push((channel, bytes)),
            Command::Credit { bytes } => {
                let Some(link) = self.shared.links.refill(channel.connection, bytes) else { return };
                while let Some(id) = self.shared.links.next_waiting(link) {
                    if let Some(hosted) = self.queues.get_mut(&id) {
                        hosted.mark(&mut self.dirty).link_refilled(link);
                        self.work(id);
                    }
                }
            }
            Command::Disconnect => {
                let Some((link, waiting)) = self.shared.links.close(channel.connection) else { return };
                for id in waiting {
                    self.queues.entry(id).and_modify(|hosted| hosted.queue.link_refilled(link));
                }
            }
            Command::ProbeReply { to, serial } => {
                let waits = self
                    .client(to.connection)
                    .is_some_and(|client| client.connection.awaits_replies(to, serial));
                let answer = if waits { Answer::Counts { messages: 0, consumers: 1 } } else { Answer::Gone };
                self.shared.post.tell(channel, Event::Answer(answer));
            }
            _ => unreachable!("`execute` handles {command:?}"),
        }
    }
}
