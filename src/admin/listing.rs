//! Filters, sorts and pages a list, and writes it out a piece at a time.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_lite::{StreamExt, future, stream};
use serde_json::{Map, Value};

use super::call::Call;
use super::error::{ApiError, ApiResult};
use crate::topology::Pattern;

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 500;
const ROWS_PER_PIECE: usize = 200;
const FILTER_BYTES: usize = 1024;
const FILTER_TIME_LIMIT: Duration = Duration::from_secs(5);

/// An item of a list. Only the items of the page that is asked for are turned into JSON.
pub trait Row: Send + Sync {
    fn vhost(&self) -> &str;
    fn name(&self) -> &str;
    fn to_json(&self) -> Value;

    /// What the `search` parameter looks in, besides the name.
    fn other_names(&self) -> [&str; 2] {
        [""; 2]
    }

    /// Orders rows of the same name.
    fn age(&self) -> u64 {
        0
    }

    /// The value of a field to sort by, if it can be had more cheaply than from [`Row::to_json`].
    fn quick_key(&self, _field: &str) -> Option<Key<'_>> {
        None
    }
}

impl Row for Value {
    fn vhost(&self) -> &str {
        self["vhost"].as_str().unwrap_or("")
    }

    fn name(&self) -> &str {
        self["name"].as_str().or(self["user"].as_str()).unwrap_or("")
    }

    fn other_names(&self) -> [&str; 2] {
        [&self["consumer_tag"], &self["queue"]["name"]].map(|name| name.as_str().unwrap_or(""))
    }

    fn to_json(&self) -> Value {
        self.clone()
    }
}

#[derive(Debug, PartialEq, PartialOrd)]
pub enum Key<'a> {
    Absent,
    Number(f64),
    Text(Cow<'a, str>),
}

fn key<'a>(row: &'a dyn Row, field: &str) -> Key<'a> {
    match field {
        "name" => Key::Text(row.name().into()),
        "vhost" => Key::Text(row.vhost().into()),
        _ => row.quick_key(field).unwrap_or_else(|| {
            match field.split('.').fold(&row.to_json(), |value, part| &value[part]) {
                Value::Null => Key::Absent,
                Value::String(text) => Key::Text(text.clone().into()),
                other => other.as_f64().map_or_else(|| Key::Text(other.to_string().into()), Key::Number),
            }
        }),
    }
}

/// The `columns` parameter: the paths of the fields to keep.
pub struct Columns(Vec<String>);

impl Columns {
    pub fn of(call: &Call) -> Self {
        let paths = call.query("columns").unwrap_or("").split(',');
        Self(paths.filter(|path| !path.is_empty()).map(String::from).collect())
    }

    pub fn apply(&self, value: Value) -> Value {
        if self.0.is_empty() {
            value
        } else {
            keep(value, &self.0.iter().map(String::as_str).collect::<Vec<_>>())
        }
    }
}

fn keep(value: Value, paths: &[&str]) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(|item| keep(item, paths)).collect(),
        Value::Object(fields) => {
            Value::Object(Map::from_iter(fields.into_iter().filter_map(|(name, value)| {
                if paths.contains(&name.as_str()) {
                    return Some((name, value));
                }
                let inner: Vec<_> =
                    paths.iter().filter_map(|path| path.strip_prefix(&name)?.strip_prefix('.')).collect();
                (!inner.is_empty()).then(|| (name, keep(value, &inner)))
            })))
        }
        plain => plain,
    }
}

pub struct Listing {
    filter: Option<Pattern>,
    is_search: bool,
    sort: Option<String>,
    reverse: bool,
    /// Its number from 1, and its size.
    page: Option<(usize, usize)>,
    columns: Columns,
}

impl Listing {
    fn filter(call: &Call) -> Option<&str> {
        call.query("search").or(call.query("name")).filter(|name| !name.is_empty())
    }

    pub fn has_expression(call: &Call) -> bool {
        call.flag("use_regex") && Self::filter(call).is_some()
    }

