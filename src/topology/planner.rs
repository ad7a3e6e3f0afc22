//! The one writer of the topology.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use foldhash::HashMap;

use super::decide::Decision;
use super::{
    Binding, Change, Destination, ExchangeDefinition, ExchangeId, Outcome, Policy, QueueDefinition,
    QueueKind, QueueSettings, Reply, Request, Step, Topology, VhostId, exchange_arguments, limits,
};
use crate::amqp::{FieldTable, Refusal, ReplyCode};
use crate::message::{ConnectionId, QueueId};

/// Turns requests into changes and applies them to its own copy at once. The changes are pending until
/// [`Planner::take_changes`] hands them over or [`Planner::roll_back`] undoes them.
pub struct Planner {
    topology: Topology,
    pending: Vec<Step>,
    next_id: u64,
    queues_per_shard: Vec<usize>,
    argument_bytes: usize,
    policy_bytes: usize,
    is_memory_low: bool,
    exclusive_queues: HashMap<ConnectionId, BTreeSet<QueueId>>,
    admitted: HashMap<ConnectionId, (VhostId, Arc<str>)>,
    connections_per_vhost: HashMap<VhostId, u32>,
    connections_per_user: HashMap<Arc<str>, u32>,
    /// Queues declared in a row mostly have equal settings, and then share them.
    last_settings: Arc<QueueSettings>,
}

impl Planner {
    /// An empty topology, without even a vhost: see [`Planner::first_start`].
    pub fn new(shard_count: u16) -> Self {
        Self {
            topology: Topology::default(),
            pending: Vec::new(),
            next_id: 1,
            queues_per_shard: vec![0; usize::from(shard_count)],
            argument_bytes: 0,
            policy_bytes: 0,
            is_memory_low: false,
            exclusive_queues: HashMap::default(),
            admitted: HashMap::default(),
            connections_per_vhost: HashMap::default(),
            connections_per_user: HashMap::default(),
            last_settings: Arc::default(),
        }
    }

    /// With the pending changes applied.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// All ids given out so far are below this.
    pub fn next_id(&self) -> u64 {
        self.next_id
    }

    /// After a restart: gives out no id below `first_free`.
    pub fn skip_ids(&mut self, first_free: u64) {
        self.next_id = self.next_id.max(first_free);
    }

    /// While it is, nothing new can be declared. The limits on counts allow more than a machine holds.
    pub fn set_memory_low(&mut self, is_low: bool) {
        self.is_memory_low = is_low;
    }

    /// Brings back a stored object, after those it depends on. What policies give it is worked out anew.
    /// Returns false if something it depends on is missing.
    pub fn restore(&mut self, mut change: Change) -> bool {
        match &mut change {
            Change::PutQueue(queue) => self.govern_queue(Arc::make_mut(queue)),
            Change::PutExchange(exchange) => self.govern_exchange(Arc::make_mut(exchange)),
            _ => {}
        }
        self.apply(&change).is_some()
    }

    pub fn pending(&self) -> &[Step] {
        &self.pending
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        self.take_steps().into_iter().map(|step| step.change).collect()
    }

    pub fn take_steps(&mut self) -> Vec<Step> {
        std::mem::take(&mut self.pending)
    }

    /// Undoes all but the first `keep` pending changes. Their ids stay used.
    pub fn roll_back(&mut self, keep: usize) {
        for step in self.pending.split_off(keep).iter().rev() {
            self.apply(&step.undo).expect("an undo fits the state that its change left");
        }
    }

