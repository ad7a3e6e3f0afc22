//! Exchanges.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::admin::call::{Call, DONE, Reply};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::fields::Fields;
use crate::admin::figures::Figure;
use crate::admin::json::{merged, table_to_json, without_nulls};
use crate::admin::listing::Row;
use crate::topology::{Exchange, ExchangeDefinition, Planner, Request, Topology, Vhost, VhostId};

pub fn to_json(exchange: &ExchangeDefinition, vhost: &str) -> Value {
    json!({
        "name": exchange.name,
        "vhost": vhost,
        "type": exchange.kind_name(),
        "durable": exchange.durable,
        "auto_delete": exchange.auto_delete,
        "internal": exchange.internal,
        "arguments": table_to_json(exchange.arguments.as_table()),
    })
}

pub fn declaration(vhost: VhostId, name: &str, fields: &Fields) -> ApiResult<Request> {
    Ok(Request::DeclareExchange {
        vhost,
        name: name.into(),
        kind: fields.text("type")?.unwrap_or("direct").into(),
        durable: fields.flag("durable")?.unwrap_or(false),
        auto_delete: fields.flag("auto_delete")?.unwrap_or(false),
        internal: fields.flag("internal")?.unwrap_or(false),
        arguments: fields.table("arguments")?,
    })
}

struct ExchangeRow {
    definition: Arc<ExchangeDefinition>,
    vhost: Arc<str>,
}

impl ExchangeRow {
    fn new(exchange: &Exchange, vhost: &Vhost) -> Self {
        Self { definition: exchange.definition.clone(), vhost: vhost.name.clone() }
    }
}

impl Row for ExchangeRow {
    fn vhost(&self) -> &str {
        &self.vhost
    }

    fn name(&self) -> &str {
        &self.definition.name
    }

    fn to_json(&self) -> Value {
        let policy = json!({ "policy": self.definition.policy.as_ref().map(|policy| &policy.name) });
        merged(to_json(&self.definition, &self.vhost), without_nulls(policy))
    }
}

pub fn find<'a>(call: &Call, topology: &'a Topology) -> ApiResult<&'a Exchange> {
    topology.exchange(call.vhost(topology)?.id, call.exchange_name("exchange")).ok_or_else(ApiError::missing)
}

pub fn list(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    let rows = |vhost| topology.exchanges_in(vhost).map(move |exchange| ExchangeRow::new(exchange, vhost));
    Reply::list(call.vhosts(topology)?.into_iter().flat_map(rows))
}

pub async fn get(call: Arc<Call>) -> ApiResult<Reply> {
    let statistics = call.state.ledger.current(&call.state.shards).await?;
    let topology = call.state.control.topology().await;
    let exchange = find(&call, &topology)?;
    let delayed = exchange.delay_queue.map(|queue| statistics.queue(queue).count(Figure::Delayed));
    let more = without_nulls(json!({ "incoming": [], "outgoing": [], "messages_delayed": delayed }));
    Ok(Reply::Json(merged(ExchangeRow::new(exchange, call.vhost(&topology)?).to_json(), more)))
}

pub fn put(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    let vhost = call.target_vhost(planner.topology())?;
    let existed = find(call, planner.topology()).is_ok();
    call.perform(planner, &declaration(vhost, call.exchange_name("exchange"), &call.fields()?)?)?;
    Reply::stored(existed)
}

pub fn delete(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    let exchange = find(call, planner.topology())?;
    let (vhost, name) = (exchange.vhost, exchange.name.to_string());
    call.perform(
        planner,
        &Request::DeleteExchange { vhost, name, if_unused: call.strict_flag("if-unused")? },
    )?;
    DONE
}
