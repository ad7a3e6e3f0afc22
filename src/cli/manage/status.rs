//! `leveret status`.

use serde_json::Value;

use super::output::{cell, pairs};
use super::{Outcome, Session};

const TOTALS: &[(&str, &str)] = &[
    ("Name", "/cluster_name"),
    ("Connections", "/object_totals/connections"),
    ("Channels", "/object_totals/channels"),
    ("Consumers", "/object_totals/consumers"),
    ("Exchanges", "/object_totals/exchanges"),
    ("Queues", "/object_totals/queues"),
    ("Ready", "/queue_totals/messages_ready"),
    ("Unacknowledged", "/queue_totals/messages_unacknowledged"),
    ("Published/s", "/message_stats/publish_details/rate"),
    ("Delivered/s", "/message_stats/deliver_get_details/rate"),
];

pub(super) fn show(session: &Session) -> Outcome {
    let mut overview = session.api.get("/overview")?;
    // Only users with the monitoring tag are shown listeners and nodes.
    if overview.get("listeners").is_some() {
        overview["nodes"] = session.api.get("/nodes")?;
    }
    session.report(&overview, || {
        let text = |value: &Value| cell(Some(value));
        let broker = format!("{} {}", text(&overview["product_name"]), text(&overview["product_version"]));
        let mut rows = vec![("Broker", broker)];
        rows.extend(TOTALS.iter().map(|&(name, pointer)| (name, cell(overview.pointer(pointer)))));
        for listener in overview["listeners"].as_array().into_iter().flatten() {
            let [protocol, ip, port] = ["protocol", "ip_address", "port"].map(|field| text(&listener[field]));
            rows.push(("Listener", format!("{protocol} on {ip}, port {port}")));
        }
        for node in overview["nodes"].as_array().into_iter().flatten() {
            let size = |field| bytesize::ByteSize(node[field].as_u64().unwrap_or(0));
            let alarm = |field| if node[field] == true { "; ALARM: publishers are blocked" } else { "" };
            rows.push((
                "Memory",
                format!("{} of {}{}", size("mem_used"), size("mem_limit"), alarm("mem_alarm")),
            ));
            rows.push(("Disk", format!("{} free{}", size("disk_free"), alarm("disk_free_alarm"))));
        }
        pairs(rows.into_iter().map(|(name, value)| (name.into(), value)))
    })
}
