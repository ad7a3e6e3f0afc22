//! Every page: what it asks of the API, and the template that shows it.

use std::time::{Duration, Instant};

use askama::Template;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::chart::Chart;
use super::facts::Facts;
use super::form::Parameters;
use super::graph::Graph;
use super::history::Subject;
use super::html;
use super::link::Link;
use super::page::Page;
use super::picture::Picture;
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::figures::{Figure, Reading};
use crate::admin::login::Guard;
use crate::topology::{Destination, Topology, VhostId, exchange_spelt, spell_exchange};

const MESSAGES_SHOWN: usize = 20;
const BODY_BYTES_SHOWN: &str = "16384";
/// A search among messages takes no further step after this long, and offers to go on.
const SEARCH_TIME: Duration = Duration::from_millis(100);

const QUEUE: &str = "/api/queues/{vhost}/{queue}";
const EXCHANGE: &str = "/api/exchanges/{vhost}/{exchange}";

/// Renders a template that sees `page`, `data` and any further fields.
macro_rules! render {
    ($path:tt, $page:expr, $data:expr $(, $field:ident: $kind:ty)*) => {{
        #[derive(Template)]
        #[template(path = $path)]
        struct View<'a> {
            page: &'a Page,
            data: Value,
            $($field: $kind,)*
        }
        html(View { data: $data, page: $page, $($field,)* })
    }};
}

pub const PATHS: [&str; 16] = [
    "/",
    "/queues",
    "/queue",
    "/exchanges",
    "/exchange",
    "/bindings",
    "/connections",
    "/connection",
    "/consumers",
    "/policies",
    "/users",
    "/user",
    "/vhosts",
    "/vhost",
    "/definitions",
    "/export",
];

pub async fn show(page: &Page) -> ApiResult<Response> {
    Ok(match page.path.as_str() {
        "" => overview(page).await?,
        "queues" => render!("queues.html", page, page.list("/api/queues/{vhost?}").await?),
        "queue" => queue(page).await?,
        "exchanges" => render!("exchanges.html", page, page.list("/api/exchanges/{vhost?}").await?),
        "exchange" => exchange(page).await?,
        "bindings" => render!("bindings.html", page, page.list("/api/bindings/{vhost?}").await?),
        "connections" => {
            let path =
                if page.is("vhost", "") { "/api/connections" } else { "/api/vhosts/{vhost}/connections" };
            render!("connections.html", page, page.list(path).await?)
        }
        "connection" => {
            let mut data = page.get("/api/connections/{connection}").await?;
            data["list"] = page.list("/api/connections/{connection}/channels").await?;
            render!("connection.html", page, data)
        }
        "consumers" => render!("consumers.html", page, page.list("/api/consumers/{vhost?}").await?),
        "policies" => {
            let base = if page.is("tab", "operator") { "/api/operator-policies" } else { "/api/policies" };
            let mut data = page.list(&format!("{base}/{{vhost?}}")).await?;
            for method in ["PUT", "DELETE"] {
                data[method] = format!("{method} {base}/{{vhost}}/{{name}}").into();
            }
            render!("policies.html", page, data)
        }
        "users" => render!("users.html", page, page.list("/api/users").await?),
        "user" => render!("user.html", page, with_grants(page, "/api/users/{user}").await?),
        "vhosts" => render!("vhosts.html", page, page.list("/api/vhosts").await?),
        "vhost" => {
            let mut data = with_grants(page, "/api/vhosts/{vhost}").await?;
            data["limits"] = page.get("/api/vhost-limits/{vhost}").await?[0]["value"].clone();
            render!("vhost.html", page, data)
        }
        "definitions" => {
            Guard::Administrator.check(&page.user, None)?;
            render!("definitions.html", page, page.get("/api/overview").await?)
        }
        "export" => {
            page.send("GET /api/definitions/{vhost?}", &page.names().with("download", "true"), Body::empty())
                .await?
        }
        _ => return Err(ApiError::missing()),
    })
}

pub fn failure(page: &Page, error: ApiError) -> Response {
    let (status, title, advice) = match error.status {
        StatusCode::NOT_FOUND => (
            error.status,
            "This is not here",
            "It may have been deleted, or its connection may have closed.".into(),
        ),
        StatusCode::UNAUTHORIZED => (
            StatusCode::FORBIDDEN,
            "You may not see this",
            format!("{}. An administrator can change your tags and permissions.", error.reason),
        ),
        status => (status, "This page cannot be shown", error.reason),
    };
    (status, render!("failure.html", page, json!({ "title": title, "advice": advice }))).into_response()
}

/// A part of a page that fails tells why in its place.
fn or_refusal(reply: ApiResult<Value>) -> Value {
    reply.unwrap_or_else(|error| json!({ "refusal": error.reason }))
}

