//! What an operator does with the messages inside a queue: shows, moves, replays, cancels or releases them.
//!
//! An errand is one bounded step of such work. It shares the queue's turns with the traffic, and ends in a
//! report whose cursor starts the next step. Nothing is kept between steps, so a caller may just walk away.

mod actions;
mod filter;
mod replay;
mod task;
mod walk;

use std::collections::VecDeque;
use std::task::Poll;

use slab::Slab;

pub use self::filter::Filter;
pub use self::replay::Home;
pub use self::task::{Action, Cursor, Report, Shown, Stayed, Task};
use self::walk::Walk;
use super::{Context, Event, Origin, Queue};
use crate::amqp::{Refusal, ReplyCode};
use crate::message::QueueId;
use crate::store::Read;
use crate::topology::QueueKind;

/// The most that one errand examines, in messages and in bytes.
const STEP_MESSAGES: u64 = 50_000;
const STEP_BYTES: usize = 64 << 20;
/// What a queue's errands may do in one turn. A small message costs one unit.
const TURN_UNITS: usize = 512;
const UNIT_BYTES: usize = 2048;
/// The units of the moves that may be under way, counted for each target.
const MOVING_UNITS: usize = 2048;

/// Is dropped uncalled if the queue is deleted first.
pub type Callback = Box<dyn FnOnce(Report)>;

struct Errand {
    task: Task,
    walk: Walk,
    report: Report,
    callback: Callback,
    examined_bytes: usize,
    /// The units that it has left in this turn.
    budget: usize,
    /// The units of its moves that await a confirm.
    moving: usize,
    /// The positions of released delays that may not have left yet.
    released: VecDeque<u64>,
    /// What a replay's user was found to be allowed: named queues, and the last exchange and key.
    may_name_queues: bool,
    permitted: Option<(String, String)>,
    scratch: [Vec<u8>; 2],
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Walking,
    /// Until what it sent off has arrived.
    Draining,
    /// Until the store has reached this ticket.
    Syncing(u64),
}

#[derive(Default)]
pub(super) struct Errands(Slab<Errand>);

/// How a move that an errand began has ended.
pub(super) enum Arrival {
    Accepted,
    /// The target is full or deleted, and the message is back in its place.
    Returned(QueueId),
    /// One of several targets is full. The others have the message, so the queue keeps trying that one.
    Delayed(QueueId),
}

pub(super) fn units(bytes: usize) -> usize {
    1 + bytes / UNIT_BYTES
}

impl Queue {
    /// [`Queue::work`] must follow.
    pub fn start_errand(&mut self, mut task: Task, callback: Callback, context: &Context) {
        let mut cursor = task.cursor.take().unwrap_or_else(|| self.first_cursor(&context.store));
        let by_due = self.definition.kind == QueueKind::Delay
            && (task.action != Action::Cancel || task.filter.message_id.is_some());
        if !by_due {
            self.skip(&mut cursor, task.offset, &context.store);
        }
        let report = Report { total: cursor.total, ..Report::default() };
        let errand = Errand {
            walk: Walk::new(cursor, by_due, task.filter.message_id.as_deref()),
            task,
            report,
            callback,
            examined_bytes: 0,
            budget: 0,
            moving: 0,
            released: VecDeque::new(),
            may_name_queues: false,
            permitted: None,
            scratch: Default::default(),
            stage: Stage::Walking,
        };
        self.errands.get_or_insert_default().0.insert(errand);
    }

    /// True asks for another turn.
    #[inline]
    pub(super) fn run_errands(&mut self, context: &mut Context) -> bool {
        self.errands.take().is_some_and(|errands| self.advance_all(errands, context))
    }

    #[cold]
    fn advance_all(&mut self, mut errands: Box<Errands>, context: &mut Context) -> bool {
        let share = TURN_UNITS.div_ceil(errands.0.len());
        let (mut more, mut finished) = (false, Vec::new());
        for (key, errand) in &mut errands.0 {
            errand.budget = share;
            let count = errand.report.count;
            if errand.stage == Stage::Walking && self.walk_on(key, errand, context).is_ready() {
                errand.stage = Stage::Draining;
            }
            // The schedule writes a release down in its next turn.
            let has_released = errand.task.action == Action::Release && errand.report.count > count;
            more |= errand.budget == 0 || has_released;
            if !has_released && self.wind_up(errand, context) {
                finished.push(key);
            }
        }
        for key in finished {
            let Errand { report, callback, .. } = errands.0.remove(key);
            callback(report);
        }
        self.errands = (!errands.0.is_empty()).then_some(errands);
        more
    }

    /// `Pending` with budget left means that the disk or a confirm will wake the queue.
    fn walk_on(&mut self, key: usize, errand: &mut Errand, context: &mut Context) -> Poll<()> {
        if context.is_stopping {
            errand.report.stopped = Some(Refusal::new(ReplyCode::ConnectionForced, "the broker is stopping"));
        }
        while errand.report.stopped.is_none() {
            if errand.budget == 0 || errand.moving >= MOVING_UNITS {
                return Poll::Pending;
            }
            let next = std::task::ready!(errand.walk.front(self, &mut errand.budget, &mut context.store));
            let Some((lane, entry)) = next else { break };
            let Report { count, examined, .. } = errand.report;
            if count >= errand.task.limit || examined >= STEP_MESSAGES || errand.examined_bytes >= STEP_BYTES
            {
                errand.report.cursor = Some(errand.walk.cursor().clone());
                break;
            }
            errand.budget = errand.budget.saturating_sub(units(entry.message.flat_len()));
            errand.examined_bytes += entry.message.flat_len();
            errand.report.examined += 1;
            if errand.task.filter.matches(&entry.message.view()) {
                self.act(key, errand, lane, &entry, context);
            }
            errand.walk.pass(entry.position, errand.task.action == Action::FindOldest);
        }
        Poll::Ready(())
    }

    /// True once all that the errand did is on disk.
    fn wind_up(&mut self, errand: &mut Errand, context: &mut Context) -> bool {
        if context.is_stopping {
            errand.released.clear();
        }
        while let Some((&position, lane)) = errand.released.front().zip(self.backlog.lane(0))
            && matches!(context.store.read(lane, position), Read::End)
        {
            errand.released.pop_front();
        }
        if errand.stage == Stage::Draining && errand.moving == 0 && errand.released.is_empty() {
            // Even a cancel that found nothing waits: another may have taken its message a moment ago.
            let must_sync = errand.task.changes_messages() && self.definition.is_stored();
            errand.stage = Stage::Syncing(if must_sync { context.store.ticket() } else { 0 });
            if must_sync {
                context.after_sync.push((Origin::Queue(self.id()), Event::Wake));
            }
        }
        matches!(errand.stage, Stage::Syncing(ticket) if ticket <= context.store.synced())
    }

    pub(super) fn errand_arrived(&mut self, key: usize, weight: usize, arrival: Arrival, context: &Context) {
        let errand = &mut self.errands.as_mut().expect("an errand outlives its moves").0[key];
        errand.moving -= weight;
        let (Arrival::Returned(target) | Arrival::Delayed(target)) = arrival else { return };
        let report = &mut errand.report;
        if matches!(arrival, Arrival::Returned(_)) {
            report.count -= 1;
            report.targets.entry(target).and_modify(|count| *count -= 1);
        }
        report.cursor = None;
        report.stopped.get_or_insert_with(|| match context.topology.queue_by_id(target) {
            Some(queue) => {
                Refusal::precondition(format!("{} is full", context.topology.describe_queue(queue)))
            }
            None => Refusal::not_found("a target queue has been deleted"),
        });
    }
}
