//! Bindings, among them each queue's implicit one to the default exchange.

use std::sync::Arc;

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use percent_encoding::utf8_percent_encode;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::admin::call::{Call, DONE, RESERVED, Reply};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::fields::Fields;
use crate::admin::json::{merged, table_to_json};
use crate::admin::listing::{Key, Row};
use crate::amqp::FieldTable;
use crate::topology::{
    Binding, BindingRequest, Destination, Planner, QueueDefinition, Request, Topology, Vhost, VhostId,
};

pub struct BindingRow {
    vhost: Arc<str>,
    source: Arc<str>,
    destination: Arc<str>,
    /// `None` for a queue's implicit binding.
    binding: Option<Arc<Binding>>,
}

impl BindingRow {
    pub fn new(binding: &Arc<Binding>, vhost: &Vhost, topology: &Topology) -> Self {
        let name = |end| topology.destination_name(end).cloned().unwrap_or_default();
        let (source, destination) = (name(Destination::Exchange(binding.source)), name(binding.destination));
        Self { vhost: vhost.name.clone(), source, destination, binding: Some(binding.clone()) }
    }

    fn implicit(queue: &QueueDefinition, vhost: &Vhost) -> Self {
        Self {
            vhost: vhost.name.clone(),
            source: Arc::default(),
            destination: queue.name.clone(),
            binding: None,
        }
    }

    fn key(&self) -> &str {
        self.binding.as_ref().map_or(&*self.destination, |binding| &binding.key)
    }

    fn arguments(&self) -> FieldTable {
        self.binding.as_ref().map(|binding| binding.arguments.clone()).unwrap_or_default()
    }

    /// As definitions have it.
    pub fn definition(&self) -> Value {
        let to_exchange = self
            .binding
            .as_ref()
            .is_some_and(|binding| matches!(binding.destination, Destination::Exchange(_)));
        json!({
            "source": self.source,
            "vhost": self.vhost,
            "destination": self.destination,
            "destination_type": if to_exchange { "exchange" } else { "queue" },
            "routing_key": self.key(),
            "arguments": table_to_json(self.arguments().as_table()),
        })
    }
}

impl Row for BindingRow {
    fn vhost(&self) -> &str {
        &self.vhost
    }

    fn name(&self) -> &str {
        &self.source
    }

    fn other_names(&self) -> [&str; 2] {
        [&self.destination, self.key()]
    }

    fn quick_key(&self, field: &str) -> Option<Key<'_>> {
        match field {
            "source" => Some(Key::Text(self.name().into())),
            "destination" => Some(Key::Text((&*self.destination).into())),
            "routing_key" => Some(Key::Text(self.key().into())),
            _ => None,
        }
    }

    fn age(&self) -> u64 {
        self.binding.as_ref().map_or(0, |binding| binding.id)
    }

    fn to_json(&self) -> Value {
        merged(self.definition(), json!({ "properties_key": properties_key(self.key(), &self.arguments()) }))
    }
}

/// Names a binding among those between the same two ends. Only the hash differs from RabbitMQ's.
fn properties_key(key: &str, arguments: &FieldTable) -> String {
    let quoted = utf8_percent_encode(key, RESERVED).to_string().replace("%20", "+");
    match (key.is_empty(), arguments.is_empty()) {
        (true, true) => "~".into(),
        (false, true) => quoted,
        (_, false) => {
            let hash = Sha256::digest(arguments.as_table().as_bytes());
            format!("{quoted}~{}", BASE64_URL_SAFE_NO_PAD.encode(&hash[..9]))
        }
    }
}

/// `fields` gives the routing key and the arguments.
pub fn request(
    vhost: VhostId,
    source: &str,
    destination: &str,
    to_exchange: bool,
    fields: &Fields,
) -> ApiResult<BindingRequest> {
    Ok(BindingRequest {
        vhost,
        source: source.into(),
        destination: destination.into(),
        to_exchange,
        key: fields.text("routing_key")?.unwrap_or("").into(),
        arguments: fields.table("arguments")?,
        connection: None,
    })
}

