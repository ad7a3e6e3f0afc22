//! How other threads reach the control thread.

use std::io;
use std::sync::mpsc::{self, Sender, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use tokio::sync::{Notify, RwLock, RwLockReadGuard, oneshot, watch};

use super::alarms::{Gauges, Monitor, Signal};
use super::clock_watch::ClockWatch;
use super::writer::{Command, Writer};
use super::{Control, Limits, Readings, SharedPlanner};
use crate::amqp::{Refusal, ReplyCode};
use crate::engine::{Envelope, Notice};
use crate::shard::{Clock, Mailboxes};
use crate::topology::{Planner, Topology};

#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    commands: Sender<Command>,
    signals: SyncSender<Signal>,
    planner: SharedPlanner,
    gauges: Arc<Gauges>,
    clock: Clock,
    traffic: Notify,
    failure: watch::Receiver<Option<String>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Handle {
    pub(super) fn start(
        control: Control,
        mailboxes: Mailboxes<Envelope>,
        limits: Limits,
    ) -> io::Result<Self> {
        let (clock, Control { database, planner }) = (control.clock(), control);
        let planner = Arc::new(RwLock::new(planner));
        let (commands, command_receiver) = mpsc::channel();
        let (signals, signal_receiver) = mpsc::sync_channel(1);
        let (report_failure, failure) = watch::channel(None);
        let gauges = Arc::new(Gauges::new(database.path(), limits, mailboxes.shard_count())?);
        let monitor = Monitor {
            gauges: gauges.clone(),
            mailboxes: mailboxes.clone(),
            commands: commands.clone(),
            clock: ClockWatch::new(clock),
        };
        let writer = Writer { database, planner: planner.clone(), mailboxes };
        let threads = vec![
            thread::Builder::new().name("alarms".into()).spawn(move || monitor.run(&signal_receiver))?,
            thread::Builder::new().name("control".into()).spawn(move || {
                if let Err(error) = writer.run(&command_receiver) {
                    report_failure.send_replace(Some(error.to_string()));
                }
            })?,
        ];
        let threads = Mutex::new(threads);
        Ok(Self(Arc::new(Shared {
            commands,
            signals,
            planner,
            gauges,
            clock,
            traffic: Notify::new(),
            failure,
            threads,
        })))
    }

    /// Never blocks. Once the control thread has ended, notices are dropped and so never answered.
    pub fn notify(&self, notice: Notice) {
        match notice {
            Notice::Request(request, reply_to) => {
                _ = self.0.commands.send(Command::Request(request, reply_to))
            }
            Notice::Traffic => {
                let _ = self.0.signals.try_send(Signal::Check);
                self.0.traffic.notify_one();
            }
        }
    }

    /// The topology as last announced. No change can be made while this is held, so never hold it over an
    /// `await`.
    pub async fn topology(&self) -> RwLockReadGuard<'_, Topology> {
        RwLockReadGuard::map(self.0.planner.read().await, Planner::topology)
    }

    /// Runs `work` on the control thread. All that it changes is stored and in every shard's mailbox when
    /// this returns `Ok`, and none of it otherwise.
    pub async fn change<T, E>(
        &self,
        work: impl FnOnce(&mut Planner) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<Refusal> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        let _ = self.0.commands.send(Command::Work(Box::new(|planner| {
            let result = planner.atomically(work);
            Box::new(|stored| _ = sender.send(stored.map_err(E::from).and(result)))
        })));
        let stopping = |_| Refusal::new(ReplyCode::InternalError, "the broker is stopping");
        let result = receiver.await.map_err(stopping)?;
        // These changes take memory too, and no shard reports them as traffic.
        let _ = self.0.signals.try_send(Signal::Check);
        result
    }

    /// Returns once clients have sent something since it last returned. For one waiter only.
    pub async fn traffic(&self) {
        self.0.traffic.notified().await;
    }

    pub fn clock(&self) -> Clock {
        self.0.clock
    }

    /// Has memory, disk and the wall clock checked.
    pub fn look_around(&self) {
        self.notify(Notice::Traffic);
    }

    /// Measures memory and disk now.
    pub fn readings(&self) -> Readings {
        let _ = self.0.signals.try_send(Signal::Check);
        self.0.gauges.read()
    }

    /// Waits until a change could not be stored, and gives the cause. The broker must then stop.
    pub async fn failed(&self) -> String {
        let cause =
            self.0.failure.clone().wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone());
        match cause {
            Some(cause) => cause,
            None => std::future::pending().await,
        }
    }

    /// Stores what has been asked so far, and the clock, and closes the file. Call it once the shards have stopped.
    pub fn stop(&self) {
        let threads = std::mem::take(&mut *self.0.threads.lock().unwrap_or_else(PoisonError::into_inner));
        let Ok([alarms, control]) = <[_; 2]>::try_from(threads) else { return };
        let _ = self.0.signals.send(Signal::Stop);
        alarms.join().expect("the alarm thread does not panic");
        let _ = self.0.commands.send(Command::Stop);
        control.join().expect("the control thread does not panic");
    }
}
