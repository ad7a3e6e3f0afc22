//! `leveret serve`: starts the parts in their order, and stops them in the reverse.

use std::mem;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::Mode;
use sd_notify::NotifyState;
use tokio::runtime::Builder;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, sleep_until};

use super::config::{Config, Service};
use super::listeners::{self, Listeners, Port};
use super::{Outcome, logging, print, set_up, web};
use crate::admin::{self, Admin};
use crate::control::{self, Control};
use crate::engine::Envelope;
use crate::shard::{self, Mailboxes, Room, Shared};
use crate::store::{self, DataFolder};

/// The stores together may fill this share of the memory that we may use.
const STORE_MEMORY_DIVISOR: u64 = 8;
/// A clean stop needs the disk. Without it the end is as a crash, which loses nothing that was confirmed.
const STOP_PATIENCE: Duration = Duration::from_secs(20);

/// A broker that is serving.
struct Running {
    ports: Vec<Port>,
    mailboxes: Mailboxes<Envelope>,
    control: control::Handle,
    shard_ends: UnboundedReceiver<Result<(), String>>,
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
}

pub fn run(config: Config, data_folder: &Path) -> Outcome {
    shard::prepare_process();
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
    logging::start(&config)?;
    if !config.unused.is_empty() {
        tracing::warn!("these settings have no effect in Leveret: {}", config.unused.join(", "));
    }
    // A thread for long requests keeps its free memory until it ends.
    let runtime = Builder::new_current_thread().enable_all().thread_keep_alive(shard::TRIM_AFTER).build()?;
    runtime.block_on(async {
        let mut signals = Signals {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: signal(SignalKind::hangup())?,
        };
        let mut running = start(config, data_folder)?;
        let outcome = running.serve(&mut signals).await;
        web::remove_owner(data_folder);
        outcome
    })
}

fn start(config: Config, data_folder: &Path) -> Outcome<Running> {
    let ports = listeners::prepare(&config)?;
    let definitions = config.definitions.as_deref().map(set_up::read_definitions).transpose()?;
    let folder = DataFolder::open(data_folder)?;
    let shard_count = config.shard_count();

    let mut control = Control::open(&folder.topology_path(), shard_count, config.topology.clone())?;
    set_up::run(&mut control, &folder, &config, definitions)?;
    let (topology, clock, disk) = (control.topology().clone(), control.clock(), folder.disk());
    // The lock must last as long as any thread may write, which is until the process ends.
    mem::forget(folder);
    let mut options = store::Options::default();
    let store_share = config.usable_memory() / STORE_MEMORY_DIVISOR / u64::from(shard_count);
    options.memory_bytes = options.memory_bytes.min(store_share as usize);
    let stores = store::open(disk.clone(), shard_count, &|id| topology.queue_by_id(id).is_some(), options)?;

    let Listeners { ports, amqp, web } = Listeners::open(ports, shard_count, &config.tcp)?;
    let mailboxes = Mailboxes::new(shard_count);
    let control = control.start(mailboxes.clone(), config.limits())?;

    // The HTTP API has room of its own, so that an operator gets in when clients have filled theirs.
    let sockets = shard::socket_limit(shard_count);
    let web_sockets = sockets.div_ceil(8).min(1024);
    let amqp_sockets = (sockets - web_sockets).min(config.connection_max.unwrap_or(usize::MAX));
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(|error| format!("cannot get random bytes: {error}"))?;
    let (ended, shard_ends) = unbounded_channel();
    let (notified, stepped) = (control.clone(), control.clone());
    shard::watch_wall_clock(move || stepped.look_around())?;
    let shared = Shared {
        mailboxes: mailboxes.clone(),
        clock,
        disk,
        settings: Arc::new(config.client),
        secret,
        room: Room::new(amqp_sockets),
        notify: Box::new(move |notice| notified.notify(notice)),
        on_end: Box::new(move |outcome| drop(ended.send(outcome))),
        serving: shard_count.into(),
    };
    shard::start(shared, &topology, stores, amqp)?;

    let running = Running { ports, mailboxes, control, shard_ends };
    running.start_web(web, Room::new(web_sockets), config.metrics.clone(), data_folder)?;
    running.announce(data_folder, &config.metrics.path);
    tell_systemd(NotifyState::Ready);
    Ok(running)
}

