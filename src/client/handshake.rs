//! From the protocol header to `connection.open-ok`.

use super::connection::{Connection, Phase};
use super::fault::{Fault, Handled};
use super::session::Capabilities;
use super::{Context, Identity, Mechanism, Peer};
use crate::amqp::{Method, MethodId, Refusal, ReplyCode, Table, TableWriter, Value};
use crate::topology::{Outcome, Request};

/// RabbitMQ's least `frame_max`.
pub(super) const FRAME_MIN: u32 = 8192;
/// Room for client properties, certificates' names and tokens, and no more than that before a login.
pub(super) const HANDSHAKE_FRAME_MAX: u32 = 16 * 1024;

const CAPABILITIES: [&str; 9] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
];

fn offered<'a>(peer: &'a Peer, context: &Context<'a>) -> impl Iterator<Item = Mechanism> + use<'a> {
    let all = context.settings.mechanisms.iter().copied();
    all.filter(|&mechanism| mechanism != Mechanism::External || peer.certificate_name.is_some())
}

fn read_capabilities(properties: Table) -> Capabilities {
    let listed = properties.get("capabilities").and_then(|value| value.as_table()).unwrap_or_default();
    let has = |name| listed.get(name).and_then(|value| value.as_bool()) == Some(true);
    Capabilities {
        authentication_failure_close: has("authentication_failure_close"),
        blocked: has("connection.blocked"),
        consumer_cancel: has("consumer_cancel_notify"),
        qos_updates_consumers: properties.get("product").and_then(|value| value.as_str()) == Some("py-amqp"),
    }
}

/// The user and password in a SASL response.
fn credentials(mechanism: Mechanism, response: &[u8]) -> Option<(&str, &[u8])> {
    if mechanism == Mechanism::AmqPlain {
        let table = Table::parse(response).ok()?;
        return Some((table.get("LOGIN")?.as_str()?, table.get("PASSWORD")?.as_bytes()?));
    }
    let mut parts = response.splitn(3, |&byte| byte == 0).skip(1);
    Some((str::from_utf8(parts.next()?).ok()?, parts.next()?))
}

fn negotiate(what: &str, asked: u32, least: u32, most: u32) -> Result<u32, Refusal> {
    // Zero means no limit.
    if most != 0 && (asked == 0 || asked > most) {
        let text = format!("negotiated {what} = {asked} is higher than the maximum allowed value ({most})");
        Err(Refusal::new(ReplyCode::NotAllowed, text))
    } else if asked != 0 && asked < least {
        let text = format!("negotiated {what} = {asked} is lower than the minimum allowed value ({least})");
        Err(Refusal::new(ReplyCode::NotAllowed, text))
    } else {
        Ok(asked)
    }
}

impl Connection {
    pub(super) fn start(&mut self, context: &Context) {
        let mut entries = Vec::new();
        let mut properties = TableWriter::new(&mut entries);
        properties.table("capabilities", |table| {
            for name in CAPABILITIES {
                table.insert(name, Value::Bool(true));
            }
        });
        let cluster_name = context.topology.cluster_name();
        let texts = [
            ("cluster_name", cluster_name.as_str()),
            ("platform", "Rust"),
            ("product", "Leveret"),
            ("version", env!("CARGO_PKG_VERSION")),
        ];
        for (name, text) in texts {
            properties.insert(name, Value::String(text.as_bytes()));
        }
        let mechanisms = offered(&self.peer, context).map(Mechanism::name).collect::<Vec<_>>().join(" ");
        self.session.output.send(
            0,
            Method::ConnectionStart {
                version_major: 0,
                version_minor: 9,
                server_properties: properties.finish(),
                mechanisms: mechanisms.as_bytes(),
                locales: b"en_US",
            },
        );
        self.phase = Phase::StartOk;
    }

    pub(super) fn shake_hands(&mut self, method: Method, context: &mut Context) -> Handled {
        let outcome = match (&self.phase, method) {
            (Phase::StartOk, Method::ConnectionStartOk { client_properties, mechanism, response, .. }) => {
                self.session.capabilities = read_capabilities(client_properties);
                self.client_properties = client_properties.into();
                self.log_in(mechanism, response, context)
            }
            (Phase::TuneOk, Method::ConnectionTuneOk { channel_max, frame_max, heartbeat }) => {
                self.tune(channel_max, frame_max, heartbeat, context)
            }
            (Phase::Open, Method::ConnectionOpen { virtual_host }) => self.open(virtual_host, context),
            _ => Err(Refusal::new(
                ReplyCode::CommandInvalid,
                format!("unexpected {} in the handshake", method.name()),
            )),
        };
        outcome.map_err(|refusal| Fault::new(refusal, method.id()))
    }