    /// Keeps all that `work` changes, or on an error nothing.
    pub fn atomically<T, E>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, E>) -> Result<T, E> {
        let keep = self.pending.len();
        work(self).inspect_err(|_| self.roll_back(keep))
    }

    /// Carries a request out. Permissions are the caller's business: see [`Topology::authorize`].
    pub fn plan(&mut self, request: &Request) -> Outcome {
        match self.topology.decide(request)? {
            Decision::Nothing(reply) => return Ok(reply),
            Decision::CreateQueue(_) | Decision::CreateExchange { .. } | Decision::Bind(_)
                if self.is_memory_low =>
            {
                return Err(low_on_memory("queue, exchange or binding"));
            }
            Decision::CreateQueue(mut queue) => {
                self.check_room_for(&queue.arguments)?;
                if queue.name.is_empty() {
                    queue.name = generated_name();
                }
                self.topology.find_vhost(queue.vhost)?.policies.check_effort(&queue.name)?;
                let queue = self.create_queue(queue);
                return Ok(Reply::Queue { id: queue.id, name: queue.name.clone(), created: true });
            }
            Decision::CreateExchange { exchange, delayed } => {
                self.check_room_for(&exchange.arguments)?;
                self.topology.find_vhost(exchange.vhost)?.policies.check_effort(&exchange.name)?;
                self.create_exchange(exchange, delayed);
            }
            Decision::Bind(binding) => {
                self.check_room_for(&binding.arguments)?;
                let id = self.new_id();
                self.push(Change::Bind(Arc::new(Binding { id, ..binding })));
            }
            Decision::Unbind(binding) => {
                let doomed = self.unbind_all(vec![binding]);
                self.delete_exchanges(doomed);
            }
            Decision::DeleteQueue(id) => self.delete_queue(id),
            Decision::DeleteExchange(id) => self.delete_exchanges(vec![id]),
            Decision::Admit(vhost, user, connection) => self.admit(vhost, user, connection)?,
            Decision::Release(connection) => self.release(connection),
        }
        Ok(Reply::Done)
    }

    pub(super) fn push(&mut self, change: Change) {
        let undo = self.apply(&change).expect("a planned change fits the topology");
        self.pending.push(Step { change, undo });
    }

    fn apply(&mut self, change: &Change) -> Option<Change> {
        let undo = self.topology.apply_reversibly(change)?;
        self.argument_bytes = self.argument_bytes + argument_bytes(change) - argument_bytes(&undo);
        self.policy_bytes = self.policy_bytes + policy_bytes(change) - policy_bytes(&undo);
        let shard_count = self.queues_per_shard.len() as u16;
        if let Change::PutQueue(old) = &undo {
            self.queues_per_shard[usize::from(old.id.shard(shard_count))] -= 1;
            if let Some(owner) = old.owner
                && let Some(owned) = self.exclusive_queues.get_mut(&owner)
            {
                owned.remove(&old.id);
            }
        }
        if let Change::PutQueue(new) = change {
            self.queues_per_shard[usize::from(new.id.shard(shard_count))] += 1;
            if let Some(owner) = new.owner {
                self.exclusive_queues.entry(owner).or_default().insert(new.id);
            }
        }
        Some(undo)
    }

    pub(super) fn check_room_for(&self, arguments: &FieldTable) -> Result<(), Refusal> {
        let total = self.argument_bytes + arguments.as_table().as_bytes().len();
        super::decide::check_count("bytes of arguments", total, limits::TOTAL_ARGUMENT_BYTES)
    }

    /// What is there can be changed during an alarm too, unless that makes its pattern larger.
    pub(super) fn check_room_for_policy(&self, new: &Policy, old: Option<&Policy>) -> Result<(), Refusal> {
        if self.is_memory_low && old.is_none_or(|old| old.pattern.weight() < new.pattern.weight()) {
            return Err(low_on_memory("policy"));
        }
        Policy::check_total_weight(self.policy_bytes + new.weight() - old.map_or(0, Policy::weight))
    }

    pub(super) fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id - 1
    }

    /// An id that puts the queue with its owner, or else on the shard that has the fewest.
    fn new_queue_id(&mut self, owner: Option<ConnectionId>) -> QueueId {
        let counts = &self.queues_per_shard;
        let emptiest = || (0..counts.len()).min_by_key(|shard| counts[*shard]).unwrap_or(0) as u64;
        let shard = owner.map_or_else(emptiest, |owner| u64::from(owner.shard));
        self.next_id = self.next_id.next_multiple_of(counts.len() as u64) + shard;
        QueueId(self.new_id())
    }

    /// Finds its policies, and works out its settings.
    pub(super) fn govern_queue(&mut self, queue: &mut QueueDefinition) {
        let vhost = self.topology.vhost_by_id(queue.vhost);
        queue.policies =
            vhost.map(|vhost| vhost.policies.for_queue(&queue.name, queue.kind)).unwrap_or_default();
        let settings = QueueSettings::resolve(queue.kind, &queue.arguments, &queue.policies);
        if settings != *self.last_settings {
            self.last_settings = Arc::new(settings);
        }
        queue.settings = self.last_settings.clone();
    }

    pub(super) fn govern_exchange(&self, exchange: &mut ExchangeDefinition) {
        let vhost = self.topology.vhost_by_id(exchange.vhost);
        exchange.policy = vhost.and_then(|vhost| vhost.policies.for_exchange(&exchange.name)).cloned();
        exchange.alternate = exchange_arguments::alternate(&exchange.arguments, exchange.policy.as_deref());
    }

    fn create_queue(&mut self, mut queue: QueueDefinition) -> Arc<QueueDefinition> {
        queue.id = self.new_queue_id(queue.owner);
        self.govern_queue(&mut queue);
        let queue = Arc::new(queue);
        self.push(Change::PutQueue(queue.clone()));
        queue
    }

    pub(super) fn create_exchange(&mut self, mut exchange: ExchangeDefinition, delayed: bool) {
        exchange.id = ExchangeId(self.new_id());
        self.govern_exchange(&mut exchange);
        if delayed {
            let queue = self.create_queue(QueueDefinition {
                vhost: exchange.vhost,
                name: exchange.name.clone(),
                kind: QueueKind::Delay,
                durable: exchange.durable,
                ..QueueDefinition::default()
            });
            exchange.delay_queue = Some(queue.id);
        }
        self.push(Change::PutExchange(Arc::new(exchange)));
    }

    pub(super) fn delete_queue(&mut self, id: QueueId) {
        let doomed = self.unbind_all(self.topology.bindings_to(Destination::Queue(id)).cloned().collect());
        self.push(Change::DeleteQueue(id));
        self.delete_exchanges(doomed);
    }

    /// Deletes them, and the auto-delete exchanges that this leaves without bindings, and so on.
    pub(super) fn delete_exchanges(&mut self, mut doomed: Vec<ExchangeId>) {
        while let Some(id) = doomed.pop() {
            let Some(exchange) = self.topology.exchange_by_id(id) else { continue };
            let delay_queue = exchange.delay_queue;
            let incoming = self.topology.bindings_to(Destination::Exchange(id));
            let bindings = exchange.bindings().chain(incoming.filter(|binding| binding.source != id));
            doomed.extend(self.unbind_all(bindings.cloned().collect()));
            self.push(Change::DeleteExchange(id));
            if let Some(queue) = delay_queue {
                self.push(Change::DeleteQueue(queue));
            }
        }
    }

    /// Returns the auto-delete exchanges that lost their last binding.
    fn unbind_all(&mut self, mut bindings: Vec<Arc<Binding>>) -> Vec<ExchangeId> {
        // Hash order would differ from run to run, and a simulation must replay.
        bindings.sort_unstable_by_key(|binding| binding.id);
        let mut doomed = Vec::new();
        for binding in bindings {
            let source = binding.source;
            self.push(Change::Unbind(binding));
            let exchange = self.topology.exchange_by_id(source);
            if exchange.is_some_and(|exchange| exchange.auto_delete && exchange.bindings.is_empty()) {
                doomed.push(source);
            }
        }
        doomed
    }

    fn admit(&mut self, vhost: VhostId, user: Arc<str>, connection: ConnectionId) -> Result<(), Refusal> {
        // A group of requests is planned a second time when the disk is full.
        if self.admitted.contains_key(&connection) {
            return Ok(());
        }
        let reached =
            |count: Option<&u32>, limit: Option<u32>| limit.filter(|limit| count.unwrap_or(&0) >= limit);
        let found = self.topology.find_vhost(vhost)?;
        let user_limit = self.topology.user(&user).and_then(|user| user.max_connections);
        let text = if let Some(limit) = reached(self.connections_per_vhost.get(&vhost), found.max_connections)
        {
            let name = &found.name;
            format!(
                "access to vhost '{name}' refused for user '{user}': connection limit ({limit}) is reached"
            )
        } else if let Some(limit) = reached(self.connections_per_user.get(&user), user_limit) {
            format!("connection refused for user '{user}': user connection limit ({limit}) is reached")
        } else {
            *self.connections_per_vhost.entry(vhost).or_default() += 1;
            *self.connections_per_user.entry(user.clone()).or_default() += 1;
            self.admitted.insert(connection, (vhost, user));
            return Ok(());
        };
        Err(Refusal::new(ReplyCode::NotAllowed, text))
    }

    fn release(&mut self, connection: ConnectionId) {
        for id in self.exclusive_queues.remove(&connection).unwrap_or_default() {
            self.delete_queue(id);
        }
        if let Some((vhost, user)) = self.admitted.remove(&connection) {
            count_down(&mut self.connections_per_vhost, &vhost);
            count_down(&mut self.connections_per_user, &user);
        }
    }
}

