//! Every path, who may call it, and its handler.

use std::pin::Pin;
use std::sync::Arc;

use axum::http::Method;

use self::Handler::{Await, Change, Read};
use super::api::{
    bindings, connections, exchanges, health, messages, overview, parameters, permissions, policies, queues,
    users, vhosts,
};
use super::call::{Call, DONE, Reply};
use super::error::ApiResult;
use super::login::Guard::{self, Administrator, Member, Monitoring, Observer, Policymaker, Public};
use super::tools::{errands, explain, settings};
use super::{definitions, metrics};
use crate::topology::PolicyClass::{Operator, User};
use crate::topology::{Planner, Topology};

pub const METRICS: &str = "/metrics";

type Pending = Pin<Box<dyn Future<Output = ApiResult<Reply>> + Send>>;
/// What is checked, beyond the guard, before a large body is read.
type Admit = fn(&Call, &Topology) -> ApiResult<()>;

#[derive(Clone, Copy)]
pub enum Handler {
    /// Needs only the topology.
    Read(fn(&Call, &Topology) -> ApiResult<Reply>),
    /// Runs on the control thread. Its changes are stored before the reply, or undone if it fails.
    Change(fn(&Call, &mut Planner) -> ApiResult<Reply>),
    /// Needs the shards, or takes long.
    Await(fn(Arc<Call>) -> Pending),
}

macro_rules! wait {
    ($handler:path) => {
        Await(|call| Box::pin($handler(call)))
    };
}

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    pub guard: Guard,
    pub handler: Handler,
    /// Set if the body may be large.
    pub upload: Option<Admit>,
    /// Whether a success is logged as a change, unless the method is GET.
    pub is_logged: bool,
}

impl Route {
    /// For traffic, for questions, and for handlers that log what exactly they did.
    const fn unlogged(mut self) -> Self {
        self.is_logged = false;
        self
    }

    pub fn is_for_scrapers(&self) -> bool {
        self.path.starts_with(METRICS) || matches!(self.path, "/healthz" | "/readyz")
    }
}

/// The method and path of every route.
pub fn paths() -> impl Iterator<Item = (&'static str, &'static str)> {
    ROUTES.iter().map(|route| (route.method.as_str(), route.path))
}

const fn route(method: Method, path: &'static str, guard: Guard, handler: Handler) -> Route {
    Route { method, path, guard, handler, upload: None, is_logged: true }
}

const fn get(path: &'static str, guard: Guard, handler: Handler) -> Route {
    route(Method::GET, path, guard, handler)
}

const fn put(path: &'static str, guard: Guard, handler: Handler) -> Route {
    route(Method::PUT, path, guard, handler)
}

const fn post(path: &'static str, guard: Guard, handler: Handler) -> Route {
    route(Method::POST, path, guard, handler)
}

const fn patch(path: &'static str, guard: Guard, handler: Handler) -> Route {
    route(Method::PATCH, path, guard, handler)
}

const fn upload(path: &'static str, guard: Guard, admit: Admit, handler: Handler) -> Route {
    let mut route = post(path, guard, handler);
    route.upload = Some(admit);
    route
}

const fn delete(path: &'static str, guard: Guard, handler: Handler) -> Route {
    route(Method::DELETE, path, guard, handler)
}

