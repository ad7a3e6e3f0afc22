//! What an errand does with one message.

use super::{Action, Errand, Home, STEP_BYTES, Shown};
use crate::amqp::{Properties, Refusal};
use crate::message::{View, write_message};
use crate::queue::backlog::span_of;
use crate::queue::departures::Cause;
use crate::queue::schedule::Due;
use crate::queue::{Context, Queue};
use crate::store::Entry;
use crate::topology::{Access, Resource};

/// A step ends once it has copied this much for showing.
const SHOWN_BYTES: usize = 4 << 20;

impl Queue {
    pub(super) fn act(
        &mut self,
        key: usize,
        errand: &mut Errand,
        lane: u8,
        entry: &Entry,
        context: &mut Context,
    ) {
        let age_ms = context.now.clock_ms.saturating_sub(entry.stamp_ms);
        match errand.task.action {
            Action::Show { truncate } => {
                let shown = self.show(errand.walk.index(), lane, entry, truncate, context);
                errand.examined_bytes += shown.flat.len() * (STEP_BYTES / SHOWN_BYTES);
                errand.report.shown.push(shown);
            }
            Action::FindOldest => errand.report.oldest_age_ms = errand.report.oldest_age_ms.max(Some(age_ms)),
            Action::Move(target) => {
                context.routes.queues.clear();
                context.routes.queues.push(target);
                self.send_off(key, errand, lane, entry, &entry.message.view(), context);
            }
            Action::Replay { .. } => {
                let view = entry.message.view();
                let properties = Properties::decode_trusted(view.properties);
                let Some(home) = self.find_home(errand, &properties, context) else { return };
                let mut scratch = std::mem::take(&mut errand.scratch);
                self.send_off(
                    key,
                    errand,
                    lane,
                    entry,
                    &home.revive(view, properties, &mut scratch),
                    context,
                );
                errand.scratch = scratch;
            }
            Action::Cancel if errand.task.dry_run => {}
            Action::Cancel => {
                self.backlog.pull(lane, span_of(entry));
                self.forget(lane, span_of(entry), context);
            }
            // Its time would be the end of it, and there may be a binding by then.
            Action::Release if self.route(&entry.message, Cause::Due, context).is_err() => {
                return errand.report.stayed.no_route += 1;
            }
            Action::Release if errand.task.dry_run => {}
            Action::Release => {
                // A second deadline, long past, sends it the usual way. These rise, so the order is kept.
                self.schedule_again(
                    Due {
                        due_ms: errand.walk.index().min(context.now.clock_ms),
                        lane,
                        position: entry.position,
                    },
                    &entry.message,
                    entry.durable,
                );
                errand.released.push_back(entry.position);
            }
        }
        errand.report.count += 1;
    }

    fn show(&self, index: u64, lane: u8, entry: &Entry, truncate: usize, context: &Context) -> Shown {
        let (view, now, mut flat) = (entry.message.view(), context.now, Vec::new());
        write_message(&mut flat, &View { body: &view.body[..truncate.min(view.body.len())], ..view });
        let by_wall = |clock_ms: u64| clock_ms.saturating_add(now.wall_ms).saturating_sub(now.clock_ms);
        let returns = self.retries.as_ref().and_then(|retries| retries.counts.get(lane, entry.position));
        Shown {
            index,
            flat,
            body_bytes: view.body.len(),
            redelivered: self.stream.is_none() && self.backlog.is_redelivered(lane, entry.position),
            returns: returns.map_or(0, |returns| returns.count),
            age_ms: now.clock_ms.saturating_sub(entry.stamp_ms),
            enqueued_at_ms: by_wall(entry.stamp_ms),
            due_at_ms: self.deadline_of(entry).filter(|_| self.stream.is_none()).map(by_wall),
        }
    }

    /// Moves `entry`, in the form of `view`, to the queues in `context.routes`.
    fn send_off(
        &mut self,
        key: usize,
        errand: &mut Errand,
        lane: u8,
        entry: &Entry,
        view: &View,
        context: &mut Context,
    ) {
        for &target in &context.routes.queues {
            *errand.report.targets.entry(target).or_default() += 1;
        }
        let targets = context.routes.queues.len();
        errand.budget = errand.budget.saturating_sub(targets - 1);
        if !errand.task.dry_run {
            errand.moving += self.move_for_errand(key, lane, entry, view, context);
        }
    }

    /// Leaves a dead letter's targets in `context.routes`, or reports why not.
    fn find_home<'a>(
        &self,
        errand: &mut Errand,
        properties: &Properties<'a>,
        context: &mut Context,
    ) -> Option<Home<'a>> {
        let vhost = self.definition.vhost;
        let Some(home) = properties.headers.and_then(Home::of) else {
            errand.report.stayed.no_origin += 1;
            return None;
        };
        if let Err(refusal) = self.permit(errand, &home, context) {
            errand.report.stopped = Some(refusal);
            return None;
        }
        let Context { topology, routes, .. } = context;
        routes.queues.clear();
        let stayed = match home.queue {
            Some(name) => {
                routes.queues.extend(topology.queue(vhost, name).map(|queue| queue.id));
                &mut errand.report.stayed.no_queue
            }
            None => {
                if let Some(exchange) =
                    topology.exchange(vhost, home.exchange).filter(|exchange| !exchange.internal)
                {
                    // It waited out any `x-delay` before it failed.
                    topology.route_at_once(exchange.id, &[home.key.as_bytes()], properties, routes);
                }
                &mut errand.report.stayed.no_route
            }
        };
        *stayed += u64::from(routes.queues.is_empty());
        (!routes.queues.is_empty()).then_some(home)
    }

    /// The checks of a client's publish. A named queue is reached through the default exchange.
    fn permit(&self, errand: &mut Errand, home: &Home, context: &Context) -> Result<(), Refusal> {
        let Action::Replay { user } = &errand.task.action else { return Ok(()) };
        let (topology, vhost) = (&context.topology, self.definition.vhost);
        let Home { queue, exchange, key } = *home;
        if queue.is_some() || exchange.is_empty() {
            if !errand.may_name_queues {
                topology.check(user, vhost, Access::Write, Resource::Exchange(""))?;
            }
            errand.may_name_queues = true;
            return Ok(());
        }
        if errand.permitted.as_ref().is_some_and(|last| last.0 == exchange && last.1 == key) {
            return Ok(());
        }
        topology.check(user, vhost, Access::Write, Resource::Exchange(exchange))?;
        if topology.exchange(vhost, exchange).is_some_and(|exchange| exchange.is_topic()) {
            topology.check_topic(user, vhost, Access::Write, exchange, key)?;
        }
        errand.permitted = Some((exchange.into(), key.into()));
        Ok(())
    }
}
