//! The queues, exchanges and bindings of a run, under names that nothing else has.

use anyhow::Result;
use leveret::amqp::{FieldTable, Method, Value};

use crate::interrupt::Deadline;
use crate::net::{Broker, Endpoint, Link};
use crate::workload::{DelayBy, ExchangeType, QueueType, Rejection, Workload};

/// The header that a headers exchange routes by.
pub const ROUTE_HEADER: &str = "route";
/// Requests sent ahead of their replies.
const PIPELINE_DEPTH: usize = 256;
/// A large topology is made on this many connections, so that a broker can sync several changes together.
const CONNECTIONS_MAX: u32 = 64;

pub struct Topology {
    workload: Workload,
    /// What every name starts with.
    pub prefix: String,
}

impl Topology {
    pub fn new(workload: &Workload) -> Self {
        Self { workload: workload.clone(), prefix: format!("loadgen-{:012x}", fastrand::u64(..1 << 48)) }
    }

    pub fn queue(&self, index: u32) -> String {
        format!("{}-{index}", self.prefix)
    }

    fn delays_by(&self, way: DelayBy) -> bool {
        self.workload.delay.is_some() && self.workload.delay_by == way
    }

    /// The exchange that routes to the queues.
    pub fn router(&self) -> &str {
        let default = self.workload.exchange == ExchangeType::Default && !self.delays_by(DelayBy::Exchange);
        if default { "" } else { &self.prefix }
    }

    /// The name of the exchange and of the queue in which messages wait out their time to live.
    fn waiting_room(&self) -> Option<String> {
        self.delays_by(DelayBy::Ttl).then(|| format!("{}-wait", self.prefix))
    }

    /// The exchange to publish to.
    pub fn entrance(&self) -> String {
        self.waiting_room().unwrap_or_else(|| self.hop(self.workload.chain))
    }

    /// The exchange that is so many steps ahead of the router.
    fn hop(&self, steps: u32) -> String {
        if steps == 0 { self.router().to_owned() } else { format!("{}-hop-{steps}", self.prefix) }
    }

    /// Each key matches one binding, that of its index modulo the bindings.
    pub fn key(&self, index: u32) -> String {
        let bindings = self.workload.bindings();
        match self.workload.exchange {
            ExchangeType::Default => self.queue(index),
            ExchangeType::Topic => format!("orders.r{}.c{}", index % bindings, index / bindings),
            _ => format!("key-{index}"),
        }
    }

    /// The one queue that a key leads to, if there is one and it can be known.
    pub fn destination(&self, key: u32) -> Option<u32> {
        let known = !matches!(self.workload.exchange, ExchangeType::Fanout | ExchangeType::ConsistentHash);
        known.then(|| key % self.workload.bindings() % self.workload.queues)
    }

    fn binding(&self, index: u32) -> (String, FieldTable) {
        let key = match (self.workload.exchange, index % 3) {
            (ExchangeType::Topic, 0) => format!("orders.r{index}.*"),
            (ExchangeType::Topic, 1) => format!("orders.r{index}.#"),
            (ExchangeType::Topic, _) => format!("*.r{index}.*"),
            (ExchangeType::ConsistentHash, _) => "1".to_owned(),
            (ExchangeType::Headers, _) => {
                let rule = [("x-match", "all".into()), (ROUTE_HEADER, i64::from(index).into())];
                return (String::new(), rule.into_iter().collect());
            }
            _ => self.key(index),
        };
        (key, FieldTable::new())
    }

    fn queue_arguments(&self) -> FieldTable {
        let workload = &self.workload;
        let given = workload.queue_arguments.iter().rev().map(|(name, text)| {
            let number = text.parse().map(Value::I64).or_else(|_| text.parse().map(Value::F64));
            let value = number.or_else(|_| text.parse().map(Value::Bool));
            (name, value.unwrap_or(text.as_str().into()))
        });
        let mut arguments: FieldTable = given.collect();
        if workload.reject == Some(Rejection::DeadLetter) {
            arguments.insert("x-dead-letter-exchange", self.router().into());
        }
        if workload.deduplicate {
            arguments.insert("x-message-deduplication", true.into());
            // Without a time, an id is forgotten with its message, which may leave before its twin comes.
            if arguments.get("x-cache-ttl").is_none() {
                arguments.insert("x-cache-ttl", Value::I64(60_000));
            }
        }
        match workload.queue_type {
            QueueType::Classic if workload.priorities > 1 => {
                arguments.insert("x-max-priority", i64::from(workload.priorities - 1).into());
            }
            QueueType::Classic => {}
            QueueType::Quorum => arguments.insert("x-queue-type", "quorum".into()),
            QueueType::Stream => arguments.insert("x-queue-type", "stream".into()),
        }
        arguments
    }

