//! Takes a request from its socket to its handler: login, guard, body, handler, response.

use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{Query, RawPathParams, Request};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::{map_request, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use axum::{Json, Router};
use bytes::Bytes;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::State;
use super::call::{Call, Reply};
use super::error::{ApiError, ApiResult};
use super::listing::{Columns, Listing};
use super::login::{self, Guard};
use super::routes::{Handler, ROUTES, Route};
use crate::topology::OWNER;

pub const BODY_BYTES: usize = 1024 * 1024;
/// For definitions and messages.
const LARGE_BODY_BYTES: usize = 128 * 1024 * 1024;
/// The bytes of large bodies that may be held at once.
static UPLOAD_ROOM: Semaphore = Semaphore::const_new(2 * LARGE_BODY_BYTES);
const BODY_TIME_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listener {
    /// Everything, with logins.
    Api,
    /// The socket that only the data folder's owner can open: everything, with no login.
    Owner,
    /// Only metrics and probes, with no login.
    Prometheus,
}

pub fn build(state: Arc<State>, listener: Listener) -> Router {
    let mut router = Router::new().fallback(async || ApiError::missing());
    for route in ROUTES.iter().filter(|route| listener != Listener::Prometheus || route.is_for_scrapers()) {
        let path = match route.path.strip_prefix("/metrics").zip(state.about.metrics.path.as_ref()) {
            Some((rest, path)) if listener == Listener::Prometheus => format!("{path}{rest}"),
            _ => route.path.into(),
        };
        let state = state.clone();
        let method = MethodFilter::try_from(route.method.clone()).expect("routes use standard methods");
        router = router.route(
            &path,
            on(method, move |segments: RawPathParams, request: Request| async move {
                serve(state, listener, route, segments, request).await
            }),
        );
    }
    if listener == Listener::Api {
        router = router.merge(super::console::router(state));
    }
    // A layer of the inner router would run only after the path has been matched.
    Router::new().fallback_service(router).layer(map_request(trim_slash)).layer(map_response(add_headers))
}

async fn trim_slash(mut request: Request) -> Request {
    let uri = request.uri();
    if let Some(path) = uri.path().strip_suffix('/').filter(|path| !path.is_empty())
        && let Ok(trimmed) = format!("{path}?{}", uri.query().unwrap_or("")).parse::<Uri>()
    {
        *request.uri_mut() = trimmed;
    }
    request
}

async fn add_headers(mut response: Response) -> Response {
    for (name, value) in [(header::X_CONTENT_TYPE_OPTIONS, "nosniff"), (header::CACHE_CONTROL, "no-store")] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

async fn serve(
    state: Arc<State>,
    listener: Listener,
    route: &'static Route,
    segments: RawPathParams,
    request: Request,
) -> ApiResult<Response> {
    let (head, body) = request.into_parts();
    // The page could not read the answer to a GET, but could time it, and make it costly.
    if route.method != Method::GET || (listener == Listener::Api && route.guard != Guard::Public) {
        refuse_cross_site(&head.headers)?;
    }
    let user = match listener {
        _ if route.guard == Guard::Public => Arc::default(),
        Listener::Api => login::identify(&state, &head).await?,
        Listener::Owner | Listener::Prometheus => login::owner(),
    };
    let segments = segments.iter().map(|(name, value)| (name.into(), value.into())).collect();
    let Query(query) =
        Query::try_from_uri(&head.uri).map_err(|error| ApiError::bad_request(error.body_text()))?;
    let call = Call { state, user, segments, query, headers: head.headers, body: Bytes::new() };
    answer(route, call, body, head.uri.path()).await
}

/// Serves a caller who has logged in. `path` is for the log.
pub async fn answer(
    route: &Route,
    mut call: Call,
    body: axum::body::Body,
    path: &str,
) -> ApiResult<Response> {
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
        Reply::List(rows) => off_thread(move || Listing::of(&call)?.respond(rows)).await,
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
    let control = call.state.control.clone();
    match handler {
        Handler::Read(read) => read(&call, &*control.topology().await),
        Handler::Change(change) => control.change(move |planner| change(&call, planner)).await,
        Handler::Await(start) => start(call).await,
    }
}

/// Runs long work without holding up other requests.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ApiError::unavailable(error.to_string()))?
}

/// Keeps its room for as long as any work holds its bytes, even after the caller has gone.
struct Upload {
    bytes: Bytes,
    _room: SemaphorePermit<'static>,
}

impl AsRef<[u8]> for Upload {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

async fn read_upload(body: axum::body::Body) -> ApiResult<Bytes> {
    if body.size_hint().lower() > LARGE_BODY_BYTES as u64 {
        return Err(ApiError::bad_request(format!("a body may have at most {LARGE_BODY_BYTES} bytes")));
    }
    let most = body.size_hint().upper().unwrap_or(u64::MAX).min(LARGE_BODY_BYTES as u64) as usize;
    if most <= BODY_BYTES {
        return read_body(body, BODY_BYTES).await;
    }
    let Ok(Ok(room)) = tokio::time::timeout(BODY_TIME_LIMIT, UPLOAD_ROOM.acquire_many(most as u32)).await
    else {
        return Err(ApiError::unavailable("too many large requests are under way"));
    };
    Ok(Bytes::from_owner(Upload { bytes: read_body(body, most).await?, _room: room }))
}

pub async fn read_body(body: axum::body::Body, limit: usize) -> ApiResult<Bytes> {
    match tokio::time::timeout(BODY_TIME_LIMIT, axum::body::to_bytes(body, limit)).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(error)) => {
            Err(ApiError::bad_request(format!("cannot read a body of at most {limit} bytes: {error}")))
        }
        Err(_) => {
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body took too long to arrive"))
        }
    }
}

pub fn refuse_cross_site(headers: &HeaderMap) -> ApiResult<()> {
    if is_cross_site(headers) {
        return Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "forbidden",
            "a page of another site made this request",
        ));
    }
    Ok(())
}

/// A browser sends remembered credentials with any site's form. Scripts send neither header, and a
/// browser's GET has no `Origin`.
fn is_cross_site(headers: &HeaderMap) -> bool {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let Some(origin) = headers.get(header::ORIGIN) else {
        return matches!(text("sec-fetch-site"), Some("cross-site" | "same-site"));
    };
    let own = origin
        .to_str()
        .ok()
        .and_then(|origin| origin.split_once("://"))
        .is_some_and(|(_, host)| Some(host) == text("host"));
    !own && text("sec-fetch-site") != Some("same-origin")
}

#[cfg(test)]
mod tests {
    use futures_lite::future::poll_once;

    use super::*;

    #[tokio::test]
    async fn large_uploads_wait_for_room_until_the_bytes_of_others_are_dropped() {
        // Zeros that nobody touches take no memory.
        let upload = |length: usize| read_upload(vec![0; length].into());
        assert!(upload(LARGE_BODY_BYTES + 1).await.is_err());
        let (first, _second) =
            (upload(LARGE_BODY_BYTES).await.unwrap(), upload(LARGE_BODY_BYTES).await.unwrap());
        assert_eq!(upload(BODY_BYTES).await.unwrap().len(), BODY_BYTES);
        let (mut third, part) = (Box::pin(upload(BODY_BYTES + 1)), first.slice(..1));
        drop(first);
        assert!(poll_once(&mut third).await.is_none());
        drop(part);
        assert_eq!(third.await.unwrap().len(), BODY_BYTES + 1);
    }
}
