//! Judges a request against the topology as it is, without changing anything.

use std::sync::Arc;

use super::exchange_arguments::{self, ALTERNATE};
use super::values::{assert_same, assert_same_argument};
use super::{
    Binding, BindingRequest, Destination, ExchangeDefinition, ExchangeId, Outcome, QueueDefinition,
    QueueKind, Reply, Request, Topology, VhostId, arguments, limits, strip_line_breaks,
};
use crate::amqp::{FieldTable, Refusal};
use crate::message::{ConnectionId, QueueId};

/// What a valid request comes to. New objects still lack their ids and what policies give them.
pub(super) enum Decision {
    Nothing(Reply),
    CreateExchange { exchange: ExchangeDefinition, delayed: bool },
    DeleteExchange(ExchangeId),
    CreateQueue(QueueDefinition),
    DeleteQueue(QueueId),
    Bind(Binding),
    Unbind(Arc<Binding>),
    Admit(VhostId, Arc<str>, ConnectionId),
    Release(ConnectionId),
}

const DONE: Result<Decision, Refusal> = Ok(Decision::Nothing(Reply::Done));

impl Topology {
    /// The outcome, if the request would change nothing. A shard then spares itself the trip to the planner.
    pub fn answer_locally(&self, request: &Request) -> Option<Outcome> {
        match self.decide(request) {
            Ok(Decision::Nothing(reply)) => Some(Ok(reply)),
            Ok(_) => None,
            Err(refusal) => Some(Err(refusal)),
        }
    }

    pub(super) fn decide(&self, request: &Request) -> Result<Decision, Refusal> {
        match *request {
            Request::DeclareExchange {
                vhost,
                ref name,
                ref kind,
                durable,
                auto_delete,
                internal,
                ref arguments,
            } => {
                let flags = [durable, auto_delete, internal];
                self.decide_exchange(vhost, &strip_line_breaks(name), kind, flags, arguments)
            }
            Request::DeleteExchange { vhost, ref name, if_unused } => {
                self.decide_exchange_deletion(vhost, &strip_line_breaks(name), if_unused)
            }
            Request::DeclareQueue {
                vhost,
                ref name,
                durable,
                auto_delete,
                exclusive,
                connection,
                ref arguments,
            } => self.decide_queue(QueueDefinition {
                vhost,
                name: strip_line_breaks(name).into(),
                durable: durable && !exclusive,
                auto_delete,
                owner: connection.filter(|_| exclusive),
                arguments: arguments.clone(),
                ..QueueDefinition::default()
            }),
            Request::DeleteQueue { id } => {
                self.queue_by_id(id).map_or(DONE, |_| Ok(Decision::DeleteQueue(id)))
            }
            Request::Bind(ref binding) => self.decide_bind(binding),
            Request::Unbind(ref binding) => self.decide_unbind(binding),
            Request::Admit { vhost, ref user, connection } => {
                self.may_enter(user, vhost)?;
                Ok(Decision::Admit(vhost, user.as_str().into(), connection))
            }
            Request::ConnectionGone(connection) => Ok(Decision::Release(connection)),
        }
    }

    fn decide_exchange(
        &self,
        vhost: VhostId,
        name: &str,
        kind: &str,
        [durable, auto_delete, internal]: [bool; 3],
        arguments: &FieldTable,
    ) -> Result<Decision, Refusal> {
        let subject = &|| self.describe("exchange", vhost, name);
        exchange_arguments::check_kind_exists(kind)?;
        check_not_default(name)?;
        if let Some(current) = self.exchange(vhost, name) {
            assert_same("type", current.kind_name(), kind, subject)?;
            assert_same("durable", current.durable, durable, subject)?;
            assert_same("auto_delete", current.auto_delete, auto_delete, subject)?;
            assert_same("internal", current.internal, internal, subject)?;
            assert_same_argument(ALTERNATE, &current.arguments, arguments, subject)?;
            return DONE;
        }
        self.find_vhost(vhost)?;
        check_not_reserved("exchange", name)?;
        check_sizes("an exchange's name", name, arguments)?;
        exchange_arguments::check(kind, arguments, subject)?;
        check_count("exchanges", self.exchanges().len(), limits::EXCHANGES)?;
        let exchange = ExchangeDefinition {
            id: ExchangeId::default(),
            vhost,
            name: name.into(),
            kind: exchange_arguments::routing_kind(kind, arguments)?,
            delay_queue: None,
            durable,
            auto_delete,
            internal,
            arguments: arguments.clone(),
            policy: None,
            alternate: None,
        };
        Ok(Decision::CreateExchange { exchange, delayed: kind == super::DELAYED_KIND })
    }

