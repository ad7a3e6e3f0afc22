//! One copy of the topology: its tables, how a change alters them, and look-ups.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::ops::Deref;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{
    Binding, Change, Defaults, Destination, ExchangeDefinition, ExchangeId, Permission, PolicyBook,
    QueueDefinition, QueueKind, TopicPermission, User, VhostDefinition, VhostId,
};
use crate::amqp::{Refusal, ReplyCode};
use crate::message::{ConnectionId, QueueId};
use crate::routing::Router;

/// The global parameter that holds it.
pub const CLUSTER_NAME: &str = "cluster_name";

type ByName<T> = HashMap<Arc<str>, T>;

#[derive(Clone, Default)]
pub struct Vhost {
    pub definition: Arc<VhostDefinition>,
    pub(super) queues: ByName<QueueId>,
    pub(super) exchanges: ByName<ExchangeId>,
    pub(super) permissions: ByName<Arc<Permission>>,
    /// By user, then by exchange.
    pub(super) topic_permissions: ByName<ByName<Arc<TopicPermission>>>,
    pub policies: PolicyBook,
}

impl Deref for Vhost {
    type Target = VhostDefinition;

    fn deref(&self) -> &VhostDefinition {
        &self.definition
    }
}

impl Vhost {
    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    pub fn exchange_count(&self) -> usize {
        self.exchanges.len()
    }

    pub fn permission(&self, user: &str) -> Option<&Arc<Permission>> {
        self.permissions.get(user)
    }

    pub fn permissions(&self) -> impl Iterator<Item = &Arc<Permission>> {
        self.permissions.values()
    }

    pub fn topic_permissions(&self) -> impl Iterator<Item = &Arc<TopicPermission>> {
        self.topic_permissions.values().flat_map(HashMap::values)
    }
}

#[derive(Clone)]
pub struct Exchange {
    pub definition: Arc<ExchangeDefinition>,
    pub(super) router: Router<Destination>,
    pub(super) bindings: HashSet<Arc<Binding>>,
}

impl Deref for Exchange {
    type Target = ExchangeDefinition;

    fn deref(&self) -> &ExchangeDefinition {
        &self.definition
    }
}

impl Exchange {
    /// Those of which it is the source.
    pub fn bindings(&self) -> impl ExactSizeIterator<Item = &Arc<Binding>> {
        self.bindings.iter()
    }
}

#[derive(Clone, Default)]
pub struct Topology {
    version: u64,
    access_version: u64,
    defaults: Arc<Defaults>,
    vhosts: HashMap<VhostId, Vhost>,
    vhost_names: ByName<VhostId>,
    users: ByName<Arc<User>>,
    parameters: BTreeMap<Arc<str>, Arc<str>>,
    queues: HashMap<QueueId, Arc<QueueDefinition>>,
    exchanges: HashMap<ExchangeId, Exchange>,
    incoming: HashMap<Destination, HashSet<Arc<Binding>>>,
    binding_count: usize,
}

impl Topology {
    /// Applies the planner's next change. A vhost's deletion may come before those of what it holds.
    pub fn apply(&mut self, change: &Change) {
        self.apply_reversibly(change);
    }

    /// Gives up the room of deleted objects.
    pub fn shrink(&mut self) {
        self.queues.shrink_to_fit();
        self.exchanges.shrink_to_fit();
        self.incoming.shrink_to_fit();
        for vhost in self.vhosts.values_mut() {
            vhost.queues.shrink_to_fit();
            vhost.exchanges.shrink_to_fit();
        }
    }

