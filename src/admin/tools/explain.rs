//! Where a message would go, or why nowhere.

use std::sync::Arc;

use serde_json::{Value, json};

use super::strictly;
use crate::admin::api::messages::{encode_properties, short_text};
use crate::admin::call::{Call, Reply};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::json::table_to_json;
use crate::amqp::Properties;
use crate::message::View;
use crate::routing::ExchangeKind;
use crate::topology::{Access, Binding, Destination, Resource, Topology, Visit};

const KEYS_MAX: usize = 64;
/// What a client's frame holds, by default.
const PROPERTIES_BYTES: usize = 128 * 1024;

pub fn explain(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    let fields = strictly(call.fields()?, &["routing_key", "headers", "properties"])?;
    let (vhost, name) = (call.target_vhost(topology)?, call.exchange_name("exchange"));
    topology.check(&call.user.name, vhost, Access::Read, Resource::Exchange(name))?;
    let exchange = topology.find_exchange(vhost, name)?;

    let (key, mut properties) =
        (short_text(&fields, "routing_key")?.unwrap_or(""), fields.object("properties")?);
    if let Some(headers) = fields.get("headers")
        && properties.0.insert("headers".into(), headers.clone()).is_some()
    {
        return Err(ApiError::bad_request("give 'headers' once, beside 'properties' or in them"));
    }
    let encoded = encode_properties(&properties)?;
    if encoded.len() > PROPERTIES_BYTES {
        return Err(ApiError::bad_request(format!("properties may take at most {PROPERTIES_BYTES} bytes")));
    }
    let properties = Properties::decode_trusted(&encoded);
    let keys = View { key: key.as_bytes(), ..View::default() }.routing_keys(&properties);
    if keys.len() > KEYS_MAX {
        return Err(ApiError::bad_request(format!(
            "with CC and BCC, at most {KEYS_MAX} keys can be explained"
        )));
    }

    let explanation = topology.explain(exchange, &keys, &properties)?;
    let mut queues =
        Vec::from_iter(explanation.queues.iter().filter_map(|&id| Some(&topology.queue_by_id(id)?.name)));
    queues.sort_unstable();
    let delays = explanation.visits.iter().filter_map(|visit| {
        visit.delay_ms.map(|delay_ms| json!({ "exchange": visit.exchange.name, "delay_ms": delay_ms }))
    });
    let reason = queues.is_empty().then(|| {
        let mut dead_ends = explanation.visits.iter().filter(|visit| visit.alternate.is_none());
        let first = dead_ends.find_map(|visit| why_unmatched(visit, key));
        first.unwrap_or_else(|| "Its exchanges lead only to each other, and to no queue.".into())
    });
    Ok(Reply::Json(json!({
        "queues": queues,
        "delayed": Vec::from_iter(delays),
        "reason": reason,
        "steps": Vec::from_iter(explanation.visits.iter().enumerate().map(|(index, visit)| step(visit, index == 0, key, topology))),
    })))
}

fn why_unmatched(visit: &Visit, key: &str) -> Option<String> {
    if !visit.matched.is_empty() || !visit.named.is_empty() {
        return None;
    }
    let name = &visit.exchange.name;
    let why = match visit.exchange.kind {
        _ if name.is_empty() => {
            format!("The default exchange routes by queue name, and no queue is named '{key}'.")
        }
        _ if visit.others.is_empty() => format!("Exchange '{name}' has no bindings."),
        ExchangeKind::Headers => format!("No binding of exchange '{name}' matches these headers."),
        _ => format!("No binding of exchange '{name}' matches the key '{key}'."),
    };
    Some(match &visit.exchange.alternate {
        Some(alternate) if visit.alternate.is_none() => {
            format!("{why} Its alternate exchange '{alternate}' does not exist.")
        }
        _ => why,
    })
}

fn step(visit: &Visit, is_first: bool, key: &str, topology: &Topology) -> Value {
    let binding = |destination, key: &str, arguments, matched| {
        json!({
            "destination": topology.destination_name(destination),
            "destination_type": if matches!(destination, Destination::Queue(_)) { "queue" } else { "exchange" },
            "routing_key": key,
            "arguments": arguments,
            "matched": matched,
        })
    };
    let declared = |matched| {
        move |told: &&Arc<Binding>| {
            binding(told.destination, &told.key, table_to_json(told.arguments.as_table()), matched)
        }
    };
    let implicit = visit.named.iter().filter_map(|&id| topology.queue_by_id(id));
    let implicit = implicit.map(|queue| binding(Destination::Queue(queue.id), &queue.name, json!({}), true));
    let bindings = implicit
        .chain(visit.matched.iter().map(declared(true)))
        .chain(visit.others.iter().map(declared(false)));
    let internal = (is_first && visit.exchange.internal)
        .then(|| "It is internal, so clients cannot publish to it.".into());
    json!({
        "exchange": visit.exchange.name,
        "type": visit.exchange.kind_name(),
        "delay_ms": visit.delay_ms,
        "alternate": visit.alternate.map(|alternate| &alternate.name),
        "binding_count": visit.exchange.bindings().len() + visit.named.len(),
        "note": internal.or_else(|| why_unmatched(visit, key)),
        "bindings": Vec::from_iter(bindings),
    })
}