fn low_on_memory(what: &str) -> Refusal {
    Refusal::new(ReplyCode::ResourceError, format!("the broker is low on memory, and takes no new {what}"))
}

fn generated_name() -> Arc<str> {
    let mut random = [0; 16];
    getrandom::fill(&mut random).expect("the kernel has random numbers");
    format!("amq.gen-{}", BASE64_URL_SAFE_NO_PAD.encode(random)).into()
}

fn count_down<K: Eq + Hash>(counts: &mut HashMap<K, u32>, key: &K) {
    match counts.get_mut(key) {
        Some(count) if *count > 1 => *count -= 1,
        _ => _ = counts.remove(key),
    }
}

fn policy_bytes(change: &Change) -> usize {
    if let Change::PutPolicy(policy) = change { policy.weight() } else { 0 }
}

/// The bytes of arguments that a change brings in.
fn argument_bytes(change: &Change) -> usize {
    let size = |arguments: &FieldTable| arguments.as_table().as_bytes().len();
    match change {
        Change::PutQueue(queue) => {
            size(&queue.arguments) + queue.former_arguments.iter().map(size).sum::<usize>()
        }
        Change::PutExchange(exchange) => size(&exchange.arguments),
        Change::Bind(binding) => size(&binding.arguments),
        _ => 0,
    }
}