    /// Applies a change and returns its opposite, or `None` if what it refers to is not there.
    pub(super) fn apply_reversibly(&mut self, change: &Change) -> Option<Change> {
        self.version += 1;
        Some(match change {
            Change::PutQueue(queue) => {
                if queue.kind != QueueKind::Delay {
                    self.vhosts.get_mut(&queue.vhost)?.queues.insert(queue.name.clone(), queue.id);
                }
                let old = self.queues.insert(queue.id, queue.clone());
                old.map_or(Change::DeleteQueue(queue.id), Change::PutQueue)
            }
            Change::DeleteQueue(id) => {
                let queue = self.queues.remove(id)?;
                if queue.kind != QueueKind::Delay {
                    self.vhosts.get_mut(&queue.vhost)?.queues.remove(&queue.name);
                }
                Change::PutQueue(queue)
            }
            Change::PutExchange(exchange) => self.put_exchange(exchange)?,
            Change::DeleteExchange(id) => {
                let exchange = self.exchanges.remove(id)?.definition;
                self.vhosts.get_mut(&exchange.vhost)?.exchanges.remove(&exchange.name);
                Change::PutExchange(exchange)
            }
            Change::Bind(binding) => self.bind(binding)?,
            Change::Unbind(binding) => self.unbind(binding)?,
            Change::PutPolicy(policy) => {
                let old = self.vhosts.get_mut(&policy.vhost)?.policies.insert(policy);
                let delete = Change::DeletePolicy(policy.vhost, policy.class, policy.name.clone());
                old.map_or(delete, Change::PutPolicy)
            }
            Change::DeletePolicy(vhost, class, name) => {
                Change::PutPolicy(self.vhosts.get_mut(vhost)?.policies.remove(*class, name)?)
            }
            Change::PutParameter(name, value) => match self.parameters.insert(name.clone(), value.clone()) {
                Some(old) => Change::PutParameter(name.clone(), old),
                None => Change::DeleteParameter(name.clone()),
            },
            Change::DeleteParameter(name) => {
                Change::PutParameter(name.clone(), self.parameters.remove(name)?)
            }
            _ => self.change_access(change)?,
        })
    }

    fn change_access(&mut self, change: &Change) -> Option<Change> {
        self.access_version += 1;
        Some(match change {
            Change::SetDefaults(defaults) => {
                Change::SetDefaults(std::mem::replace(&mut self.defaults, defaults.clone()))
            }
            Change::PutVhost(vhost) => {
                let existed = self.vhost_names.insert(vhost.name.clone(), vhost.id).is_some();
                let held = &mut self.vhosts.entry(vhost.id).or_default().definition;
                let old = std::mem::replace(held, vhost.clone());
                if existed { Change::PutVhost(old) } else { Change::DeleteVhost(vhost.id) }
            }
            Change::DeleteVhost(id) => {
                let vhost = self.vhosts.remove(id)?.definition;
                self.vhost_names.remove(&vhost.name);
                Change::PutVhost(vhost)
            }
            Change::PutUser(user) => {
                let old = self.users.insert(user.name.clone(), user.clone());
                old.map_or(Change::DeleteUser(user.name.clone()), Change::PutUser)
            }
            Change::DeleteUser(name) => Change::PutUser(self.users.remove(name)?),
            Change::PutPermission(grant) => {
                let old =
                    self.vhosts.get_mut(&grant.vhost)?.permissions.insert(grant.user.clone(), grant.clone());
                old.map_or(Change::DeletePermission(grant.vhost, grant.user.clone()), Change::PutPermission)
            }
            Change::DeletePermission(vhost, user) => {
                Change::PutPermission(self.vhosts.get_mut(vhost)?.permissions.remove(user)?)
            }
            Change::PutTopicPermission(grant) => {
                let (vhost, user, exchange) = (grant.vhost, grant.user.clone(), grant.exchange.clone());
                let grants = self.vhosts.get_mut(&vhost)?.topic_permissions.entry(user.clone()).or_default();
                let old = grants.insert(exchange.clone(), grant.clone());
                old.map_or(
                    Change::DeleteTopicPermission { vhost, user, exchange },
                    Change::PutTopicPermission,
                )
            }
            Change::DeleteTopicPermission { vhost, user, exchange } => {
                let by_user = &mut self.vhosts.get_mut(vhost)?.topic_permissions;
                let old = by_user.get_mut(user)?.remove(exchange)?;
                if by_user[user].is_empty() {
                    by_user.remove(user);
                }
                Change::PutTopicPermission(old)
            }
            _ => unreachable!("not a change of access"),
        })
    }