    fn decide_exchange_deletion(
        &self,
        vhost: VhostId,
        name: &str,
        if_unused: bool,
    ) -> Result<Decision, Refusal> {
        let subject = || self.describe("exchange", vhost, name);
        check_not_default(name)?;
        if name.starts_with("amq.") {
            return Err(Refusal::access(format!("deletion of system {} not allowed", subject())));
        }
        match self.exchange(vhost, name) {
            None => DONE,
            Some(exchange) if if_unused && !exchange.bindings.is_empty() => {
                Err(Refusal::precondition(format!("{} in use", subject())))
            }
            Some(exchange) => Ok(Decision::DeleteExchange(exchange.id)),
        }
    }

    fn decide_queue(&self, mut queue: QueueDefinition) -> Result<Decision, Refusal> {
        let vhost = self.find_vhost(queue.vhost)?;
        let name = queue.name.clone();
        let subject = &|| self.describe("queue", vhost.id, &name);
        check_not_reserved("queue", &name)?;
        let current = self.queue(vhost.id, &name);
        if let Some(current) = current.filter(|current| current.owner != queue.owner) {
            return Err(self.locked(current));
        }
        let lasting = queue.durable && !queue.auto_delete && !name.is_empty();
        let default_kind = vhost.default_queue_kind.unwrap_or(self.defaults().queue_kind);
        let default_kind = if lasting { default_kind } else { QueueKind::Classic };
        queue.kind = arguments::named_kind(&queue.arguments, subject)?.unwrap_or(default_kind);
        if let Some(current) = current {
            self.assert_equivalent(current, &queue, subject)?;
            return Ok(Decision::Nothing(Reply::Queue { id: current.id, name, created: false }));
        }
        check_sizes("a queue's name", &name, &queue.arguments)?;
        arguments::check(queue.kind, &queue.arguments, subject)?;
        if queue.kind != QueueKind::Classic {
            check_lasting(&queue, subject)?;
        }
        if let Some(limit) = vhost.max_queues.filter(|limit| vhost.queue_count() >= *limit as usize) {
            return Err(Refusal::precondition(format!(
                "cannot declare queue \"{name}\": queue limit in vhost \"{}\" ({limit}) is reached",
                vhost.name
            )));
        }
        check_count("queues", self.queues().len(), limits::QUEUES)?;
        Ok(Decision::CreateQueue(queue))
    }

    fn assert_equivalent(
        &self,
        current: &QueueDefinition,
        received: &QueueDefinition,
        subject: &dyn Fn() -> String,
    ) -> Result<(), Refusal> {
        assert_same("durable", current.durable, received.durable, subject)?;
        assert_same("auto_delete", current.auto_delete, received.auto_delete, subject)?;
        assert_same("x-queue-type", current.kind.name(), received.kind.name(), subject)?;
        let compare = |held| arguments::assert_equivalent(current.kind, held, &received.arguments, subject);
        if current.former_arguments.iter().any(|former| compare(former).is_ok()) {
            return Ok(());
        }
        compare(&current.arguments)
    }

    /// The binding that a request names, whether or not it exists.
    fn resolve(&self, request: &BindingRequest, asker: Option<ConnectionId>) -> Result<Binding, Refusal> {
        let (source, name) = (strip_line_breaks(&request.source), strip_line_breaks(&request.destination));
        check_not_default(&source)?;
        let destination = if request.to_exchange {
            check_not_default(&name)?;
            self.find_exchange(request.vhost, &name).map(|to| (Destination::Exchange(to.id), to.durable))
        } else {
            let queue = self.find_queue(request.vhost, &name, asker);
            queue.map(|to| (Destination::Queue(to.id), to.is_stored()))
        };
        let source = self.find_exchange(request.vhost, &source)?;
        let (destination, durable) = destination?;
        Ok(Binding {
            id: 0,
            stored: durable && source.durable,
            source: source.id,
            destination,
            key: request.key.as_str().into(),
            arguments: request.arguments.clone(),
        })
    }