    /// It compiles the filter, so keep it off the runtime's thread.
    pub fn of(call: &Call) -> ApiResult<Self> {
        let filter = Self::filter(call).map(|name| {
            if name.len() > FILTER_BYTES {
                return Err(ApiError::bad_request(format!(
                    "a name filter may be at most {FILTER_BYTES} bytes long"
                )));
            }
            let expression = if call.flag("use_regex") { name.into() } else { fancy_regex::escape(name) };
            Ok(Pattern::new(&format!("(?i){expression}"))?)
        });
        let page = call.query("page").map(|number| {
            let size = call.query("page_size");
            match (number.parse(), size.map_or(Ok(DEFAULT_PAGE_SIZE), str::parse)) {
                (Ok(number @ 1..), Ok(size @ 1..=MAX_PAGE_SIZE)) => Ok((number, size)),
                _ => Err(ApiError::new(
                    StatusCode::BAD_REQUEST,
                    "invalid_pagination_parameters",
                    format!(
                        "Invalid pagination parameters: page number {number}, page size {}",
                        size.unwrap_or("100")
                    ),
                )),
            }
        });
        Ok(Self {
            filter: filter.transpose()?,
            is_search: call.query("search").is_some(),
            sort: call.query("sort").filter(|field| !field.is_empty()).map(String::from),
            reverse: call.flag("sort_reverse"),
            page: page.transpose()?,
            columns: Columns::of(call),
        })
    }

    /// With many rows this takes tens of milliseconds, so keep it off the runtime's thread.
    pub fn respond(self, mut rows: Vec<Box<dyn Row>>) -> ApiResult<Response> {
        let total = rows.len();
        if let Some(filter) = &self.filter {
            let deadline = Instant::now() + FILTER_TIME_LIMIT;
            let is_found = |row: &dyn Row| {
                let is_other = |name: &&str| !name.is_empty() && filter.matches(name);
                filter.matches(row.name()) || self.is_search && row.other_names().iter().any(is_other)
            };
            rows.retain(|row| Instant::now() < deadline && is_found(&**row));
            if Instant::now() >= deadline {
                return Err(ApiError::bad_request("the name filter takes too long"));
            }
        }
        let count = rows.len();
        let Some((page, size)) = self.page else {
            return Ok(self.write(self.ordered(rows, 0, count), String::new(), ""));
        };
        let first = (page - 1).saturating_mul(size);
        if first >= count && count > 0 {
            let reason = format!("Page out of range, page: {page} page size: {size}, len: {count}");
            return Err(ApiError::new(StatusCode::BAD_REQUEST, "page_out_of_range", reason));
        }
        let rows = self.ordered(rows, first.min(count), count.min(first.saturating_add(size)));
        let opening = format!(
            "{{\"filtered_count\":{count},\"item_count\":{},\"page\":{page},\"page_count\":{},\"page_size\":{size},\
             \"total_count\":{total},\"items\":",
            rows.len(),
            count.div_ceil(size),
        );
        Ok(self.write(rows, opening, "}"))
    }

    /// The rows that would stand from `first` up to `end` if all were sorted.
    fn ordered(&self, rows: Vec<Box<dyn Row>>, first: usize, end: usize) -> Vec<Box<dyn Row>> {
        let mut keys: Vec<_> = (rows.iter().enumerate())
            .map(|(index, row)| {
                (
                    self.sort.as_ref().map_or(Key::Absent, |field| key(&**row, field)),
                    row.vhost(),
                    row.name(),
                    row.age(),
                    index,
                )
            })
            .collect();
        let compare = |one: &(Key, &str, &str, u64, usize), other: &(Key, &str, &str, u64, usize)| {
            let order = one.partial_cmp(other).unwrap_or(Ordering::Equal);
            if self.reverse { order.reverse() } else { order }
        };
        for (length, split) in [(keys.len(), end), (end, first)] {
            if 0 < split && split < length {
                keys[..length].select_nth_unstable_by(split, compare);
            }
        }
        keys[first..end].sort_unstable_by(compare);
        let chosen: Vec<_> = keys[first..end].iter().map(|key| key.4).collect();
        let mut rows: Vec<_> = rows.into_iter().map(Some).collect();
        chosen.into_iter().filter_map(|index| rows[index].take()).collect()
    }

    fn write(&self, rows: Vec<Box<dyn Row>>, opening: String, closing: &'static str) -> Response {
        let columns = Columns(self.columns.0.clone());
        let mut rows = rows.into_iter().enumerate();
        let mut next = Some((opening + "[").into_bytes());
        let pieces = std::iter::from_fn(move || {
            let mut piece = next.take()?;
            for (index, row) in rows.by_ref().take(ROWS_PER_PIECE) {
                piece.extend((index > 0).then_some(b','));
                serde_json::to_writer(&mut piece, &columns.apply(row.to_json()))
                    .expect("a Vec takes all JSON");
            }
            match rows.len() {
                0 => piece.extend(b"]".iter().chain(closing.as_bytes())),
                _ => next = Some(Vec::new()),
            }
            Some(piece)
        });
        let politely = stream::iter(pieces).then(|piece| async {
            future::yield_now().await;
            Ok::<_, Infallible>(piece)
        });
        ([(header::CONTENT_TYPE, "application/json")], Body::from_stream(politely)).into_response()
    }
}
