//! Where publishes wait while a full queue cannot tell whether to refuse them.
//!
//! A consumer under a channel-wide prefetch must ask its channel before it takes a message. For that round
//! trip the queue only seems full, so publishes line up here, and so do the requests that came after them.
//! The same holds after a start, until the queue has put its messages back into their retry pauses.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use super::Engine;
use crate::message::{Message, QueueId};
use crate::queue::{Answer, ChannelId, Context, Event, Intake, MESSAGE_CHARGE, Operation, Origin, Queue};

/// With more than this waiting the consumers are not keeping up, and the queue counts as full.
const WAITING_BYTES: usize = 16 << 20;

pub(super) struct Publish {
    pub origin: Origin,
    pub message: Message,
    pub durable: bool,
    pub needs_room: bool,
}

impl Publish {
    #[inline(always)]
    pub fn enter(&self, queue: &mut Queue, context: &mut Context) -> Intake {
        let is_turned_down = match self.origin {
            Origin::Channel(_) => false,
            Origin::Queue(_) if self.needs_room => !queue.has_room_for(&self.message, context),
            Origin::Queue(source) => context.is_refusing(source, queue.id()),
        };
        if is_turned_down {
            return Intake { refused: true, durable: false };
        }
        let intake = queue.publish(self.origin, &self.message, self.durable, context);
        if let (true, false, Origin::Queue(source)) = (intake.refused, self.needs_room, self.origin) {
            context.begin_refusing(source, queue.id());
        }
        intake
    }

    fn charge(&self) -> usize {
        self.message.flat_len() + MESSAGE_CHARGE
    }
}

/// A queue that was deleted meanwhile drops a client's message, as if that had come a moment later.
/// A move goes back to its source, to be routed again.
pub(super) fn without_queue(origin: Origin) -> Intake {
    Intake { refused: matches!(origin, Origin::Queue(_)), durable: false }
}

/// The outcome of one confirm, shared by its waiting publishes. The last to let go of it sends the confirm.
#[derive(Default)]
pub(super) struct Ballot {
    outcome: Cell<Intake>,
    confirm: Cell<Option<(Origin, u64)>>,
}

enum Waiter {
    Publish(Publish, Rc<Ballot>),
    Request(ChannelId, Operation),
}

#[derive(Default)]
pub(super) struct Doorway {
    line: VecDeque<Waiter>,
    bytes: usize,
}

impl Engine {
    fn doorway(&mut self, id: QueueId) -> &mut Doorway {
        self.queues.get_mut(&id).expect("the caller found it").doorway.get_or_insert_default()
    }

    #[cold]
    pub(super) fn hold_publish(&mut self, id: QueueId, publish: Publish, ballot: &Rc<Ballot>) {
        let doorway = self.doorway(id);
        doorway.bytes += publish.charge();
        doorway.line.push_back(Waiter::Publish(publish, ballot.clone()));
    }

    #[cold]
    pub(super) fn hold_request(&mut self, id: QueueId, channel: ChannelId, operation: &Operation) {
        self.doorway(id).line.push_back(Waiter::Request(channel, operation.clone()));
    }

    #[cold]
    pub(super) fn close_ballot(
        &mut self,
        ballot: Rc<Ballot>,
        origin: Origin,
        sequence: u64,
        outcome: Intake,
    ) {
        ballot.confirm.set(Some((origin, sequence)));
        self.vote(ballot, outcome);
    }

    fn vote(&mut self, ballot: Rc<Ballot>, mut outcome: Intake) {
        outcome |= ballot.outcome.get();
        ballot.outcome.set(outcome);
        if let Some((origin, sequence)) = Rc::into_inner(ballot).and_then(|ballot| ballot.confirm.get()) {
            self.confirm(origin, sequence, outcome);
        }
    }

    /// Lets the line go on, up to the next publish that the queue cannot decide on.
    #[cold]
    pub(super) fn admit(&mut self, id: QueueId) {
        while let Some(hosted) = self.queues.get_mut(&id)
            && let Some(doorway) = &mut hosted.doorway
        {
            let (queue, context) = (&mut hosted.queue, &mut self.shared);
            let next = doorway.line.pop_front_if(|waiter| match waiter {
                Waiter::Publish(publish, _) if doorway.bytes <= WAITING_BYTES => {
                    !queue.is_undecided_on(&publish.message, context)
                }
                _ => true,
            });
            match next {
                Some(Waiter::Publish(publish, ballot)) => {
                    doorway.bytes -= publish.charge();
                    let outcome = publish.enter(queue, context);
                    self.vote(ballot, outcome);
                }
                Some(Waiter::Request(channel, operation)) => {
                    // The caller lets it work again, and sees then whether it has more to do.
                    queue.work(context);
                    queue.operate(channel, &operation, context);
                }
                None if doorway.line.is_empty() => hosted.doorway = None,
                None => return,
            }
        }
    }

    /// Its queue was deleted.
    pub(super) fn dismiss(&mut self, doorway: Doorway) {
        for waiter in doorway.line {
            match waiter {
                Waiter::Publish(publish, ballot) => self.vote(ballot, without_queue(publish.origin)),
                Waiter::Request(channel, _) => self.shared.post.tell(channel, Event::Answer(Answer::Gone)),
            }
        }
    }
}
