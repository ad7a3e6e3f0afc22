//! Finds a request's route and its caller.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::extract::{Query, RawPathParams, Request};
use axum::http::{HeaderValue, Method, Uri, header};
use axum::middleware::{map_request, map_response};
use axum::response::Response;
use axum::routing::{MethodFilter, on};
use bytes::Bytes;

use super::State;
use super::call::Call;
use super::dispatch::answer;
use super::error::{ApiError, ApiResult};
use super::login::{self, Guard, refuse_cross_site};
use super::routes::{METRICS, ROUTES, Route};
use crate::shard::{TRIM_AFTER, return_free_memory};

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
        let path = match route.path.strip_prefix(METRICS) {
            Some(rest) if listener == Listener::Prometheus => format!("{}{rest}", state.about.metrics.path),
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
    Router::new()
        .fallback_service(router)
        .layer(map_request(trim_slash))
        .layer(map_response(add_headers))
        .layer(map_response(return_memory_soon))
}

async fn return_memory_soon(response: Response) -> Response {
    static IS_PLANNED: AtomicBool = AtomicBool::new(false);
    if !IS_PLANNED.swap(true, Ordering::Relaxed) {
        tokio::spawn(async {
            tokio::time::sleep(TRIM_AFTER).await;
            IS_PLANNED.store(false, Ordering::Relaxed);
            return_free_memory();
        });
    }
    response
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
