//! The methods on exchanges, queues and bindings.

use std::borrow::Cow;
use std::sync::Arc;

use super::Context;
use super::channel::{Channel, Waiting};
use super::reply_to::{PSEUDO_QUEUE, ReplyAddress};
use super::session::Session;
use crate::amqp::{Method, Refusal, ReplyCode, Table};
use crate::queue::{Command, Operation};
use crate::topology::{
    Access, BindingRequest, Outcome, QueueDefinition, QueueKind, Reply, Request, Resource, strip_line_breaks,
};

type Done = Result<(), Refusal>;

impl Channel {
    pub fn handle_topology(&mut self, method: Method, session: &mut Session, context: &mut Context) -> Done {
        let (vhost, connection) = (session.identity.vhost, Some(session.id));
        let binding =
            |source: &str, destination: &str, to_exchange, key: &str, arguments: Table| BindingRequest {
                vhost,
                source: source.into(),
                destination: destination.into(),
                to_exchange,
                key: key.into(),
                arguments: arguments.into(),
                connection,
            };
        // An empty queue name means the last one declared, and an empty key beside it means the same.
        let queue_binding = |exchange, queue: &str, key: &str, arguments| {
            let name = self.queue_name(queue)?;
            let key = if queue.is_empty() && key.is_empty() { &name } else { key };
            Ok::<_, Refusal>(binding(exchange, &name, false, key, arguments))
        };
        let (request, no_wait, reply) = match method {
            Method::QueueDeclare { .. } => return self.declare_queue(method, session, context),
            Method::QueuePurge { queue, no_wait } => return self.purge(queue, no_wait, session, context),
            Method::QueueDelete { queue, if_unused, if_empty, no_wait } => {
                return self.delete_queue(
                    queue,
                    Operation::Condemn { if_unused, if_empty },
                    no_wait,
                    session,
                    context,
                );
            }
            Method::ExchangeDeclare { exchange, passive: true, no_wait, .. } => {
                if context.topology.find_exchange(vhost, &strip_line_breaks(exchange))?.name.is_empty() {
                    return Err(Refusal::access("operation not permitted on the default exchange"));
                }
                self.reply(no_wait, Method::ExchangeDeclareOk, session);
                return Ok(());
            }
            Method::ExchangeDeclare {
                exchange,
                kind,
                durable,
                auto_delete,
                internal,
                no_wait,
                arguments,
                ..
            } => {
                let (name, kind, arguments) = (exchange.into(), kind.into(), arguments.into());
                let request =
                    Request::DeclareExchange { vhost, name, kind, durable, auto_delete, internal, arguments };
                (request, no_wait, Method::ExchangeDeclareOk)
            }
            Method::ExchangeDelete { exchange, if_unused, no_wait } => (
                Request::DeleteExchange { vhost, name: exchange.into(), if_unused },
                no_wait,
                Method::ExchangeDeleteOk,
            ),
            Method::ExchangeBind { destination, source, routing_key, no_wait, arguments } => {
                let request = Request::Bind(binding(source, destination, true, routing_key, arguments));
                (request, no_wait, Method::ExchangeBindOk)
            }
            Method::ExchangeUnbind { destination, source, routing_key, no_wait, arguments } => {
                let request = Request::Unbind(binding(source, destination, true, routing_key, arguments));
                (request, no_wait, Method::ExchangeUnbindOk)
            }
            Method::QueueBind { queue, exchange, routing_key, no_wait, arguments } => (
                Request::Bind(queue_binding(exchange, queue, routing_key, arguments)?),
                no_wait,
                Method::QueueBindOk,
            ),
            Method::QueueUnbind { queue, exchange, routing_key, arguments } => (
                Request::Unbind(queue_binding(exchange, queue, routing_key, arguments)?),
                false,
                Method::QueueUnbindOk,
            ),
            _ if method.id().class == 10 => {
                return Err(Refusal::new(
                    ReplyCode::CommandInvalid,
                    "unexpected method in connection state running",
                ));
            }
            _ => return Err(Refusal::new(ReplyCode::CommandInvalid, "unimplemented method")),
        };
        self.waiting = Some(Waiting::Change { reply: (!no_wait).then_some(reply) });
        self.request(request, session, context)
    }

    /// Asks the control thread, unless the answer is plain from this shard's copy of the topology.
    fn request(&mut self, request: Request, session: &mut Session, context: &mut Context) -> Done {
        let known = match context.topology.authorize(&session.identity.user, &request) {
            Ok(()) => context.topology.answer_locally(&request),
            Err(refusal) => Some(Err(refusal)),
        };
        match known {
            Some(outcome) => return self.changed(outcome, session, context),
            None => context.post.request(request, Some(self.id)),
        }
        Ok(())
    }