    fn log_in(&mut self, mechanism: &str, response: &[u8], context: &mut Context) -> Result<(), Refusal> {
        let unknown = || {
            Refusal::new(ReplyCode::CommandInvalid, format!("unknown authentication mechanism '{mechanism}'"))
        };
        let chosen =
            offered(&self.peer, context).find(|offer| offer.name() == mechanism).ok_or_else(unknown)?;
        let address = self.peer.remote.ip().to_canonical();
        let user = match (&self.peer.certificate_name, chosen) {
            (Some(name), Mechanism::External) => {
                context.topology.authenticate_external(name, address.is_loopback())
            }
            _ => {
                let (user, password) = credentials(chosen, response).unwrap_or_default();
                context.topology.authenticate(user, password, address.is_loopback())
            }
        };
        self.mechanism = chosen;
        let pause_ms = context.settings.logins.pause_ms(address, user.is_ok(), context.now.clock_ms);
        if let (Err(refusal), 0) = (&user, pause_ms) {
            tracing::warn!(peer = %self.peer.remote, cause = ?refusal.reply_text(), "refused a login");
        }
        self.phase = Phase::LoginChecked(user.ok());
        if pause_ms == 0 {
            self.answer_login(context);
        } else {
            self.deadline_ms = context.now.clock_ms + pause_ms;
        }
        Ok(())
    }

    pub(super) fn answer_login(&mut self, context: &mut Context) {
        let Phase::LoginChecked(user) = &mut self.phase else { return };
        if let Some(user) = user.take() {
            self.session.identity.user = user;
            let &super::Settings { channel_max, frame_max, heartbeat_seconds: heartbeat, .. } =
                context.settings;
            self.session.output.send(0, Method::ConnectionTune { channel_max, frame_max, heartbeat });
            self.phase = Phase::TuneOk;
        } else if self.session.capabilities.authentication_failure_close {
            let text = format!(
                "Login was refused using authentication mechanism {}. For details see the broker logfile.",
                self.mechanism.name()
            );
            self.fail(Fault::with(ReplyCode::AccessRefused, text, MethodId::default()), context);
        } else {
            self.hang_up(context);
        }
    }

    fn tune(
        &mut self,
        channel_max: u16,
        frame_max: u32,
        heartbeat: u16,
        context: &Context,
    ) -> Result<(), Refusal> {
        let settings = context.settings;
        let frame_max = negotiate("frame_max", frame_max, FRAME_MIN, settings.frame_max)?;
        let channel_max = negotiate("channel_max", channel_max.into(), 1, settings.channel_max.into())?;
        let largest_useful = (settings.max_message_size as u32).max(FRAME_MIN);
        self.session.frame_max = if frame_max == 0 { largest_useful } else { frame_max };
        self.channel_max = if channel_max == 0 { u16::MAX } else { channel_max as u16 };
        self.heartbeat_seconds = heartbeat;
        self.phase = Phase::Open;
        Ok(())
    }

    fn open(&mut self, name: &str, context: &mut Context) -> Result<(), Refusal> {
        let missing = || Refusal::new(ReplyCode::NotAllowed, format!("vhost {name} not found"));
        let (vhost, user) =
            (context.topology.vhost(name).ok_or_else(missing)?.id, self.session.identity.user.clone());
        context.topology.may_enter(&user, vhost)?;
        let request = Request::Admit { vhost, user: user.to_string(), connection: self.session.id };
        context.post.request(request, Some(self.session.address()));
        self.session.identity = Identity { user, vhost };
        self.is_admitted = true;
        self.phase = Phase::Admission;
        Ok(())
    }

    pub(super) fn admitted(&mut self, outcome: Outcome, context: &mut Context) -> Handled {
        let blamed = Method::ConnectionOpen { virtual_host: "" }.id();
        outcome.map_err(|refusal| Fault::new(refusal, blamed))?;
        self.session.output.send(0, Method::ConnectionOpenOk);
        self.session.counters.connections_opened = 1;
        self.run(context.now);
        let vhost = context.topology.vhost_name(self.session.identity.vhost);
        tracing::debug!(peer = %self.peer.remote, user = ?self.session.identity.user, ?vhost, "opened a connection");
        Ok(())
    }
}
