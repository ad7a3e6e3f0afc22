//! One request of someone who has signed in, and their way to the API.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue};
use axum::response::Response;
use bytes::Bytes;
use percent_encoding::utf8_percent_encode;
use serde_json::Value;

use super::form::Parameters;
use super::link::Link;
use super::sessions::Visitor;
use crate::admin::State;
use crate::admin::call::{Call, RESERVED};
use crate::admin::dispatch::answer;
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::login::is_member;
use crate::admin::routes::ROUTES;
use crate::control::Readings;
use crate::topology::{Role, User};

const PAGE_SIZE: &str = "50";

pub struct Page {
    pub state: Arc<State>,
    pub user: Arc<User>,
    pub token: String,
    pub theme: &'static str,
    /// Without its slash.
    pub path: String,
    /// Those that name an object are called what the API's routes call them.
    pub parameters: Parameters,
    pub cluster: String,
    /// Those whose contents the user may list, in order.
    pub vhosts: Vec<Arc<str>>,
    pub readings: Readings,
}

impl Page {
    pub async fn open(state: Arc<State>, head: &Parts) -> Option<Self> {
        let topology = state.control.topology().await;
        let (user, token) = state.sessions.resume(Visitor(head), &topology, Instant::now())?;
        let own = topology.vhosts().filter(|vhost| is_member(&user, vhost));
        let mut vhosts: Vec<_> = own.map(|vhost| vhost.name.clone()).collect();
        vhosts.sort_unstable();
        let cluster = topology.cluster_name();
        drop(topology);
        let mut parameters = Parameters::parse(head.uri.query().unwrap_or("").as_bytes());
        if head.uri.path() == "/exchange" && parameters.get("tab").is_empty() {
            parameters = parameters.with("tab", "routes");
        }
        Some(Self {
            theme: Visitor(head).theme(),
            path: head.uri.path().trim_start_matches('/').into(),
            parameters,
            readings: state.control.readings(),
            state,
            user,
            token,
            cluster,
            vhosts,
        })
    }

    /// `route` is a method and a path of the API. A last `/{vhost?}` counts only if a vhost is given.
    pub async fn send(&self, route: &str, parameters: &Parameters, body: Body) -> ApiResult<Response> {
        let route =
            route.replace("/{vhost?}", if parameters.get("vhost").is_empty() { "" } else { "/{vhost}" });
        let route = (ROUTES.iter())
            .find(|known| route.split_once(' ') == Some((known.method.as_str(), known.path)))
            .ok_or_else(ApiError::missing)?;
        let (mut segments, mut path) = (Vec::new(), String::new());
        for part in route.path.split('/').skip(1) {
            let name = part.strip_prefix('{').and_then(|part| part.strip_suffix('}'));
            let value = name.map_or(part, |name| parameters.get(name));
            if value.is_empty() {
                return Err(ApiError::bad_request(format!("No {} is given.", name.unwrap_or(part))));
            }
            segments.extend(name.map(|name| (name.to_owned(), value.to_owned())));
            path.push('/');
            path.extend(utf8_percent_encode(value, RESERVED));
        }
        let mut headers = HeaderMap::new();
        if let reason @ [_, ..] = parameters.get("reason").as_bytes() {
            let unfit = |_| ApiError::bad_request("The reason must be one line of text.");
            headers.insert("x-reason", HeaderValue::from_bytes(reason).map_err(unfit)?);
        }
        let (state, user, query) = (self.state.clone(), self.user.clone(), parameters.0.clone());
        answer(route, Call { state, user, segments, query, headers, body: Bytes::new() }, body, &path).await
    }

    /// The body is made from the parameters.
    pub async fn ask(&self, route: &str, parameters: &Parameters) -> ApiResult<Value> {
        let response = self.send(route, parameters, parameters.to_json()?.to_string().into()).await?;
        let body = axum::body::to_bytes(response.into_body(), usize::MAX).await;
        let json = body.ok().and_then(|body| serde_json::from_slice(&body).ok());
        json.ok_or_else(|| ApiError::unavailable("The reply could not be read."))
    }

    pub async fn get(&self, path: &str) -> ApiResult<Value> {
        self.ask(&format!("GET {path}"), &self.names()).await
    }

    /// The page of a list that was asked for, or the first if the list has shrunk.
    pub async fn list(&self, path: &str) -> ApiResult<Value> {
        let route = format!("GET {path}");
        let mut parameters = self.names().with("page_size", PAGE_SIZE).with("implicit", "false");
        for name in ["search", "sort", "sort_reverse"] {
            parameters = parameters.with(name, self.param(name));
        }
        let number = self.param("page").parse().unwrap_or(1_usize).max(1);
        match self.ask(&route, &parameters.clone().with("page", &number.to_string())).await {
            Err(error) if error.error == "page_out_of_range" => {
                self.ask(&route, &parameters.with("page", "1")).await
            }
            reply => reply,
        }
    }

    /// The parameters that say what the page is about.
    pub fn names(&self) -> Parameters {
        let names = ["vhost", "queue", "exchange", "connection", "user"].into_iter();
        let given = names.filter(|name| !self.param(name).is_empty());
        given.fold(Parameters::default(), |names, name| names.with(name, self.param(name)))
    }

    pub fn param(&self, name: impl AsRef<str>) -> &str {
        self.parameters.get(name.as_ref())
    }

    pub fn is(&self, name: impl AsRef<str>, value: impl AsRef<str>) -> bool {
        self.param(name) == value.as_ref()
    }

    /// Whether this is the list of that name, or the page of one of its items.
    pub fn is_in(&self, section: impl AsRef<str>) -> bool {
        section.as_ref().trim_end_matches('s') == self.path.trim_end_matches('s')
    }

    pub fn is_filtered(&self) -> bool {
        self.parameters.0.iter().any(|(name, value)| name.starts_with(".filter.") && !value.is_empty())
    }

    pub fn here(&self) -> Link {
        Link { path: self.path.clone(), parameters: self.parameters.clone() }
    }

    pub fn tab(&self, tab: impl AsRef<str>) -> Link {
        Link { path: self.path.clone(), parameters: self.names() }.with("tab", tab)
    }

    /// A call about the page's object.
    pub fn call(&self, route: impl AsRef<str>) -> Link {
        Link { path: "call".into(), parameters: self.names() }.with("route", route)
    }

    /// As `aria-sort` has it.
    pub fn order(&self, field: impl AsRef<str>) -> &'static str {
        match (self.is("sort", field), self.is("sort_reverse", "true")) {
            (false, _) => "none",
            (true, false) => "ascending",
            (true, true) => "descending",
        }
    }

    pub fn sorted_by(&self, field: impl AsRef<str>, class: impl AsRef<str>) -> Link {
        let reverse = match self.order(&field) {
            "none" => class.as_ref().contains("number"),
            order => order == "ascending",
        };
        self.here()
            .with("page", "")
            .with("sort", field)
            .with("sort_reverse", if reverse { "true" } else { "" })
    }

    pub fn size(&self, bytes: &u64) -> String {
        super::facts::bytes(*bytes)
    }

    pub fn has_many_vhosts(&self) -> bool {
        self.vhosts.len() > 1
    }

    pub fn administers(&self) -> bool {
        self.user.has_role(Role::Administrator)
    }

    pub fn monitors(&self) -> bool {
        self.user.has_role(Role::Monitoring)
    }

    pub fn makes_policies(&self) -> bool {
        if self.is("tab", "operator") { self.administers() } else { self.user.has_role(Role::Policymaker) }
    }
}