    pub fn declare(&self, requests: &mut Requests, deadline: Deadline) -> Result<()> {
        let arguments = self.queue_arguments();
        for index in 0..self.workload.queues {
            deadline.check()?;
            requests.declare_queue(&self.queue(index), &arguments)?;
        }
        if !self.router().is_empty() {
            let kind = match self.workload.exchange {
                ExchangeType::Default | ExchangeType::Direct => "direct",
                ExchangeType::Fanout => "fanout",
                ExchangeType::Topic => "topic",
                ExchangeType::Headers => "headers",
                ExchangeType::ConsistentHash => "x-consistent-hash",
            };
            if self.delays_by(DelayBy::Exchange) {
                let arguments = [("x-delayed-type", kind.into())].into_iter().collect();
                requests.declare_exchange(self.router(), "x-delayed-message", &arguments)?;
            } else {
                requests.declare_exchange(self.router(), kind, &FieldTable::new())?;
            }
            requests.await_replies()?;
            for index in 0..self.workload.bindings() {
                deadline.check()?;
                let (key, arguments) = self.binding(index);
                requests.bind(&self.queue(index % self.workload.queues), self.router(), &key, &arguments)?;
            }
        }
        for steps in 1..=self.workload.chain {
            let (source, destination) = (&self.hop(steps), &self.hop(steps - 1));
            let none = FieldTable::new();
            requests.declare_exchange(source, "topic", &none)?;
            requests.await_replies()?;
            let arguments = none.as_table();
            requests.send(Method::ExchangeBind {
                destination,
                source,
                routing_key: "#",
                no_wait: false,
                arguments,
            })?;
        }
        if let Some(name) = self.waiting_room() {
            let arguments = [("x-dead-letter-exchange", self.router().into())].into_iter().collect();
            requests.declare_queue(&name, &arguments)?;
            requests.declare_exchange(&name, "fanout", &FieldTable::new())?;
            requests.await_replies()?;
            requests.bind(&name, &name, "", &FieldTable::new())?;
        }
        Ok(())
    }

    pub fn remove(&self, endpoint: &Endpoint) -> Result<()> {
        let mut requests = Requests::open(endpoint, &self.workload)?;
        // Exchanges go first, with their bindings: RabbitMQ searches all bindings for each queue that it deletes.
        for exchange in (0..=self.workload.chain).map(|steps| self.hop(steps)).chain(self.waiting_room()) {
            if !exchange.is_empty() {
                requests.send(Method::ExchangeDelete {
                    exchange: &exchange,
                    if_unused: false,
                    no_wait: false,
                })?;
            }
        }
        requests.await_replies()?;
        let queues = (0..self.workload.queues).map(|index| self.queue(index));
        for queue in self.waiting_room().into_iter().chain(queues) {
            requests.send(Method::QueueDelete {
                queue: &queue,
                if_unused: false,
                if_empty: false,
                no_wait: false,
            })?;
        }
        requests.finish()
    }
}

/// Connections for changing the topology. They never publish, so a broker's alarm does not block them.
pub struct Requests {
    links: Vec<Link>,
    unanswered: usize,
}

impl Requests {
    pub fn open(endpoint: &Endpoint, workload: &Workload) -> Result<Self> {
        let open = |_| {
            let mut link = Link::open(endpoint, workload.patience)?;
            link.call(1, Method::ChannelOpen)?;
            Ok(link)
        };
        let count = (workload.bindings() / 64).clamp(1, CONNECTIONS_MAX);
        Ok(Self { links: (0..count).map(open).collect::<Result<_>>()?, unanswered: 0 })
    }

    pub fn broker(&self) -> Broker {
        self.links[0].broker.clone()
    }

    /// The connections take the requests in turn.
    fn link(&mut self, request: usize) -> &mut Link {
        let index = request % self.links.len();
        &mut self.links[index]
    }

    fn send(&mut self, method: Method) -> Result<()> {
        method.encode(1, &mut self.link(self.unanswered).output);
        self.unanswered += 1;
        if self.unanswered == PIPELINE_DEPTH { self.await_replies() } else { Ok(()) }
    }

    fn await_replies(&mut self) -> Result<()> {
        let unanswered = std::mem::take(&mut self.unanswered);
        self.links.iter_mut().try_for_each(|link| link.flush().map(drop))?;
        (0..unanswered).try_for_each(|request| self.link(request).reply().map(drop))
    }

    pub fn finish(mut self) -> Result<()> {
        self.await_replies()?;
        self.links.into_iter().try_for_each(Link::close)
    }

    fn declare_queue(&mut self, queue: &str, arguments: &FieldTable) -> Result<()> {
        self.send(Method::QueueDeclare {
            queue,
            passive: false,
            durable: true,
            exclusive: false,
            auto_delete: false,
            no_wait: false,
            arguments: arguments.as_table(),
        })
    }

    fn declare_exchange(&mut self, exchange: &str, kind: &str, arguments: &FieldTable) -> Result<()> {
        self.send(Method::ExchangeDeclare {
            exchange,
            kind,
            passive: false,
            durable: true,
            auto_delete: false,
            internal: false,
            no_wait: false,
            arguments: arguments.as_table(),
        })
    }

    fn bind(&mut self, queue: &str, exchange: &str, routing_key: &str, arguments: &FieldTable) -> Result<()> {
        let arguments = arguments.as_table();
        self.send(Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments })
    }
}
