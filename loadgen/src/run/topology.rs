//! The queues, exchanges and bindings of a run, under names that nothing else has.

use anyhow::Result;
use leveret::amqp::{FieldTable, Method, Value};

use crate::interrupt;
use crate::net::{Broker, Endpoint, Link};
use crate::workload::{DelayBy, ExchangeType, QueueType, Workload};

/// The header that a headers exchange routes by.
pub const ROUTE_HEADER: &str = "route";
/// Requests sent ahead of their replies.
const PIPELINE_DEPTH: usize = 256;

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
    fn router(&self) -> &str {
        let default = self.workload.exchange == ExchangeType::Default && !self.delays_by(DelayBy::Exchange);
        if default { "" } else { &self.prefix }
    }

    /// The name of the exchange and of the queue in which messages wait out their time to live.
    fn waiting_room(&self) -> Option<String> {
        self.delays_by(DelayBy::Ttl).then(|| format!("{}-wait", self.prefix))
    }

    /// The exchange to publish to.
    pub fn entrance(&self) -> String {
        self.waiting_room().unwrap_or_else(|| self.router().to_owned())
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

    pub fn declare(&self, requests: &mut Requests) -> Result<()> {
        let arguments = self.queue_arguments();
        for index in 0..self.workload.queues {
            interrupt::check()?;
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
            for index in 0..self.workload.bindings() {
                interrupt::check()?;
                let (key, arguments) = self.binding(index);
                requests.bind(&self.queue(index % self.workload.queues), self.router(), &key, &arguments)?;
            }
        }
        if let Some(name) = self.waiting_room() {
            let arguments = [("x-dead-letter-exchange", self.router().into())].into_iter().collect();
            requests.declare_queue(&name, &arguments)?;
            requests.declare_exchange(&name, "fanout", &FieldTable::new())?;
            requests.bind(&name, &name, "", &FieldTable::new())?;
        }
        Ok(())
    }

    pub fn remove(&self, endpoint: &Endpoint) -> Result<()> {
        let mut requests = Requests::open(endpoint, &self.workload)?;
        let queues = (0..self.workload.queues).map(|index| self.queue(index));
        for queue in self.waiting_room().into_iter().chain(queues) {
            requests.send(Method::QueueDelete {
                queue: &queue,
                if_unused: false,
                if_empty: false,
                no_wait: false,
            })?;
        }
        for exchange in [self.router(), &self.waiting_room().unwrap_or_default()] {
            if !exchange.is_empty() {
                requests.send(Method::ExchangeDelete { exchange, if_unused: false, no_wait: false })?;
            }
        }
        requests.finish()
    }
}

/// A connection for changing the topology. It never publishes, so a broker's alarm does not block it.
pub struct Requests {
    link: Link,
    unanswered: usize,
}

impl Requests {
    pub fn open(endpoint: &Endpoint, workload: &Workload) -> Result<Self> {
        let mut link = Link::open(endpoint, workload.patience)?;
        link.call(1, Method::ChannelOpen)?;
        Ok(Self { link, unanswered: 0 })
    }

    pub fn broker(&self) -> Broker {
        self.link.broker.clone()
    }

    fn send(&mut self, method: Method) -> Result<()> {
        method.encode(1, &mut self.link.output);
        self.unanswered += 1;
        if self.unanswered == PIPELINE_DEPTH { self.await_replies() } else { Ok(()) }
    }

    fn await_replies(&mut self) -> Result<()> {
        (0..std::mem::take(&mut self.unanswered)).try_for_each(|_| self.link.reply().map(drop))
    }

    pub fn finish(mut self) -> Result<()> {
        self.await_replies()?;
        self.link.close()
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