    fn put_exchange(&mut self, definition: &Arc<ExchangeDefinition>) -> Option<Change> {
        self.vhosts.get_mut(&definition.vhost)?.exchanges.insert(definition.name.clone(), definition.id);
        Some(match self.exchanges.entry(definition.id) {
            Entry::Occupied(mut held) => {
                Change::PutExchange(std::mem::replace(&mut held.get_mut().definition, definition.clone()))
            }
            Entry::Vacant(place) => {
                let router = Router::new(definition.kind, &definition.arguments);
                place.insert(Exchange {
                    definition: definition.clone(),
                    router,
                    bindings: HashSet::default(),
                });
                Change::DeleteExchange(definition.id)
            }
        })
    }

    fn bind(&mut self, binding: &Arc<Binding>) -> Option<Change> {
        let name = self.ring_name(binding.destination)?;
        let source = self.exchanges.get_mut(&binding.source)?;
        source.bindings.insert(binding.clone()).then_some(())?;
        source.router.bind(&binding.key, &binding.arguments, binding.destination, &name);
        self.incoming.entry(binding.destination).or_default().insert(binding.clone());
        self.binding_count += 1;
        Some(Change::Unbind(binding.clone()))
    }

    fn unbind(&mut self, binding: &Arc<Binding>) -> Option<Change> {
        let name = self.ring_name(binding.destination)?;
        let source = self.exchanges.get_mut(&binding.source)?;
        let binding = source.bindings.take(binding)?;
        source.router.unbind(&binding.key, &binding.arguments, binding.destination, &name);
        let incoming = self.incoming.get_mut(&binding.destination)?;
        incoming.remove(&binding);
        if incoming.is_empty() {
            self.incoming.remove(&binding.destination);
        }
        self.binding_count -= 1;
        Some(Change::Bind(binding))
    }

    /// A consistent hash places destinations by name. No name has a line break, so this one tells an
    /// exchange from a queue of the same name.
    fn ring_name(&self, destination: Destination) -> Option<Arc<str>> {
        let name = self.destination_name(destination)?;
        Some(match destination {
            Destination::Queue(_) => name.clone(),
            Destination::Exchange(_) => format!("\n{name}").into(),
        })
    }

    /// Moves with every change.
    #[inline]
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Moves when vhosts, users or permissions do.
    #[inline]
    pub fn access_version(&self) -> u64 {
        self.access_version
    }

    pub fn defaults(&self) -> &Defaults {
        &self.defaults
    }

    pub fn cluster_name(&self) -> String {
        let set = self.parameters.get(CLUSTER_NAME).and_then(|json| serde_json::from_str(json).ok());
        set.unwrap_or_else(|| self.defaults.cluster_name.clone())
    }

    /// Global parameters, with their values as JSON text.
    pub fn parameters(&self) -> &BTreeMap<Arc<str>, Arc<str>> {
        &self.parameters
    }

    pub fn user(&self, name: &str) -> Option<&Arc<User>> {
        self.users.get(name)
    }

    pub fn users(&self) -> impl ExactSizeIterator<Item = &Arc<User>> {
        self.users.values()
    }

    pub fn vhost(&self, name: &str) -> Option<&Vhost> {
        self.vhosts.get(self.vhost_names.get(name)?)
    }

    #[inline]
    pub fn vhost_by_id(&self, id: VhostId) -> Option<&Vhost> {
        self.vhosts.get(&id)
    }

    pub fn vhosts(&self) -> impl ExactSizeIterator<Item = &Vhost> {
        self.vhosts.values()
    }

    /// Empty if it has been deleted.
    pub fn vhost_name(&self, id: VhostId) -> &str {
        self.vhost_by_id(id).map_or("", |vhost| &vhost.name)
    }

