//! Connections, channels, queues and bindings, made and removed as fast as the broker answers.
//!
//! Each churner has one request on its way, as a client library does, and the answer decides the next.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use leveret::amqp::{Method, Properties, Publish, ReplyCode, Table, write_content};
use mio::{Events, Poll, Token};

use super::session::TICK_NS;
use super::{Outcome, Session};
use crate::net::{Broker, GOODBYE, Link};
use crate::workload::Churn;

const CLOSE_CHANNEL: Method =
    Method::ChannelClose { reply_code: ReplyCode::Success as u16, reply_text: "", class_id: 0, method_id: 0 };

struct Churner {
    link: Link,
    logged_in: bool,
    /// No request is on its way.
    resting: bool,
    /// The queue that it declared last.
    queue: String,
    /// The key that it bound last.
    key: String,
    began_ns: u64,
}

struct Crowd {
    kind: Churn,
    address: SocketAddr,
    poll: Poll,
    events: Events,
    churners: Vec<Churner>,
    /// Whether a finished cycle is followed by another.
    repeating: bool,
    resting: usize,
    keys_used: u64,
    heard_ns: u64,
    tick_ns: u64,
}

pub fn measure(session: &mut Session, broker: Broker, kind: Churn) -> Result<Outcome> {
    let workload = session.workload;
    session.start_consumers()?;
    let mut witness = Link::open(session.endpoint, workload.patience)?;
    let mut crowd = Crowd {
        kind,
        address: witness.address()?,
        poll: Poll::new()?,
        events: Events::with_capacity(1024),
        churners: Vec::new(),
        repeating: kind != Churn::Arrivals,
        resting: 0,
        keys_used: 0,
        heard_ns: session.now_ns(),
        tick_ns: 0,
    };
    check_effect(&mut witness, kind, session.topology.router())?;
    witness.close()?;

    let start = session.mark();
    for index in 0..workload.churners as usize {
        crowd.churners.push(crowd.dial(session, index)?);
    }
    let period = if crowd.repeating {
        let period = super::time(session, |session, time| crowd.run_for(session, time))?;
        crowd.finish(session)?;
        period
    } else {
        crowd.finish(session)?;
        (start, session.mark())
    };
    crowd.close()?;
    session.close()?;
    Ok(Outcome::new(session, broker, period, period))
}

impl Crowd {
    fn dial(&self, session: &Session, index: usize) -> Result<Churner> {
        let began_ns = session.now_ns();
        let mut link = Link::dial(session.endpoint, self.address, session.workload.patience)
            .with_context(|| format!("cannot open connection {}", index + 1))?;
        link.register(self.poll.registry(), Token(index))?;
        link.flush()?;
        Ok(Churner {
            link,
            logged_in: false,
            resting: false,
            queue: String::new(),
            key: String::new(),
            began_ns,
        })
    }

    fn run_for(&mut self, session: &mut Session, time: Duration) -> Result<()> {
        let end_ns = session.after_ns(time);
        while session.now_ns() < end_ns {
            self.turn(session)?;
        }
        Ok(())
    }

    /// Lets each cycle that has begun end.
    fn finish(&mut self, session: &mut Session) -> Result<()> {
        self.repeating = false;
        while self.resting < self.churners.len() {
            self.turn(session)?;
        }
        Ok(())
    }

    /// All say goodbye before any waits for the answer, which shows that the broker has kept them.
    fn close(mut self) -> Result<()> {
        if self.kind == Churn::Connections {
            return Ok(());
        }
        for Churner { link, .. } in &mut self.churners {
            link.block()?;
            GOODBYE.encode(0, &mut link.output);
            link.flush()?;
        }
        self.churners.into_iter().try_for_each(|mut churner| {
            ensure!(churner.link.reply()? == Method::ConnectionCloseOk, "the broker sent an answer too many");
            Ok(())
        })
    }