async fn overview(page: &Page) -> ApiResult<Response> {
    let mut data = page.get("/api/overview").await?;
    let longest = Parameters::parse(b"page=1&page_size=5&sort=messages&sort_reverse=true");
    data["longest"] = page.ask("GET /api/queues", &longest).await?;
    if page.monitors() {
        data["node"] = page.get("/api/nodes").await?[0].clone();
    }
    let state = &page.state;
    let statistics = state.ledger.current(&state.shards).await?;
    let charts = if page.monitors() {
        let samples = state.histories.record_broker(&statistics);
        let mut charts = Chart::of_messages(&samples, Figure::Received, Figure::Delayed);
        charts.extend(Chart::of_shards(&samples));
        charts
    } else {
        let topology = state.control.topology().await;
        let vhosts = page.vhosts.iter().filter_map(|name| topology.vhost(name));
        let reading = Reading::sum(vhosts.map(|vhost| statistics.vhost(vhost.id)));
        let samples = state.histories.record_watched(Subject::Visible(page.user.name.clone()), reading);
        Chart::of_messages(&samples, Figure::Published, Figure::Delayed)
    };
    drop(statistics);
    Ok(render!("overview.html", page, data, charts: Vec<Chart>))
}

async fn queue(page: &Page) -> ApiResult<Response> {
    let mut data = page.get(QUEUE).await?;
    data["live"] = page.get(&format!("{QUEUE}/settings")).await?;
    let (mut charts, mut picture) = (Vec::new(), None);
    match page.param("tab") {
        "messages" => data["found"] = or_refusal(search(page, &format!("POST {QUEUE}/peek")).await),
        "routes" => {
            data["list"] = page.list(&format!("{QUEUE}/bindings")).await?;
            picture = Some(routes(page, page.param("from"), &mut data).await?);
        }
        _ => {
            let statistics = page.state.ledger.current(&page.state.shards).await?;
            if let (_, Destination::Queue(id)) = subject(page, &*page.state.control.topology().await)? {
                let samples = page.state.histories.record_watched(Subject::Queue(id), statistics.queue(id));
                charts = Chart::of_messages(&samples, Figure::Published, Figure::Paused);
            }
        }
    }
    Ok(render!("queue.html", page, data, charts: Vec<Chart>, picture: Option<Picture>))
}

async fn exchange(page: &Page) -> ApiResult<Response> {
    let (mut data, mut picture) = (page.get(EXCHANGE).await?, None);
    if page.is("tab", "delayed") {
        data["found"] = or_refusal(search(page, &format!("POST {EXCHANGE}/delayed/list")).await);
    } else {
        if data.has("name") {
            data["list"] = page.list(&format!("{EXCHANGE}/bindings/source")).await?;
        }
        picture = Some(routes(page, page.param("exchange"), &mut data).await?);
    }
    Ok(render!("exchange.html", page, data, picture: Option<Picture>))
}

/// A user or a vhost, with its permissions.
async fn with_grants(page: &Page, path: &str) -> ApiResult<Value> {
    let mut data = page.get(path).await?;
    data["list"] = page.list(&format!("{path}/permissions")).await?;
    data["topics"] = page.get(&format!("{path}/topic-permissions")).await?;
    Ok(data)
}

/// One page of messages, from as many steps as there is time for.
async fn search(page: &Page, route: &str) -> ApiResult<Value> {
    let mut parameters = page.parameters.clone().with(".truncate", BODY_BYTES_SHOWN);
    let (start, mut messages, mut examined) = (Instant::now(), Vec::new(), 0.0);
    loop {
        parameters = parameters.with(".count", &(MESSAGES_SHOWN - messages.len()).to_string());
        let mut step = page.ask(route, &parameters).await?;
        messages.extend_from_slice(step.items("messages"));
        examined += step.number("examined");
        if messages.len() >= MESSAGES_SHOWN || !step.has("cursor") || start.elapsed() > SEARCH_TIME {
            (step["messages"], step["examined"]) = (messages.into(), examined.into());
            return Ok(step);
        }
        parameters = parameters.with(".cursor", &step.text("cursor"));
    }
}

/// The page's queue or exchange. The API has already let the user see it.
fn subject(page: &Page, topology: &Topology) -> ApiResult<(VhostId, Destination)> {
    let vhost = topology.vhost(page.param("vhost")).ok_or_else(ApiError::missing)?.id;
    let found = match (page.path.as_str(), page.param("exchange")) {
        ("queue", _) => topology.queue(vhost, page.param("queue")).map(|queue| Destination::Queue(queue.id)),
        (_, name) => {
            topology.exchange(vhost, exchange_spelt(name)).map(|exchange| Destination::Exchange(exchange.id))
        }
    };
    Ok((vhost, found.ok_or_else(ApiError::missing)?))
}

/// Draws the routes and, if one was asked for, explains a message that is published to `from`.
async fn routes(page: &Page, from: &str, data: &mut Value) -> ApiResult<Picture> {
    if page.is("explain", "true") {
        let parameters = page.parameters.clone().with("exchange", spell_exchange(from));
        data["explained"] = or_refusal(page.ask(&format!("POST {EXCHANGE}/explain"), &parameters).await);
    }
    let topology = page.state.control.topology().await;
    let (vhost, subject) = subject(page, &topology)?;
    Ok(Picture::of(Graph::around(subject, vhost, &topology, data.at("explained")), page.param("vhost")))
}