    pub fn queue(&self, vhost: VhostId, name: &str) -> Option<&Arc<QueueDefinition>> {
        self.queues.get(self.vhosts.get(&vhost)?.queues.get(name)?)
    }

    #[inline]
    pub fn queue_by_id(&self, id: QueueId) -> Option<&Arc<QueueDefinition>> {
        self.queues.get(&id)
    }

    /// All of them, the hidden queues of delayed exchanges too.
    pub fn queues(&self) -> impl ExactSizeIterator<Item = &Arc<QueueDefinition>> {
        self.queues.values()
    }

    /// Those that clients can see.
    pub fn queues_in<'a>(&'a self, vhost: &'a Vhost) -> impl Iterator<Item = &'a Arc<QueueDefinition>> {
        vhost.queues.values().map(|id| &self.queues[id])
    }

    pub fn exchange(&self, vhost: VhostId, name: &str) -> Option<&Exchange> {
        self.exchanges.get(self.vhosts.get(&vhost)?.exchanges.get(name)?)
    }

    #[inline]
    pub fn exchange_by_id(&self, id: ExchangeId) -> Option<&Exchange> {
        self.exchanges.get(&id)
    }

    pub fn exchanges(&self) -> impl ExactSizeIterator<Item = &Exchange> {
        self.exchanges.values()
    }

    pub fn exchanges_in<'a>(&'a self, vhost: &'a Vhost) -> impl Iterator<Item = &'a Exchange> {
        vhost.exchanges.values().map(|id| &self.exchanges[id])
    }

    pub fn bindings_to(&self, destination: Destination) -> impl Iterator<Item = &Arc<Binding>> {
        self.incoming.get(&destination).into_iter().flatten()
    }

    pub fn binding_count(&self) -> usize {
        self.binding_count
    }

    pub fn destination_name(&self, destination: Destination) -> Option<&Arc<str>> {
        match destination {
            Destination::Queue(id) => Some(&self.queue_by_id(id)?.name),
            Destination::Exchange(id) => Some(&self.exchange_by_id(id)?.definition.name),
        }
    }

    /// "queue 'orders' in vhost '/'", as error texts name things.
    pub fn describe(&self, what: &str, vhost: VhostId, name: &str) -> String {
        format!("{what} '{name}' in vhost '{}'", self.vhost_name(vhost))
    }

    pub fn describe_queue(&self, queue: &QueueDefinition) -> String {
        self.describe("queue", queue.vhost, &queue.name)
    }

    pub fn find_vhost(&self, id: VhostId) -> Result<&Vhost, Refusal> {
        self.vhost_by_id(id).ok_or_else(|| Refusal::not_found("the vhost has been deleted"))
    }

    /// A queue that `connection` may use. Without one, only queues that are not exclusive qualify.
    pub fn find_queue(
        &self,
        vhost: VhostId,
        name: &str,
        connection: Option<ConnectionId>,
    ) -> Result<&Arc<QueueDefinition>, Refusal> {
        match self.queue(vhost, name) {
            None => Err(Refusal::not_found(self.describe("no queue", vhost, name))),
            Some(queue) if queue.owner.is_some() && queue.owner != connection => Err(self.locked(queue)),
            Some(queue) => Ok(queue),
        }
    }

    pub fn find_exchange(&self, vhost: VhostId, name: &str) -> Result<&Exchange, Refusal> {
        self.exchange(vhost, name)
            .ok_or_else(|| Refusal::not_found(self.describe("no exchange", vhost, name)))
    }

    pub(super) fn locked(&self, queue: &QueueDefinition) -> Refusal {
        let queue = self.describe("queue", queue.vhost, &queue.name);
        Refusal::new(
            ReplyCode::ResourceLocked,
            format!(
                "cannot obtain exclusive access to locked {queue}. It could be originally declared on another \
                 connection or the exclusive property value does not match that of the original declaration."
            ),
        )
    }
}
