//! One admitted request, and what a handler may answer.

use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};
use serde_json::Value;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::State;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::listing::Row;
use super::login::is_member;
use crate::topology::{
    OWNER, Outcome, Planner, Request, Role, Topology, User, Vhost, VhostId, exchange_spelt,
};

/// What is percent-encoded in a segment of a path.
pub const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

// Work that has been handed to another thread outlives a caller who leaves, so it needs a place first.
static CHANGES: Semaphore = Semaphore::const_new(64);
static LONG_WORK: Semaphore = Semaphore::const_new(8);
/// Apart, so that slow expressions hold up only each other.
static MATCHING: Semaphore = Semaphore::const_new(2);

pub struct Call {
    pub state: Arc<State>,
    pub user: Arc<User>,
    /// Decoded, by their names in the route.
    pub segments: Vec<(String, String)>,
    pub query: Vec<(String, String)>,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub enum Reply {
    /// `columns` applies.
    Json(Value),
    /// Filters, sorting, paging and `columns` apply.
    List(Vec<Box<dyn Row>>),
    Status(StatusCode),
    Raw(Response),
}

pub const DONE: ApiResult<Reply> = Ok(Reply::Status(StatusCode::NO_CONTENT));

impl Reply {
    pub fn list<R: Row + 'static>(rows: impl IntoIterator<Item = R>) -> ApiResult<Self> {
        Ok(Self::List(rows.into_iter().map(|row| Box::new(row) as _).collect()))
    }

    pub fn found(object: Option<Value>) -> ApiResult<Self> {
        object.map(Self::Json).ok_or_else(ApiError::missing)
    }

    /// The answer to a `PUT`.
    pub fn stored(existed: bool) -> ApiResult<Self> {
        Ok(Self::Status(if existed { StatusCode::NO_CONTENT } else { StatusCode::CREATED }))
    }

    /// The answer to a `DELETE`.
    pub fn deleted(existed: bool) -> ApiResult<Self> {
        if existed { DONE } else { Err(ApiError::missing()) }
    }
}

fn look_up<'a>(pairs: &'a [(String, String)], name: &str) -> Option<&'a str> {
    pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.as_str())
}

impl Call {
    /// For handlers that serve routes with and without it.
    pub fn optional(&self, segment: &str) -> Option<&str> {
        look_up(&self.segments, segment)
    }

    pub fn segment(&self, name: &str) -> &str {
        self.optional(name).expect("the route has the segments that its handler reads")
    }

    pub fn exchange_name(&self, segment: &str) -> &str {
        exchange_spelt(self.segment(segment))
    }

    pub fn query(&self, name: &str) -> Option<&str> {
        look_up(&self.query, name)
    }

    /// Every value of a parameter that may be repeated.
    pub fn queries<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.query.iter().filter(move |pair| pair.0 == name).map(|pair| pair.1.as_str())
    }

    /// For people to read.
    pub fn user_name(&self) -> &str {
        if &*self.user.name == OWNER { "(owner of the data folder)" } else { &self.user.name }
    }

    pub fn flag(&self, name: &str) -> bool {
        self.query(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    /// For a flag that guards data, which must not pass for false just because it is spelt `1` or `yes`.
    pub fn strict_flag(&self, name: &str) -> ApiResult<bool> {
        let unclear = |_| ApiError::bad_request(format!("'{name}' must be true or false"));
        self.query(name).map_or(Ok(false), |value| value.to_ascii_lowercase().parse().map_err(unclear))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.headers.get(name)?.as_bytes()).ok()
    }

    pub fn fields(&self) -> ApiResult<Fields> {
        Fields::parse(&self.body)
    }

    pub fn vhost<'a>(&self, topology: &'a Topology) -> ApiResult<&'a Vhost> {
        topology.vhost(self.segment("vhost")).ok_or_else(ApiError::missing)
    }

    /// The path's vhost, for a request that puts something into it.
    pub fn target_vhost(&self, topology: &Topology) -> ApiResult<VhostId> {
        self.vhost(topology).map(|vhost| vhost.id).map_err(|_| ApiError::not_found("vhost_not_found"))
    }

    /// The path's vhost or, if it names none, all whose contents the caller may list.
    pub fn vhosts<'a>(&self, topology: &'a Topology) -> ApiResult<Vec<&'a Vhost>> {
        match self.optional("vhost") {
            Some(_) => Ok(vec![self.vhost(topology)?]),
            None => Ok(topology.vhosts().filter(|vhost| is_member(&self.user, vhost)).collect()),
        }
    }

    /// Those whose names, limits and totals the caller may see.
    pub fn observed_vhosts<'a>(&self, topology: &'a Topology) -> ApiResult<Vec<&'a Vhost>> {
        if self.optional("vhost").is_none() && self.user.has_role(Role::Monitoring) {
            return Ok(topology.vhosts().collect());
        }
        self.vhosts(topology)
    }

    /// Runs `work` on the control thread, all or nothing.
    pub async fn change<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Planner) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let place = take_place(&CHANGES).await;
        let work = move |planner: &mut Planner| {
            let _place = place;
            work(planner)
        };
        self.state.control.change(work).await
    }

    /// Does what an AMQP client could ask, with the caller's permissions.
    pub fn perform(&self, planner: &mut Planner, request: &Request) -> Outcome {
        planner.topology().authorize(&self.user.name, request)?;
        planner.plan(request)
    }
}

/// Runs long work without holding up other requests.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    off_thread_among(&LONG_WORK, work).await
}

/// As [`off_thread`], for work that matches a caller's regular expression.
pub async fn off_thread_matching<T: Send + 'static>(
    work: impl FnOnce() -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    off_thread_among(&MATCHING, work).await
}

async fn off_thread_among<T: Send + 'static>(
    places: &'static Semaphore,
    work: impl FnOnce() -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    let place = take_place(places).await;
    let done = tokio::task::spawn_blocking(move || {
        let _place = place;
        work()
    });
    done.await.map_err(|error| ApiError::unavailable(error.to_string()))?
}

async fn take_place(places: &'static Semaphore) -> SemaphorePermit<'static> {
    places.acquire().await.expect("it is never closed")
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_lite::future::poll_once;

    use super::*;

    #[tokio::test]
    async fn abandoned_work_keeps_its_place_and_what_waited_never_starts() {
        static PLACES: Semaphore = Semaphore::const_new(1);
        let ((release, released), (witness, seen)) = (mpsc::channel::<()>(), mpsc::channel());
        assert!(poll_once(off_thread_among(&PLACES, move || Ok(released.recv()))).await.is_none());
        assert!(poll_once(off_thread_among(&PLACES, move || Ok(witness.send(())))).await.is_none());
        assert!(seen.recv().is_err());
        drop(release);
        assert!(off_thread_among(&PLACES, || Ok(())).await.is_ok());
    }
}
