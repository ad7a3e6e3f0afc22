//! Prometheus metrics, under RabbitMQ's names so that existing dashboards and alerts work.

mod objects;
mod text;
mod totals;

use std::sync::Arc;

use axum::http::header;
use axum::response::IntoResponse;

use self::objects::{CHANNELS, CONNECTIONS, Metric, QUEUES};
use self::text::Text;
use super::api::connections::ConnectionRow;
use super::api::queues::QueueRow;
use super::call::{Call, Reply, off_thread};
use super::error::ApiResult;
use super::listing::Row;

fn reply(text: Text) -> ApiResult<Reply> {
    Ok(Reply::Raw(
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text.text).into_response(),
    ))
}

/// With `sums`, the queues' metrics are among them, added up.
async fn broker_wide(call: &Call, endpoint: &str, sums: bool) -> ApiResult<Text> {
    let statistics = call.state.ledger.current(&call.state.shards).await?;
    let topology = call.state.control.topology().await;
    let mut text = Text::default();
    totals::identity(&mut text, &topology, endpoint);
    totals::node(&mut text, &call.state, &statistics, &topology);
    totals::messages(&mut text, &statistics);
    totals::own(&mut text, &statistics);
    for metric in QUEUES.iter().filter(|_| sums) {
        text.family("rabbitmq_", metric.name, metric.help).sample(&[], (metric.value)(&statistics.broker()));
    }
    Ok(text)
}

pub async fn totals(call: Arc<Call>) -> ApiResult<Reply> {
    if call.state.about.metrics.per_object {
        return per_object(call).await;
    }
    reply(broker_wide(&call, "aggregated", true).await?)
}

pub async fn per_object(call: Arc<Call>) -> ApiResult<Reply> {
    let text = broker_wide(&call, "per-object", false).await?;
    each_object(&call, text, "rabbitmq_", |_| true).await
}

/// Only the groups that `family` parameters name, in the vhosts that `vhost` parameters name, or in all.
pub async fn detailed(call: Arc<Call>) -> ApiResult<Reply> {
    let mut text = Text::default();
    totals::identity(&mut text, &*call.state.control.topology().await, "detailed");
    let families: Vec<_> = call.queries("family").map(String::from).collect();
    // RabbitMQ has the count of consumers in two groups.
    let wanted = move |group: &str| {
        families
            .iter()
            .any(|name| name == group || name == "queue_metrics" && group == "queue_consumer_count")
    };
    each_object(&call, text, "rabbitmq_detailed_", wanted).await
}

async fn each_object(
    call: &Call,
    mut text: Text,
    prefix: &'static str,
    wanted: impl Fn(&str) -> bool + Send + Sync + 'static,
) -> ApiResult<Reply> {
    let with_channels = CHANNELS.iter().any(|metric| wanted(metric.group));
    let with_clients = with_channels || CONNECTIONS.iter().any(|metric| wanted(metric.group));
    let clients =
        if with_clients { call.state.shards.clients(|_| true, with_channels).await? } else { Vec::new() };
    let in_scope =
        |vhost: &str| call.query("vhost").is_none() || call.queries("vhost").any(|name| name == vhost);
    let (queues, connections): (Vec<_>, Vec<_>) = {
        let statistics = call.state.ledger.current(&call.state.shards).await?;
        let topology = call.state.control.topology().await;
        let vhosts = topology.vhosts().filter(|vhost| in_scope(&vhost.name));
        let connections = clients.into_iter().map(|client| ConnectionRow::new(client, &topology));
        (
            vhosts.flat_map(|vhost| QueueRow::all(vhost, &topology, &statistics)).collect(),
            connections.filter(|row| in_scope(row.vhost())).collect(),
        )
    };
    off_thread(move || {
        let mut section = Section { text: &mut text, prefix, wanted: &wanted };
        section.write(QUEUES, "queue", &queues, |row| &row.reading);
        section.write(CONNECTIONS, "connection", &connections, |row| &row.client.status);
        let channels: Vec<_> = connections.into_iter().flat_map(ConnectionRow::channels).collect();
        section.write(CHANNELS, "channel", &channels, |row| row.status());
        reply(text)
    })
    .await
}

struct Section<'a> {
    text: &'a mut Text,
    prefix: &'a str,
    wanted: &'a dyn Fn(&str) -> bool,
}

impl Section<'_> {
    fn write<R: Row, T>(&mut self, metrics: &[Metric<T>], label: &str, rows: &[R], figures: fn(&R) -> &T) {
        for metric in metrics.iter().filter(|metric| (self.wanted)(metric.group)) {
            self.text.family(self.prefix, metric.name, metric.help);
            for row in rows {
                self.text
                    .sample(&[("vhost", row.vhost()), (label, row.name())], (metric.value)(figures(row)));
            }
        }
    }
}