    fn existing(&self, binding: &Binding) -> Option<&Arc<Binding>> {
        self.exchange_by_id(binding.source)?.bindings.get(binding)
    }

    fn decide_bind(&self, request: &BindingRequest) -> Result<Decision, Refusal> {
        let binding = self.resolve(request, request.connection)?;
        if self.existing(&binding).is_some() {
            return DONE;
        }
        check_sizes("a binding key", &binding.key, &binding.arguments)?;
        if let Some(source) = self.exchange_by_id(binding.source) {
            source.router.check_binding(&binding.key, &binding.arguments)?;
        }
        check_count("bindings", self.binding_count(), limits::BINDINGS)?;
        Ok(Decision::Bind(binding))
    }

    /// Unbinding succeeds when the binding, or either end, is already gone, whoever owns the queue.
    fn decide_unbind(&self, request: &BindingRequest) -> Result<Decision, Refusal> {
        let queue = self.queue(request.vhost, &strip_line_breaks(&request.destination));
        match self.resolve(request, queue.and_then(|queue| queue.owner)) {
            Ok(binding) => self.existing(&binding).map_or(DONE, |held| {
                self.resolve(request, request.connection).map(|_| Decision::Unbind(held.clone()))
            }),
            Err(refusal) if refusal.code == crate::amqp::ReplyCode::NotFound => DONE,
            Err(refusal) => Err(refusal),
        }
    }
}

/// Quorum queues and streams are named, shared and durable.
fn check_lasting(queue: &QueueDefinition, subject: &dyn Fn() -> String) -> Result<(), Refusal> {
    if queue.name.is_empty() {
        let text = format!("Cannot declare a server-named queue for type rabbit_{}_queue", queue.kind.name());
        return Err(Refusal::precondition(text));
    }
    let faults = [
        ("auto-delete", queue.auto_delete),
        ("exclusive-owner", queue.owner.is_some()),
        ("non-durable", !queue.durable),
    ];
    match faults.iter().find(|fault| fault.1) {
        Some((property, _)) => {
            Err(Refusal::precondition(format!("invalid property '{property}' for {}", subject())))
        }
        None => Ok(()),
    }
}

fn check_not_default(exchange: &str) -> Result<(), Refusal> {
    if exchange.is_empty() {
        Err(Refusal::access("operation not permitted on the default exchange"))
    } else {
        Ok(())
    }
}

fn check_not_reserved(what: &str, name: &str) -> Result<(), Refusal> {
    if name.starts_with("amq.") {
        return Err(Refusal::access(format!("{what} name '{name}' contains reserved prefix 'amq.*'")));
    }
    Ok(())
}

pub(super) fn check_name(what: &str, name: &str) -> Result<(), Refusal> {
    if name.len() > limits::NAME_BYTES {
        return Err(Refusal::precondition(format!(
            "{what} may be at most {} bytes long",
            limits::NAME_BYTES
        )));
    }
    Ok(())
}

pub(super) fn check_given_name(what: &str, name: &str) -> Result<(), Refusal> {
    if name.is_empty() || name.contains('\0') {
        return Err(Refusal::precondition(format!("{what} may not be empty or hold a NUL")));
    }
    check_name(what, name)
}

pub(super) fn check_sizes(what: &str, name: &str, arguments: &FieldTable) -> Result<(), Refusal> {
    if arguments.as_table().as_bytes().len() > limits::ARGUMENT_BYTES {
        return Err(Refusal::precondition(format!(
            "arguments may take at most {} bytes",
            limits::ARGUMENT_BYTES
        )));
    }
    check_name(what, name)
}

pub(super) fn check_count(what: &str, count: usize, limit: usize) -> Result<(), Refusal> {
    if count >= limit {
        return Err(Refusal::precondition(format!("the broker's limit of {limit} {what} is reached")));
    }
    Ok(())
}
