//! A channel: its state, and which part handles each frame.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use super::assembly::Assembly;
use super::confirms::Confirms;
use super::consume::Source;
use super::fault::{Fault, Handled};
use super::held::{Held, HeldList};
use super::prefetch::Prefetch;
use super::reply_to::ReplyConsumer;
use super::route::RouteCache;
use super::session::Session;
use super::settle::Settlements;
use super::transaction::Transaction;
use super::{ChannelCounters, Context};
use crate::amqp::{Ack, Frame, FrameKind, Malformed, Method, MethodId, Publish, Refusal, ReplyCode};
use crate::message::QueueId;
use crate::queue::{ChannelId, SourceSlot, Verdict};
use crate::topology::{Request, Returned};

pub(super) enum State {
    /// Not opened yet, or closed. It exists only while it has deferred frames.
    Closed,
    Open,
    /// Its consumers are halting. Then what it holds goes back to the queues.
    Ending(Ending),
    /// The broker has closed it, and ignores all but the client's answer.
    AwaitingCloseOk,
}

pub(super) enum Ending {
    Requested,
    Failed(Fault),
    /// With its connection. `counts` is false if that is the broker's doing and not the consumer's.
    Silent {
        counts: bool,
    },
}

/// The request that a channel has under way. Its later frames are deferred until the answer is in.
pub(super) enum Waiting {
    /// For the control thread.
    Change {
        reply: Option<Method<'static>>,
    },
    /// For the control thread and then the queue's counts. A passive declare has no request.
    Declare {
        name: Arc<str>,
        request: Option<Box<Request>>,
        no_wait: bool,
    },
    Condemn {
        queue: QueueId,
        no_wait: bool,
    },
    Purge {
        name: Arc<str>,
        no_wait: bool,
    },
    Get {
        name: Arc<str>,
        source: SourceSlot,
    },
    Consume {
        name: Arc<str>,
        source: SourceSlot,
        no_wait: bool,
    },
    Cancel {
        source: SourceSlot,
        no_wait: bool,
    },
    Commit {
        refused: bool,
    },
}

pub(super) struct Channel {
    pub id: ChannelId,
    pub state: State,
    pub waiting: Option<Waiting>,
    /// The method that is being handled, for a refusal to blame.
    pub method: MethodId,
    /// Whole frames, of which the first `replayed` bytes are done with.
    pub deferred: Vec<u8>,
    pub replayed: usize,
    pub last_queue: Option<Arc<str>>,
    pub declared_at_ms: u64,

    pub assembly: Option<Box<Assembly>>,
    pub route: RouteCache,
    /// In confirm mode, and in a transaction, whose commit is a batch of confirmed publishes.
    pub confirms: Option<Confirms>,
    pub transaction: Option<Box<Transaction>>,

    pub sources: Slab<Source>,
    pub consumer_tags: HashMap<Arc<str>, SourceSlot>,
    /// Cancelled consumers of quorum queues that still hold messages.
    pub resumable: HashMap<(QueueId, Arc<str>), SourceSlot>,
    pub halting: usize,
    pub last_tag: u64,
    pub held: HeldList,
    /// Deliveries that came when the client could no longer be sent them.
    pub unsent: VecDeque<(Held, bool)>,
    pub settlements: Settlements,
    pub prefetch: Prefetch,
    pub reply_consumer: Option<Box<ReplyConsumer>>,
    pub counters: ChannelCounters,
}

impl Channel {
    pub fn new(id: ChannelId) -> Self {
        Self {
            id,
            state: State::Closed,
            waiting: None,
            method: MethodId::default(),
            deferred: Vec::new(),
            replayed: 0,
            last_queue: None,
            declared_at_ms: 0,
            assembly: None,
            route: RouteCache::default(),
            confirms: None,
            transaction: None,
            sources: Slab::new(),
            consumer_tags: HashMap::default(),
            resumable: HashMap::default(),
            halting: 0,
            last_tag: 0,
            held: HeldList::default(),
            unsent: VecDeque::new(),
            settlements: Settlements::default(),
            prefetch: Prefetch::default(),
            reply_consumer: None,
            counters: ChannelCounters::default(),
        }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.waiting.is_some()
            || matches!(self.state, State::Ending(_))
            || self.confirms.as_ref().is_some_and(Confirms::is_full)
    }

    pub fn send(&self, method: Method, session: &mut Session) {
        if !session.muted {
            session.output.send(self.id.number, method);
        }
    }

    pub fn reply(&self, no_wait: bool, method: Method, session: &mut Session) {
        if !no_wait {
            self.send(method, session);
        }
    }

    /// Handles a frame, and perhaps some of those that follow it in `rest`.
    #[inline]
    pub fn receive(
        &mut self,
        frame: Frame,
        rest: &mut &[u8],
        session: &mut Session,
        context: &mut Context,
    ) -> Handled {
        if self.is_busy() || !self.deferred.is_empty() {
            frame.encode(&mut self.deferred);
            session.deferred_bytes += frame.size();
            return Ok(());
        }
        self.handle(frame, rest, session, context)
    }