    /// The outcome of a request to the control thread.
    pub fn changed(&mut self, outcome: Outcome, session: &mut Session, context: &mut Context) -> Done {
        match (self.waiting.take(), outcome?) {
            (Some(Waiting::Change { reply: Some(reply) }), _) => self.send(reply, session),
            (Some(Waiting::Declare { no_wait, .. }), Reply::Queue { name, created: true, .. }) => {
                self.declared(name, (0, 0), no_wait, session);
            }
            (Some(Waiting::Declare { request, no_wait, .. }), Reply::Queue { id, name, .. }) => {
                context.post.operate(self.id, id, Operation::Count { renew: true });
                self.waiting = Some(Waiting::Declare { name, request, no_wait });
            }
            _ => {}
        }
        Ok(())
    }

    pub fn declared(&mut self, name: Arc<str>, counts: (u32, u32), no_wait: bool, session: &mut Session) {
        let (message_count, consumer_count) = counts;
        self.reply(no_wait, Method::QueueDeclareOk { queue: &name, message_count, consumer_count }, session);
        self.last_queue = Some(name);
    }

    pub fn queue_name<'a>(&self, name: &'a str) -> Result<Cow<'a, str>, Refusal> {
        match &self.last_queue {
            _ if !name.is_empty() => Ok(name.into()),
            Some(last) => Ok(last.to_string().into()),
            None => Err(Refusal::not_found("no previously declared queue")),
        }
    }

    pub fn find_queue<'a>(
        &self,
        name: &str,
        access: Access,
        session: &Session,
        context: &Context<'a>,
    ) -> Result<&'a Arc<QueueDefinition>, Refusal> {
        let name = self.queue_name(name)?;
        session.check(access, Resource::Queue(&name), context)?;
        context.topology.find_queue(session.identity.vhost, &name, Some(session.id))
    }

    fn declare_queue(&mut self, method: Method, session: &mut Session, context: &mut Context) -> Done {
        let Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments } =
            method
        else {
            return Ok(());
        };
        let (name, vhost) = (strip_line_breaks(queue), session.identity.vhost);
        let mut request = None;
        if name == PSEUDO_QUEUE {
            self.declared(name.into(), (0, 1), no_wait, session);
            return Ok(());
        } else if ReplyAddress::is_one(name.as_bytes()) {
            let address = ReplyAddress::parse(name.as_bytes(), session, context);
            let ReplyAddress { channel: to, serial } =
                address.ok_or_else(|| no_queue(&name, session, context))?;
            context.post.command(self.id, to.connection.shard, Command::ProbeReply { to, serial });
        } else if passive {
            let queue = context.topology.find_queue(vhost, &name, Some(session.id))?;
            context.post.operate(self.id, queue.id, Operation::Count { renew: true });
        } else {
            session.has_exclusive_queues |= exclusive;
            self.declared_at_ms = context.now.clock_ms;
            let (name, connection, arguments) = (name.to_string(), Some(session.id), arguments.into());
            request = Some(Request::DeclareQueue {
                vhost,
                name,
                durable,
                auto_delete,
                exclusive,
                connection,
                arguments,
            });
        }
        self.waiting =
            Some(Waiting::Declare { name: name.into(), request: request.clone().map(Box::new), no_wait });
        request.map_or(Ok(()), |request| self.request(request, session, context))
    }

    fn purge(&mut self, name: &str, no_wait: bool, session: &mut Session, context: &mut Context) -> Done {
        let queue = self.find_queue(name, Access::Read, session, context)?;
        if queue.kind == QueueKind::Stream {
            let text =
                format!("queue.purge not supported by stream {}", context.topology.describe_queue(queue));
            return Err(Refusal::new(ReplyCode::NotImplemented, text));
        }
        context.post.operate(self.id, queue.id, Operation::Purge);
        self.waiting = Some(Waiting::Purge { name: queue.name.clone(), no_wait });
        Ok(())
    }

    fn delete_queue(
        &mut self,
        name: &str,
        condemn: Operation,
        no_wait: bool,
        session: &mut Session,
        context: &mut Context,
    ) -> Done {
        match self.find_queue(
            &strip_line_breaks(&self.queue_name(name)?),
            Access::Configure,
            session,
            context,
        ) {
            Ok(queue) => {
                context.post.operate(self.id, queue.id, condemn);
                self.waiting = Some(Waiting::Condemn { queue: queue.id, no_wait });
            }
            Err(refusal) if refusal.code == ReplyCode::NotFound => {
                self.reply(no_wait, Method::QueueDeleteOk { message_count: 0 }, session);
            }
            Err(refusal) => return Err(refusal),
        }
        Ok(())
    }
}

pub(super) fn no_queue(name: &str, session: &Session, context: &Context) -> Refusal {
    Refusal::not_found(format!("no {}", context.topology.describe("queue", session.identity.vhost, name)))
}
