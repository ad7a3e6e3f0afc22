//! `--print-config`: the settings as a start on this machine would use them.

use std::path::{self, Path};

use bytesize::ByteSize;
use serde_json::json;

use super::{Config, Listen, Outcome};
use crate::cli::manage::{cell, pairs};
use crate::control::Gauges;
use crate::shard::TlsSettings;

impl Config {
    pub(in crate::cli) fn show(&self, data_folder: &Path) -> Outcome<String> {
        let Self { client, tcp, topology, .. } = self;
        let first = self.first_start();
        let [configure, write, read] = &first.permissions;
        let (folder, shards) = (path::absolute(data_folder)?, self.shard_count());
        // A folder that is yet to be made will be on the volume of its nearest ancestor.
        let gauges =
            folder.ancestors().find_map(|it| Gauges::new(&it.join("any"), self.limits(), shards).ok());
        let limits = gauges.ok_or("cannot measure the data folder's volume")?.read();
        let mechanisms: Vec<_> = client.mechanisms.iter().map(|it| it.name()).collect();
        let settings = [
            ("Data folder", json!(folder.to_string_lossy())),
            ("Shards", json!(shards)),
            ("Memory limit", json!(ByteSize(limits.memory_limit).to_string())),
            ("Free disk limit", json!(ByteSize(limits.disk_free_limit).to_string())),
            ("Log", json!(format!("{}, as {:?}", self.log_level(), self.log_format).to_lowercase())),
            ("Definitions", json!(self.definitions.as_deref().map(Path::to_string_lossy))),
            ("  skipped if unchanged", json!(self.skip_if_unchanged)),
            ("  without the unsupported", json!(self.skip_unsupported)),
            ("heartbeat", json!(client.heartbeat_seconds)),
            ("handshake_timeout", json!(client.handshake_timeout_ms)),
            ("consumer_timeout", json!(client.consumer_timeout_ms)),
            ("connection_max", json!(self.connection_max)),
            ("channel_max", json!(client.channel_max)),
            ("frame_max", json!(client.frame_max)),
            ("max_message_size", json!(client.max_message_size)),
            ("auth_mechanisms", json!(mechanisms)),
            ("loopback_users", json!([&["guest".into()], &topology.loopback_users[..]].concat())),
            ("cluster_name", json!(topology.cluster_name)),
            ("default_queue_type", json!(topology.queue_kind.name())),
            ("default_vhost", json!(first.vhost)),
            ("default_user", json!(first.user.as_ref().map(|(name, _)| name))),
            ("default_pass", json!(first.user.as_ref().map(|_| "(hidden)"))),
            ("default_user_tags", json!(first.tags)),
            ("default_permissions", json!({ "configure": configure, "write": write, "read": read })),
            (
                "tcp_listen_options",
                json!({
                    "backlog": tcp.backlog, "nodelay": tcp.nodelay, "keepalive": tcp.keepalive,
                    "sndbuf": tcp.send_buffer_bytes, "recbuf": tcp.receive_buffer_bytes,
                }),
            ),
            (
                "prometheus",
                json!({ "path": self.metrics.path, "return_per_object_metrics": self.metrics.per_object }),
            ),
            ("Without effect", json!(self.unused)),
        ];
        let listeners = self.listeners.iter().map(|Listen { service, address, tls }| {
            let tls = tls.as_ref().map(show_tls).unwrap_or_default();
            (format!("{} listener", format!("{service:?}").to_uppercase()), format!("{address}{tls}"))
        });
        Ok(pairs(listeners.chain(settings.map(|(name, value)| (name.into(), cell(Some(&value)))))))
    }
}

fn show_tls(tls: &TlsSettings) -> String {
    let clients = match (tls.verify_clients, tls.require_client_certificate) {
        (false, _) => "are not asked for one",
        (true, false) => "may show one",
        (true, true) => "must show one",
    };
    format!(", TLS with the certificate {:?}; clients {clients}", tls.certificate)
}