    /// Goes on with the deferred frames, as far as it can.
    pub fn replay(&mut self, session: &mut Session, context: &mut Context) -> Handled {
        let deferred = mem::take(&mut self.deferred);
        let (mut rest, mut handled) = (&deferred[self.replayed..], Ok(()));
        while handled.is_ok()
            && !self.is_busy()
            && session.flow.has_publish_credit()
            && !session.is_overrun()
            && let Ok(Some(frame)) = Frame::parse(rest, u32::MAX)
        {
            rest = &rest[frame.size()..];
            handled = self.handle(frame, &mut rest, session, context);
        }
        let replayed = deferred.len() - rest.len();
        session.deferred_bytes -= replayed - self.replayed;
        (self.deferred, self.replayed) =
            if replayed > rest.len() { (rest.to_vec(), 0) } else { (deferred, replayed) };
        handled
    }

    pub fn drop_deferred(&mut self, session: &mut Session) {
        session.deferred_bytes -= mem::take(&mut self.deferred).len() - mem::take(&mut self.replayed);
    }

    #[inline]
    fn handle(
        &mut self,
        frame: Frame,
        rest: &mut &[u8],
        session: &mut Session,
        context: &mut Context,
    ) -> Handled {
        if !self.is_open() {
            return self.handle_while_shut(frame, session);
        }
        let handled = if self.assembly.is_some() || frame.kind != FrameKind::Method {
            self.assemble(frame, session, context)
        } else if let Some(publish) = Publish::decode(frame.payload) {
            self.begin_publish(publish, rest, session, context)
        } else if let Some(Ack { delivery_tag, multiple }) = Ack::decode(frame.payload) {
            self.method = MethodId::BASIC_ACK;
            self.settle(delivery_tag, multiple, Verdict::Ack, context)
        } else {
            let method = decode(frame.payload)?;
            self.method = method.id();
            // An ack must reach its queue before whatever the client sent after it.
            self.settlements.flush(self.id, context);
            self.handle_method(method, session, context)
        };
        handled.or_else(|refusal| self.refuse(refusal, session, context))
    }

    #[cold]
    pub fn refuse(&mut self, refusal: Refusal, session: &mut Session, context: &mut Context) -> Handled {
        let fault = Fault::new(refusal, self.method);
        if fault.refusal().code.closes_connection() {
            return Err(fault);
        }
        tracing::debug!(channel = self.id.number, error = ?fault.refusal().to_string(), "closing a channel");
        self.end(Ending::Failed(fault), session, context);
        Ok(())
    }

    fn handle_method(
        &mut self,
        method: Method,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let verdict = |requeue, how| if requeue { Verdict::Requeue(how) } else { Verdict::Discard };
        let refuse = |code, text: &str| Err(Refusal::new(code, text));
        match method {
            Method::BasicNack { delivery_tag, multiple, requeue } => {
                self.settle(delivery_tag, multiple, verdict(requeue, Returned::Nacked), context)?;
            }
            Method::BasicReject { delivery_tag, requeue } => {
                self.settle(delivery_tag, false, verdict(requeue, Returned::Rejected), context)?;
            }
            Method::BasicRecover { requeue: false } | Method::BasicRecoverAsync { requeue: false } => {
                return refuse(ReplyCode::NotImplemented, "requeue=false");
            }
            Method::BasicRecover { .. } | Method::BasicRecoverAsync { .. } => {
                self.return_held(Verdict::Requeue(Returned::Nacked), context);
                self.reply(
                    matches!(method, Method::BasicRecoverAsync { .. }),
                    Method::BasicRecoverOk,
                    session,
                );
            }
            Method::BasicGet { queue, no_ack } => self.get(queue, no_ack, session, context)?,
            Method::BasicConsume { .. } => self.consume(method, session, context)?,
            Method::BasicCancel { consumer_tag, no_wait } => {
                self.cancel(consumer_tag, no_wait, session, context)
            }
            Method::BasicQos { prefetch_size: 0, prefetch_count, global } => {
                self.set_prefetch(prefetch_count, global, session, context);
            }
            Method::BasicQos { prefetch_size, .. } => {
                return refuse(ReplyCode::NotImplemented, &format!("prefetch_size!=0 ({prefetch_size})"));
            }
            Method::ConfirmSelect { no_wait } => self.select_confirms(no_wait, session, context)?,
            Method::TxSelect => self.select_transactions(session, context)?,
            Method::TxCommit => self.commit(session, context)?,
            Method::TxRollback => self.roll_back(session, context)?,
            Method::ChannelOpen => return refuse(ReplyCode::ChannelError, "second 'channel.open' seen"),
            Method::ChannelClose { .. } => self.end(Ending::Requested, session, context),
            Method::ChannelFlow { active: true } => {
                self.send(Method::ChannelFlowOk { active: true }, session)
            }
            Method::ChannelFlow { active: false } => {
                return refuse(ReplyCode::NotImplemented, "active=false");
            }
            Method::AccessRequest { .. } => self.send(Method::AccessRequestOk { ticket: 1 }, session),
            _ => self.handle_topology(method, session, context)?,
        }
        Ok(())
    }
}

pub(super) fn decode(payload: &[u8]) -> Result<Method<'_>, Fault> {
    Method::decode(payload).map_err(|malformed| {
        let blamed = MethodId::of(payload).filter(|_| malformed != Malformed::Utf8);
        Fault::new(malformed, blamed.unwrap_or_default())
    })
}