    fn turn(&mut self, session: &mut Session) -> Result<()> {
        let before_ns = session.now_ns();
        match self.poll.poll(&mut self.events, Some(Duration::from_millis(10))) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            result => result?,
        }
        let now_ns = session.now_ns();
        session.idle_ns += now_ns - before_ns;
        let ready: Vec<_> = self.events.iter().map(|event| event.token().0).collect();
        if !ready.is_empty() {
            self.heard_ns = now_ns;
        }
        ready.into_iter().try_for_each(|index| self.serve(session, index))?;
        if now_ns >= self.tick_ns {
            self.tick_ns = now_ns + TICK_NS;
            let (patience, waiting) = (session.workload.patience, self.churners.len() - self.resting);
            ensure!(
                Duration::from_nanos(now_ns - self.heard_ns) <= patience,
                "nothing moved for {patience:?}, with {waiting} connections awaiting an answer"
            );
            // The idle clients have heartbeats to send.
            session.turn(0)?;
        }
        Ok(())
    }

    fn serve(&mut self, session: &mut Session, index: usize) -> Result<()> {
        let churner = &mut self.churners[index];
        if churner.resting {
            return Ok(());
        }
        if !churner.logged_in {
            churner.logged_in = churner.link.shake_hands(session.endpoint)?;
            return if churner.logged_in { send(&mut churner.link, 1, Method::ChannelOpen) } else { Ok(()) };
        }
        let Churner { link, queue, key, .. } = churner;
        let Some(answer) = link.try_reply()? else { return Ok(()) };
        let exchange = session.topology.router();
        match (self.kind, answer) {
            (Churn::Connections, Method::ChannelOpenOk) => send(link, 0, GOODBYE),
            (Churn::Channels, Method::ChannelOpenOk) => send(link, 1, CLOSE_CHANNEL),
            (Churn::Queues | Churn::Bindings, Method::ChannelOpenOk) => send(link, 1, declare()),
            (Churn::Queues | Churn::Bindings, Method::QueueDeclareOk { queue: name, .. }) => {
                ensure!(name != queue, "the broker gave two queues the name {name:?}");
                name.clone_into(queue);
                if self.kind == Churn::Queues {
                    send(link, 1, delete(queue))
                } else {
                    self.begin(session, index)
                }
            }
            (Churn::Bindings, Method::QueueBindOk) => send(link, 1, unbind(queue, exchange, key)),
            (Churn::Connections, Method::ConnectionCloseOk)
            | (Churn::Channels, Method::ChannelCloseOk)
            | (Churn::Queues, Method::QueueDeleteOk { .. })
            | (Churn::Bindings, Method::QueueUnbindOk)
            | (Churn::Arrivals, Method::ChannelOpenOk) => {
                session.ledger.counts.cycles += 1;
                session.ledger.latency.record(session.now_ns() - churner.began_ns);
                self.begin(session, index)
            }
            _ => bail!("the broker sent an unexpected {}", answer.name()),
        }
    }

    /// Begins a churner's next cycle, if there is to be one.
    fn begin(&mut self, session: &Session, index: usize) -> Result<()> {
        let churner = &mut self.churners[index];
        churner.began_ns = session.now_ns();
        match self.kind {
            Churn::Connections if self.repeating => self.churners[index] = self.dial(session, index)?,
            Churn::Channels if self.repeating => send(&mut churner.link, 1, Method::ChannelOpen)?,
            Churn::Queues if self.repeating => send(&mut churner.link, 1, declare())?,
            Churn::Bindings if self.repeating => {
                self.keys_used += 1;
                churner.key = format!("churn.k{}", self.keys_used);
                send(&mut churner.link, 1, bind(&churner.queue, session.topology.router(), &churner.key))?;
            }
            _ => {
                churner.resting = true;
                self.resting += 1;
            }
        }
        Ok(())
    }
}

fn send(link: &mut Link, channel: u16, method: Method) -> Result<()> {
    method.encode(channel, &mut link.output);
    ensure!(link.flush()?, "the broker does not read what it is sent");
    Ok(())
}

/// One slow cycle, which shows that a queue or a binding takes messages from its making to its removal.
fn check_effect(link: &mut Link, kind: Churn, router: &str) -> Result<()> {
    if !matches!(kind, Churn::Queues | Churn::Bindings) {
        return Ok(());
    }
    link.call(1, Method::ChannelOpen)?;
    link.call(1, Method::ConfirmSelect { no_wait: false })?;
    let Method::QueueDeclareOk { queue, .. } = link.call(1, declare())? else {
        bail!("the broker did not answer queue.declare with a name");
    };
    let queue = &queue.to_owned();
    let (exchange, key, removal) = if kind == Churn::Queues {
        ("", queue.as_str(), delete(queue))
    } else {
        link.call(1, bind(queue, router, "churn"))?;
        (router, "churn", unbind(queue, router, "churn"))
    };
    ensure!(is_routed(link, exchange, key)?, "a message did not reach what had just been made");
    link.call(1, removal)?;
    ensure!(!is_routed(link, exchange, key)?, "a message reached what had just been removed");
    Ok(())
}

fn is_routed(link: &mut Link, exchange: &str, key: &str) -> Result<bool> {
    let mut properties = Vec::new();
    Properties::default().encode(&mut properties);
    Publish {
        exchange: exchange.as_bytes(),
        routing_key: key.as_bytes(),
        mandatory: true,
        ..Publish::default()
    }
    .encode(1, &mut link.output);
    write_content(&mut link.output, 1, &properties, &[], link.frame_max);
    match link.reply()? {
        Method::BasicAck { .. } => Ok(true),
        Method::BasicReturn { .. } => link.reply().map(|_| false),
        answer => bail!("the broker answered a publish with {}", answer.name()),
    }
}

fn declare() -> Method<'static> {
    Method::QueueDeclare {
        queue: "",
        passive: false,
        durable: false,
        exclusive: true,
        auto_delete: false,
        no_wait: false,
        arguments: Table::default(),
    }
}

fn delete(queue: &str) -> Method<'_> {
    Method::QueueDelete { queue, if_unused: false, if_empty: false, no_wait: false }
}

fn bind<'a>(queue: &'a str, exchange: &'a str, routing_key: &'a str) -> Method<'a> {
    Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments: Table::default() }
}

fn unbind<'a>(queue: &'a str, exchange: &'a str, routing_key: &'a str) -> Method<'a> {
    Method::QueueUnbind { queue, exchange, routing_key, arguments: Table::default() }
}