fn rows_from(source: &str, vhost: &Vhost, topology: &Topology) -> Vec<BindingRow> {
    if source.is_empty() {
        return topology.queues_in(vhost).map(|queue| BindingRow::implicit(queue, vhost)).collect();
    }
    let bindings = topology.exchange(vhost.id, source).into_iter().flat_map(|exchange| exchange.bindings());
    bindings.map(|binding| BindingRow::new(binding, vhost, topology)).collect()
}

fn rows_to(name: &str, to_exchange: bool, vhost: &Vhost, topology: &Topology) -> Vec<BindingRow> {
    let queue = topology.queue(vhost.id, name).filter(|_| !to_exchange);
    let exchange = topology.exchange(vhost.id, name).filter(|_| to_exchange);
    let end = queue
        .map(|queue| Destination::Queue(queue.id))
        .or(exchange.map(|exchange| Destination::Exchange(exchange.id)));
    let explicit = end.into_iter().flat_map(|end| topology.bindings_to(end));
    (queue.map(|queue| BindingRow::implicit(queue, vhost)).into_iter())
        .chain(explicit.map(|binding| BindingRow::new(binding, vhost, topology)))
        .collect()
}

fn path_is_to_exchange(call: &Call) -> ApiResult<bool> {
    match call.segment("kind") {
        "q" => Ok(false),
        "e" => Ok(true),
        _ => Err(ApiError::missing()),
    }
}

fn rows_between(call: &Call, topology: &Topology) -> ApiResult<Vec<BindingRow>> {
    let mut rows =
        rows_to(call.segment("destination"), path_is_to_exchange(call)?, call.vhost(topology)?, topology);
    rows.retain(|row| &*row.source == call.exchange_name("source"));
    Ok(rows)
}

/// Some clients put the routing key itself where its quoted form belongs.
fn find(call: &Call, topology: &Topology) -> ApiResult<BindingRow> {
    let (mut rows, wanted) = (rows_between(call, topology)?, call.segment("properties"));
    let place = (rows.iter().position(|row| properties_key(row.key(), &row.arguments()) == wanted))
        .or_else(|| rows.iter().position(|row| row.key() == wanted && row.arguments().is_empty()));
    Ok(rows.swap_remove(place.ok_or_else(ApiError::missing)?))
}

pub fn list(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    let with_implicit = call.query("implicit") != Some("false");
    let rows = |vhost| {
        topology
            .exchanges_in(vhost)
            .filter(move |exchange| with_implicit || !exchange.name.is_empty())
            .flat_map(move |exchange| rows_from(&exchange.name, vhost, topology))
    };
    Reply::list(call.vhosts(topology)?.into_iter().flat_map(rows))
}

pub fn from_exchange(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    Reply::list(rows_from(call.exchange_name("exchange"), call.vhost(topology)?, topology))
}

pub fn to_exchange(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    Reply::list(rows_to(call.exchange_name("exchange"), true, call.vhost(topology)?, topology))
}

pub fn to_queue(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    Reply::list(rows_to(call.segment("queue"), false, call.vhost(topology)?, topology))
}

pub fn between(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    Reply::list(rows_between(call, topology)?)
}

pub fn get(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    Ok(Reply::Json(find(call, topology)?.to_json()))
}

fn path_request(call: &Call, topology: &Topology, fields: &Fields) -> ApiResult<BindingRequest> {
    let (source, destination) = (call.exchange_name("source"), call.segment("destination"));
    request(call.target_vhost(topology)?, source, destination, path_is_to_exchange(call)?, fields)
}

pub fn create(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    let binding = path_request(call, planner.topology(), &call.fields()?)?;
    let key = properties_key(&binding.key, &binding.arguments);
    let [destination, key] = [&binding.destination, &key]
        .map(|part| utf8_percent_encode(part, RESERVED).to_string().replace("%7E", "~"));
    call.perform(planner, &Request::Bind(binding))?;
    Ok(Reply::Raw(
        (StatusCode::CREATED, [(header::LOCATION, format!("{destination}/{key}"))]).into_response(),
    ))
}

pub fn delete(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    let row = find(call, planner.topology())?;
    let ends = path_request(call, planner.topology(), &Fields::default())?;
    call.perform(
        planner,
        &Request::Unbind(BindingRequest { key: row.key().into(), arguments: row.arguments(), ..ends }),
    )?;
    DONE
}