/// Does nothing unless `NOTIFY_SOCKET` is set.
fn tell_systemd(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd at NOTIFY_SOCKET: {error}");
    }
}

impl Running {
    fn start_web(
        &self,
        sockets: Vec<(usize, std::net::TcpListener)>,
        room: Arc<Room>,
        metrics: admin::MetricsOptions,
        folder: &Path,
    ) -> Outcome {
        let listeners = self.ports.iter().map(|port| (port.protocol(), port.address)).collect();
        let tls =
            self.ports.iter().filter_map(|port| Some((port.address.port(), port.tls.clone()?))).collect();
        let admin = Admin::new(
            self.control.clone(),
            self.mailboxes.clone(),
            admin::About { listeners, tls, metrics },
        );
        for (index, socket) in sockets {
            let Port { service, tls, .. } = &self.ports[index];
            let kind =
                if *service == Service::Http { admin::Listener::Api } else { admin::Listener::Prometheus };
            let socket = tokio::net::TcpListener::from_std(socket)?;
            tokio::spawn(web::serve_tcp(socket, tls.clone(), admin.router(kind), room.clone()));
        }
        let owner = web::bind_owner(folder)
            .map_err(|error| format!("cannot make a socket in {folder:?}: {error}"))?;
        tokio::spawn(web::serve_owner(owner, admin.router(admin::Listener::Owner)));
        tokio::spawn(admin.sample_rates());
        Ok(())
    }

    fn announce(&self, data_folder: &Path, metrics_path: &str) {
        let mut lines: Vec<_> = self.ports.iter().map(|port| port.describe(metrics_path)).collect();
        lines.push(format!("Data:       {}", data_folder.display()));
        if self.ports.iter().all(|port| port.address.ip().is_loopback()) {
            lines.push(
                "Only this machine can connect. For others, add a user with `leveret user add` and give \
                 --amqp-listen 0.0.0.0:5672."
                    .into(),
            );
        }
        let shards = match self.mailboxes.shard_count() {
            1 => "1 shard".into(),
            count => format!("{count} shards"),
        };
        lines.push(format!("Leveret {} is ready, with {shards}.\n", env!("CARGO_PKG_VERSION")));
        // The broker serves whether or not anybody reads this.
        let _ = print(lines.join("\n"));
    }

    async fn serve(&mut self, signals: &mut Signals) -> Outcome {
        let (mut serving, mut give_up_at) = (self.mailboxes.shard_count(), None);
        while serving > 0 {
            tokio::select! {
                Some(ended) = self.shard_ends.recv() => {
                    ended.map_err(|cause| format!("stopped: {cause}"))?;
                    serving -= 1;
                    continue;
                }
                cause = self.control.failed() => return Err(format!("stopped: {cause}").into()),
                () = sleep_until(give_up_at.unwrap_or_else(Instant::now)), if give_up_at.is_some() => {
                    return Err("gave up waiting for a clean stop; is the disk full or hung?".into());
                }
                _ = signals.hang_up.recv() => {
                    self.reload_certificates();
                    continue;
                }
                _ = signals.terminate.recv() => {}
                _ = signals.interrupt.recv() => {}
            }
            if give_up_at.is_none() {
                give_up_at = Some(Instant::now() + STOP_PATIENCE);
                tracing::info!("stopping");
                tell_systemd(NotifyState::Stopping);
                self.mailboxes.broadcast(|_| Envelope::Stop);
            }
        }
        self.control.stop();
        tracing::info!("stopped");
        Ok(())
    }

    fn reload_certificates(&self) {
        for port in &self.ports {
            match port.tls.as_ref().map(|tls| tls.reload()) {
                Some(Ok(())) => tracing::info!(listener = %port.address, "reloaded the certificates"),
                Some(Err(error)) => {
                    tracing::error!(listener = %port.address, "kept the old certificates: {error}")
                }
                None => {}
            }
        }
    }
}