#[rustfmt::skip]
pub static ROUTES: &[Route] = &[
    get("/healthz", Public, Read(health::alive)),
    get("/readyz", Public, wait!(health::ready)),
    get(METRICS, Monitoring, wait!(metrics::totals)),
    get("/metrics/per-object", Monitoring, wait!(metrics::per_object)),
    get("/metrics/detailed", Monitoring, wait!(metrics::detailed)),

    get("/api/overview", Member, wait!(overview::overview)),
    get("/api/version", Member, Read(overview::version)),
    get("/api/whoami", Member, Read(overview::whoami)),
    get("/api/cluster-name", Member, Read(overview::cluster_name)),
    put("/api/cluster-name", Administrator, Change(overview::set_cluster_name)),
    get("/api/nodes", Monitoring, wait!(overview::nodes)),
    get("/api/nodes/{node}", Monitoring, wait!(overview::nodes)),
    get("/api/extensions", Member, Read(overview::none)),
    get("/api/feature-flags", Member, Read(overview::feature_flags)),
    put("/api/feature-flags/{name}/enable", Administrator, Read(overview::enable_feature_flag)).unlogged(),
    // One node is always in balance.
    post("/api/rebalance/queues", Administrator, Read(|_, _| DONE)).unlogged(),
    get("/api/deprecated-features", Member, Read(overview::none)),
    get("/api/deprecated-features/used", Member, Read(overview::none)),

    get("/api/aliveness-test/{vhost}", Member, wait!(health::aliveness)),
    get("/api/healthchecks/node", Member, wait!(health::node)),
    get("/api/healthchecks/node/{node}", Member, wait!(health::node)),
    get("/api/health/checks/alarms", Member, wait!(health::alarms)),
    get("/api/health/checks/local-alarms", Member, wait!(health::alarms)),
    get("/api/health/checks/virtual-hosts", Member, wait!(health::ready)),
    get("/api/health/checks/is-in-service", Member, wait!(health::ready)),
    get("/api/health/checks/ready-to-serve-clients", Member, wait!(health::ready)),
    get("/api/health/checks/metadata-store/initialized", Member, wait!(health::ready)),
    get("/api/health/checks/metadata-store/initialized/with-data", Member, wait!(health::ready)),
    get("/api/health/checks/node-is-quorum-critical", Member, Read(health::single_node)),
    get("/api/health/checks/node-is-mirror-sync-critical", Member, Read(health::single_node)),
    get("/api/health/checks/port-listener/{port}", Member, Read(health::port_listener)),
    get("/api/health/checks/protocol-listener/{protocols}", Member, Read(health::protocol_listener)),
    get("/api/health/checks/certificate-expiration/{within}/{unit}", Member, Read(health::certificates)),

    get("/api/definitions", Administrator, wait!(definitions::export)),
    get("/api/definitions/{vhost}", Administrator, wait!(definitions::export)),
    upload("/api/definitions", Administrator, |_, _| Ok(()), wait!(definitions::import)),
    upload("/api/definitions/{vhost}", Administrator, |_, _| Ok(()), wait!(definitions::import)),

    get("/api/connections", Member, wait!(connections::list)),
    get("/api/vhosts/{vhost}/connections", Member, wait!(connections::list)),
    get("/api/connections/username/{user}", Member, wait!(connections::list)),
    delete("/api/connections/username/{user}", Member, wait!(connections::close)),
    get("/api/connections/{connection}", Member, wait!(connections::get)),
    delete("/api/connections/{connection}", Member, wait!(connections::close)),
    get("/api/channels", Member, wait!(connections::channels)),
    get("/api/vhosts/{vhost}/channels", Member, wait!(connections::channels)),
    get("/api/connections/{connection}/channels", Member, wait!(connections::channels)),
    get("/api/channels/{channel}", Member, wait!(connections::channel)),
    get("/api/consumers", Member, wait!(connections::consumers)),
    get("/api/consumers/{vhost}", Observer, wait!(connections::consumers)),

    get("/api/exchanges", Member, Read(exchanges::list)),
    get("/api/exchanges/{vhost}", Member, Read(exchanges::list)),
    get("/api/exchanges/{vhost}/{exchange}", Member, wait!(exchanges::get)),
    put("/api/exchanges/{vhost}/{exchange}", Member, Change(exchanges::put)),
    delete("/api/exchanges/{vhost}/{exchange}", Member, Change(exchanges::delete)),
    upload("/api/exchanges/{vhost}/{exchange}/publish", Member, messages::may_publish, wait!(messages::publish)).unlogged(),
    get("/api/exchanges/{vhost}/{exchange}/bindings/source", Member, Read(bindings::from_exchange)),
    get("/api/exchanges/{vhost}/{exchange}/bindings/destination", Member, Read(bindings::to_exchange)),

    get("/api/queues", Member, wait!(queues::list)),
    get("/api/queues/detailed", Member, wait!(queues::list)),
    get("/api/queues/{vhost}", Member, wait!(queues::list)),
    get("/api/queues/{vhost}/{queue}", Member, wait!(queues::get)),
    put("/api/queues/{vhost}/{queue}", Member, Change(queues::put)),
    delete("/api/queues/{vhost}/{queue}", Member, wait!(queues::delete)),
    get("/api/queues/{vhost}/{queue}/bindings", Member, Read(bindings::to_queue)),
    delete("/api/queues/{vhost}/{queue}/contents", Member, wait!(messages::purge)),
    post("/api/queues/{vhost}/{queue}/get", Member, wait!(messages::get)).unlogged(),

    post("/api/queues/{vhost}/{queue}/peek", Member, wait!(errands::peek)).unlogged(),
    post("/api/queues/{vhost}/{queue}/replay", Member, wait!(errands::replay)).unlogged(),
    post("/api/queues/{vhost}/{queue}/move", Member, wait!(errands::move_messages)).unlogged(),
    get("/api/queues/{vhost}/{queue}/settings", Member, wait!(settings::get)),
    patch("/api/queues/{vhost}/{queue}/settings", Member, wait!(settings::patch)).unlogged(),
    post("/api/exchanges/{vhost}/{exchange}/delayed/list", Member, wait!(errands::list_delayed)).unlogged(),
    post("/api/exchanges/{vhost}/{exchange}/delayed/cancel", Member, wait!(errands::cancel_delayed)).unlogged(),
    post("/api/exchanges/{vhost}/{exchange}/delayed/release", Member, wait!(errands::release_delayed)).unlogged(),
    post("/api/exchanges/{vhost}/{exchange}/explain", Member, Read(explain::explain)).unlogged(),

    get("/api/bindings", Member, Read(bindings::list)),
    get("/api/bindings/{vhost}", Member, Read(bindings::list)),
    get("/api/bindings/{vhost}/e/{source}/{kind}/{destination}", Member, Read(bindings::between)),
    post("/api/bindings/{vhost}/e/{source}/{kind}/{destination}", Member, Change(bindings::create)),
    get("/api/bindings/{vhost}/e/{source}/{kind}/{destination}/{properties}", Member, Read(bindings::get)),
    delete("/api/bindings/{vhost}/e/{source}/{kind}/{destination}/{properties}", Member, Change(bindings::delete)),

    get("/api/vhosts", Member, wait!(vhosts::show)),
    get("/api/vhosts/{vhost}", Administrator, wait!(vhosts::show)),
    put("/api/vhosts/{vhost}", Administrator, Change(vhosts::put)),
    delete("/api/vhosts/{vhost}", Administrator, Change(vhosts::delete)),
    post("/api/vhosts/{vhost}/deletion/protection", Administrator, Change(|call, planner| vhosts::protect(call, planner, true))),
    delete("/api/vhosts/{vhost}/deletion/protection", Administrator, Change(|call, planner| vhosts::protect(call, planner, false))),
    get("/api/vhost-limits", Observer, Read(vhosts::limits)),
    get("/api/vhost-limits/{vhost}", Observer, Read(vhosts::limits)),
    put("/api/vhost-limits/{vhost}/{limit}", Administrator, Change(vhosts::put_limit)),
    delete("/api/vhost-limits/{vhost}/{limit}", Administrator, Change(vhosts::delete_limit)),

    get("/api/users", Administrator, Read(users::list)),
    get("/api/users/without-permissions", Administrator, Read(users::without_permissions)),
    post("/api/users/bulk-delete", Administrator, Change(users::bulk_delete)),
    get("/api/users/{user}", Administrator, Read(users::get)),
    put("/api/users/{user}", Administrator, Change(users::put)),
    delete("/api/users/{user}", Administrator, Change(users::delete)),
    get("/api/user-limits", Member, Read(users::limits)),
    get("/api/user-limits/{user}", Member, Read(users::limits)),
    put("/api/user-limits/{user}/{limit}", Administrator, Change(users::put_limit)),
    delete("/api/user-limits/{user}/{limit}", Administrator, Change(users::delete_limit)),

    get("/api/permissions", Administrator, Read(permissions::list)),
    get("/api/vhosts/{vhost}/permissions", Administrator, Read(permissions::list)),
    get("/api/users/{user}/permissions", Administrator, Read(permissions::list)),
    get("/api/permissions/{vhost}/{user}", Administrator, Read(permissions::get)),
    put("/api/permissions/{vhost}/{user}", Administrator, Change(permissions::put)),
    delete("/api/permissions/{vhost}/{user}", Administrator, Change(permissions::delete)),
    get("/api/topic-permissions", Administrator, Read(permissions::list_topics)),
    get("/api/vhosts/{vhost}/topic-permissions", Administrator, Read(permissions::list_topics)),
    get("/api/users/{user}/topic-permissions", Administrator, Read(permissions::list_topics)),
    get("/api/topic-permissions/{vhost}/{user}", Administrator, Read(permissions::get_topics)),
    get("/api/topic-permissions/{vhost}/{user}/{exchange}", Administrator, Read(permissions::get_topics)),
    put("/api/topic-permissions/{vhost}/{user}", Administrator, Change(permissions::put_topic)),
    delete("/api/topic-permissions/{vhost}/{user}", Administrator, Change(permissions::delete_topics)),
    delete("/api/topic-permissions/{vhost}/{user}/{exchange}", Administrator, Change(permissions::delete_topics)),

    get("/api/policies", Member, Read(|call, topology| policies::list(call, topology, User))),
    get("/api/policies/{vhost}", Member, Read(|call, topology| policies::list(call, topology, User))),
    get("/api/policies/{vhost}/{name}", Policymaker, Read(|call, topology| policies::get(call, topology, User))),
    put("/api/policies/{vhost}/{name}", Policymaker, Change(|call, planner| policies::put(call, planner, User))),
    delete("/api/policies/{vhost}/{name}", Policymaker, Change(|call, planner| policies::delete(call, planner, User))),
    get("/api/operator-policies", Member, Read(|call, topology| policies::list(call, topology, Operator))),
    get("/api/operator-policies/{vhost}", Member, Read(|call, topology| policies::list(call, topology, Operator))),
    get("/api/operator-policies/{vhost}/{name}", Administrator, Read(|call, topology| policies::get(call, topology, Operator))),
    put("/api/operator-policies/{vhost}/{name}", Administrator, Change(|call, planner| policies::put(call, planner, Operator))),
    delete("/api/operator-policies/{vhost}/{name}", Administrator, Change(|call, planner| policies::delete(call, planner, Operator))),

    get("/api/parameters", Policymaker, Read(parameters::list)),
    get("/api/parameters/{component}", Policymaker, Read(parameters::list)),
    get("/api/parameters/{component}/{vhost}", Policymaker, Read(parameters::list)),
    get("/api/parameters/{component}/{vhost}/{name}", Policymaker, Read(parameters::get)),
    put("/api/parameters/{component}/{vhost}/{name}", Administrator, Change(parameters::put)),
    delete("/api/parameters/{component}/{vhost}/{name}", Administrator, Change(parameters::delete)),
    get("/api/global-parameters", Policymaker, Read(parameters::list_global)),
    get("/api/global-parameters/{name}", Policymaker, Read(parameters::get_global)),
    put("/api/global-parameters/{name}", Policymaker, Change(parameters::put_global)),
    delete("/api/global-parameters/{name}", Policymaker, Change(parameters::delete_global)),
];
