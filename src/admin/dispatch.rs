//! Answers a caller who has logged in, to the API or the console: guard, body, handler, response.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::http::Method;
use axum::response::{IntoResponse, Response};

use super::body::{BODY_BYTES, read_body, read_upload};
use super::call::{Call, Reply, off_thread, off_thread_matching};
use super::error::{ApiError, ApiResult};
use super::listing::{Columns, Listing};
use super::login::Guard;
use super::routes::{Handler, Route};
use crate::topology::OWNER;

/// `path` is for the log.
pub async fn answer(route: &Route, mut call: Call, body: Body, path: &str) -> ApiResult<Response> {
    let changes = route.method != Method::GET;
    admit(route, &mut call).await?;
    if changes {
        call.body = if route.upload.is_some() {
            read_upload(body).await?
        } else {
            read_body(body, BODY_BYTES).await?
        };
        // The body may have taken minutes, in which the caller may have lost their rights.
        admit(route, &mut call).await?;
    }
    let call = Arc::new(call);
    let reply = run(route.handler, call.clone()).await?;
    if changes && route.is_logged {
        tracing::info!(user = ?call.user_name(), method = %route.method, ?path, "changed through the API");
    }
    match reply {
        Reply::Json(value) => Ok(Json(Columns::of(&call).apply(value)).into_response()),
        Reply::List(rows) => {
            let has_expression = Listing::has_expression(&call);
            let respond = move || Listing::of(&call)?.respond(rows);
            if has_expression { off_thread_matching(respond).await } else { off_thread(respond).await }
        }
        Reply::Status(status) => Ok(status.into_response()),
        Reply::Raw(response) => Ok(response),
    }
}

async fn admit(route: &Route, call: &mut Call) -> ApiResult<()> {
    if route.guard == Guard::Public {
        return Ok(());
    }
    let topology = call.state.control.topology().await;
    if &*call.user.name != OWNER {
        call.user = topology.user(&call.user.name).ok_or_else(ApiError::no_login)?.clone();
    }
    route.guard.check(&call.user, call.optional("vhost").and_then(|name| topology.vhost(name)))?;
    route.upload.map_or(Ok(()), |admit| admit(call, &topology))
}

async fn run(handler: Handler, call: Arc<Call>) -> ApiResult<Reply> {
    match handler {
        Handler::Read(read) => read(&call, &*call.state.control.topology().await),
        Handler::Change(change) => call.clone().change(move |planner| change(&call, planner)).await,
        Handler::Await(start) => start(call).await,
    }
}
