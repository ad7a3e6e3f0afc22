//! The console. A page is a template over the API's own replies, and a form names the API route that it calls,
//! so tags and permissions are checked in one place.

mod chart;
mod facts;
mod form;
mod graph;
mod history;
mod link;
mod page;
mod pages;
mod picture;
mod sessions;

use std::sync::{Arc, LazyLock};

use askama::Template;
use axum::Router;
use axum::body::Body;
use axum::extract::{self, Request};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::map_response;
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use serde_json::json;

use self::form::Parameters;
pub use self::history::Histories;
use self::page::Page;
pub use self::sessions::Sessions;
use self::sessions::Visitor;
use super::State;
use super::body::{BODY_BYTES, read_body};
use super::error::{ApiError, ApiResult};
use super::login::{self, Guard, refuse_cross_site};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
const LOGIN_BYTES: usize = 16 * 1024;

const ASSETS: [(&str, &str, &str); 3] = [
    ("/console.css", "text/css; charset=utf-8", include_str!("assets/console.css")),
    ("/console.js", "text/javascript; charset=utf-8", include_str!("assets/console.js")),
    ("/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

type Shared = extract::State<Arc<State>>;

/// Part of each asset's address, so that browsers may keep them for good.
fn asset_version() -> u32 {
    static VERSION: LazyLock<u32> =
        LazyLock::new(|| crc32fast::hash(ASSETS.map(|asset| asset.2).concat().as_bytes()));
    *VERSION
}

/// All paths are one level deep and all links relative, so a proxy may serve them under any prefix.
pub fn router(state: Arc<State>) -> Router {
    let mut router = Router::new()
        .route("/login", post(sign_in))
        .route("/logout", post(sign_out))
        .route("/call", post(call));
    for path in pages::PATHS {
        router = router.route(path, get(show));
    }
    for (path, kind, text) in ASSETS {
        let headers = [(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "max-age=31536000, immutable")];
        router = router.route(path, get(move || std::future::ready((headers, text))));
    }
    router.layer(map_response(harden)).with_state(state)
}

async fn harden(mut response: Response) -> Response {
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
    headers.insert(header::REFERRER_POLICY, HeaderValue::from_static("same-origin"));
    // The browser must not put up a password box of its own.
    headers.remove(header::WWW_AUTHENTICATE);
    response
}

fn html(template: impl Template) -> Response {
    Html(template.render().expect("a String takes all text")).into_response()
}

#[derive(Template)]
#[template(path = "login.html")]
struct Login {
    theme: &'static str,
}

/// Without a session every page is the login form, so a link still leads where it should afterwards.
async fn show(extract::State(state): Shared, request: Request) -> Response {
    let (head, _) = request.into_parts();
    let Some(page) = Page::open(state, &head).await else {
        return html(Login { theme: Visitor(&head).theme() });
    };
    pages::show(&page).await.unwrap_or_else(|error| pages::failure(&page, error))
}

async fn sign_in(extract::State(state): Shared, request: Request) -> ApiResult<Response> {
    let (head, body) = request.into_parts();
    refuse_cross_site(&head.headers)?;
    let (form, visitor) = (Parameters::parse(&read_body(body, LOGIN_BYTES).await?), Visitor(&head));
    let user = login::log_in(&state, form.get("user"), form.get("password").as_bytes(), &head)
        .await
        .map_err(|_| ApiError::not_authorised("That name and password do not match."))?;
    Guard::Member.check(&user, None).map_err(|_| {
        ApiError::not_authorised("The console needs the management tag. An administrator can give it to you.")
    })?;
    Ok((StatusCode::NO_CONTENT, [(header::SET_COOKIE, state.sessions.begin(&user, visitor))]).into_response())
}

/// A request that may change something must come from one of our pages, which alone know the session's token.
async fn admit(state: Arc<State>, head: &Parts) -> ApiResult<Page> {
    refuse_cross_site(&head.headers)?;
    let ended = || ApiError::not_authorised("Your session has ended. Reload the page to sign in again.");
    let page = Page::open(state, head).await.ok_or_else(ended)?;
    if !Visitor(head).knows(&page.token) {
        return Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "forbidden",
            "This page is out of date. Reload it.",
        ));
    }
    Ok(page)
}

async fn sign_out(extract::State(state): Shared, request: Request) -> ApiResult<Response> {
    let (head, _) = request.into_parts();
    admit(state.clone(), &head).await?;
    Ok((StatusCode::NO_CONTENT, [(header::SET_COOKIE, state.sessions.end(Visitor(&head)))]).into_response())
}

/// Calls the API route that the `route` parameter names, with a form or a file. Names travel as parameters,
/// since a browser would resolve a queue called `..` out of a path.
async fn call(extract::State(state): Shared, request: Request) -> ApiResult<Response> {
    let (head, body) = request.into_parts();
    let mut page = admit(state, &head).await?;
    let route = page.param("route").to_owned();
    if !Visitor(&head).header("content-type").starts_with("application/x-www-form-urlencoded") {
        return page.send(&route, &page.parameters, body).await;
    }
    page.parameters.0.extend(Parameters::parse(&read_body(body, BODY_BYTES).await?).0);
    let mut fields = page.parameters.to_json()?;
    // A PUT replaces the whole object. `new` refuses to, and `keep` names the fields that stay as they are.
    if let Some(path) = route.strip_prefix("PUT ")
        && (page.is("new", "true") || !page.param("keep").is_empty())
    {
        match page.ask(&format!("GET {path}"), &page.parameters).await {
            Ok(_) if page.is("new", "true") => return Err(ApiError::bad_request("That name is taken.")),
            Ok(old) => page.param("keep").split(',').for_each(|name| fields[name] = json!(old[name])),
            Err(error) if error.status == StatusCode::NOT_FOUND && page.is("new", "true") => {}
            Err(error) => return Err(error),
        }
    }
    page.send(&route, &page.parameters, Body::from(fields.to_string())).await
}
