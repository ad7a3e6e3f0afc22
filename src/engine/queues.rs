//! The queues that live on this shard, and when each gets to work.

use std::mem;
use std::sync::Arc;

use foldhash::HashMap;

use super::Engine;
use super::alarm_clock::{AlarmClock, Sleeper};
use super::doorway::Doorway;
use crate::message::QueueId;
use crate::queue::errand::{Callback, Task};
use crate::queue::{Event, Queue};
use crate::store::{Lane, LaneKey};
use crate::topology::QueueDefinition;

pub(super) struct Hosted {
    pub queue: Queue,
    pub doorway: Option<Box<Doorway>>,
    alarm_clock: AlarmClock,
    /// It has had commands since it last worked.
    pub is_dirty: bool,
    is_busy: bool,
    /// It has worked since the last report, and some report has named it.
    pub has_news: bool,
    pub was_reported: bool,
}

impl Hosted {
    #[inline]
    pub fn mark(&mut self, dirty: &mut Vec<QueueId>) -> &mut Queue {
        if !mem::replace(&mut self.is_dirty, true) {
            dirty.push(self.queue.id());
        }
        &mut self.queue
    }
}

impl Engine {
    fn hosts(&self, id: QueueId) -> bool {
        self.shared.post.shard_of(id) == self.shard
    }

    pub(super) fn recover_queues(&mut self) {
        let mut lanes = HashMap::<QueueId, Vec<_>>::default();
        for (key, lane) in self.shared.store.take_recovered() {
            lanes.entry(key.queue).or_default().push((key, lane));
        }
        let mut own: Vec<_> =
            self.shared.topology.queues().filter(|queue| self.hosts(queue.id)).cloned().collect();
        own.sort_unstable_by_key(|definition| definition.id);
        for definition in own {
            self.loading.push(definition.id);
            let lanes = lanes.remove(&definition.id).unwrap_or_default();
            self.host(definition, lanes);
        }
    }

    /// False while some queue is still reading back what it needs before its first command.
    pub(super) fn load(&mut self) -> bool {
        if self.loading.is_empty() {
            return true;
        }
        // Every queue is dirty until its first work, so no wake-up is lost here.
        while self.shared.store.next_woken().is_some() {}
        let shared = &mut self.shared;
        self.loading.retain(|id| self.queues.get_mut(id).is_some_and(|hosted| !hosted.queue.load(shared)));
        if !self.loading.is_empty() {
            return false;
        }
        self.loading = Vec::new();
        self.work_dirty();
        for envelope in mem::take(&mut self.early_mail) {
            self.post(envelope, self.shared.now);
        }
        true
    }

    fn host(&mut self, definition: Arc<QueueDefinition>, lanes: Vec<(LaneKey, Lane)>) {
        let (id, queue) = (definition.id, Queue::new(definition, lanes, &mut self.shared));
        let hosted = Hosted {
            queue,
            doorway: None,
            alarm_clock: AlarmClock::default(),
            is_dirty: false,
            is_busy: false,
            has_news: false,
            was_reported: false,
        };
        self.queues.insert(id, Box::new(hosted));
        self.mark_dirty(id);
    }

    pub(super) fn put_queue(&mut self, definition: &Arc<QueueDefinition>) {
        if let Some(hosted) = self.queues.get_mut(&definition.id) {
            hosted.mark(&mut self.dirty).reconfigure(definition.clone(), &mut self.shared);
        } else if self.hosts(definition.id) {
            self.host(definition.clone(), Vec::new());
        }
    }

    pub(super) fn delete_queue(&mut self, id: QueueId) {
        if let Some(mut hosted) = self.queues.remove(&id) {
            hosted.alarm_clock.cancel(&mut self.wheel);
            self.note_deleted(hosted.queue.definition(), hosted.queue.counters(), hosted.was_reported);
            hosted.queue.delete(&mut self.shared);
            if let Some(doorway) = hosted.doorway {
                self.dismiss(*doorway);
            }
        }
    }

    /// The callback is dropped uncalled if the queue is gone, or goes before the errand ends.
    pub fn start_errand(&mut self, id: QueueId, task: Task, callback: Callback) {
        if let Some(hosted) = self.queues.get_mut(&id) {
            hosted.mark(&mut self.dirty).start_errand(task, callback, &self.shared);
        }
    }

    pub(super) fn mark_dirty(&mut self, id: QueueId) {
        if let Some(hosted) = self.queues.get_mut(&id) {
            hosted.is_busy = false;
            hosted.mark(&mut self.dirty);
        }
    }

    pub(super) fn wake_queue(&mut self, id: QueueId) {
        if let Some(hosted) = self.queues.get_mut(&id) {
            hosted.alarm_clock.cancel(&mut self.wheel);
            hosted.mark(&mut self.dirty);
        }
    }

    pub(super) fn work_dirty(&mut self) {
        let mut dirty = mem::take(&mut self.dirty);
        dirty.drain(..).for_each(|id| self.work(id));
        self.dirty = dirty;
    }

    /// Lets a queue work, if it has anything new.
    pub(super) fn work(&mut self, id: QueueId) {
        let Some(mut hosted) = self.queues.get_mut(&id).filter(|hosted| hosted.is_dirty) else { return };
        if hosted.doorway.is_some() {
            self.admit(id);
            hosted = self.queues.get_mut(&id).expect("only the topology removes a queue");
        }
        hosted.is_dirty = false;
        if !mem::replace(&mut hosted.has_news, true) {
            self.news.changed.push_back(id);
        }
        if hosted.queue.work(&mut self.shared) && !mem::replace(&mut hosted.is_busy, true) {
            self.busy.push(id);
        }
        let deadline = hosted.queue.deadline().filter(|_| !self.shared.is_stopping);
        hosted.alarm_clock.set(deadline, Sleeper::Queue(id), &mut self.wheel);
    }

    pub(super) fn confirm_moves(&mut self, id: QueueId, events: &[Event]) {
        let mut queue = self.queues.get_mut(&id).map(|hosted| hosted.mark(&mut self.dirty));
        for event in events {
            match (event, &mut queue) {
                (&Event::Confirmed { first, count, accepted }, queue) => {
                    self.shared.unconfirmed -= u64::from(count);
                    if let Some(queue) = queue {
                        queue.confirmed(first, count, accepted, &mut self.shared);
                    }
                }
                (Event::Wake, Some(queue)) => queue.woken(),
                _ => {}
            }
        }
    }
}
