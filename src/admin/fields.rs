//! Reads JSON objects as leniently as RabbitMQ: unknown fields are ignored, and null means absent.

use serde_json::{Map, Value};

use super::error::{ApiError, ApiResult};
use super::json::table_from_json;
use crate::amqp::FieldTable;

#[derive(Default)]
pub struct Fields(pub Map<String, Value>);

fn wrong(name: &str, expected: &str) -> ApiError {
    ApiError::bad_request(format!("'{name}' must be {expected}"))
}

pub fn key_missing(name: &str) -> ApiError {
    ApiError::bad_request(format!("[{{key_missing,{name}}}]"))
}

/// Without a byte-order mark.
pub fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(text)
}

impl Fields {
    /// An empty text is an empty object. A byte-order mark is skipped.
    pub fn parse(text: &[u8]) -> ApiResult<Self> {
        if text.starts_with(b"\xFF\xFE") || text.starts_with(b"\xFE\xFF") {
            return Err(ApiError::bad_request("not_json: the text is UTF-16; save it as UTF-8"));
        }
        match without_mark(text).trim_ascii_end() {
            [] => Ok(Self::default()),
            text => match serde_json::from_slice(text) {
                Ok(value) => Self::from_value("the body", value),
                Err(error) => Err(ApiError::bad_request(format!("not_json: {error}"))),
            },
        }
    }

    /// RabbitMQ writes some empty objects as `[]`.
    pub fn from_value(name: &str, value: Value) -> ApiResult<Self> {
        match value {
            Value::Object(map) => Ok(Self(map)),
            Value::Array(list) if list.is_empty() => Ok(Self::default()),
            _ => Err(wrong(name, "an object")),
        }
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    pub fn text(&self, name: &str) -> ApiResult<Option<&str>> {
        self.get(name).map(|value| value.as_str().ok_or_else(|| wrong(name, "a string"))).transpose()
    }

    pub fn required(&self, name: &str) -> ApiResult<&str> {
        self.text(name)?.ok_or_else(|| key_missing(name))
    }

    /// Also as the text `true` or `false`.
    pub fn flag(&self, name: &str) -> ApiResult<Option<bool>> {
        let read = |value: &Value| value.as_bool().or_else(|| value.as_str()?.parse().ok());
        self.get(name).map(|value| read(value).ok_or_else(|| wrong(name, "true or false"))).transpose()
    }

    /// Also as digits in a string.
    pub fn integer<T: TryFrom<i64>>(&self, name: &str) -> ApiResult<Option<T>> {
        let read = |value: &Value| value.as_i64().or_else(|| value.as_str()?.parse().ok())?.try_into().ok();
        self.get(name)
            .map(|value| read(value).ok_or_else(|| wrong(name, "a whole number in range")))
            .transpose()
    }

    /// A limit, where a negative number means none.
    pub fn limit(&self, name: &str) -> ApiResult<Option<Option<u32>>> {
        let limit = |number: i64| (number >= 0).then(|| number.try_into().unwrap_or(u32::MAX));
        Ok(self.integer(name)?.map(limit))
    }

    /// Refuses any field but these, which are the limits of `whom`.
    pub fn limits(&self, known: [&str; 2], whom: &str) -> ApiResult<[Option<Option<u32>>; 2]> {
        if let Some(unknown) = self.0.keys().find(|name| !known.contains(&name.as_str())) {
            return Err(ApiError::bad_request(format!("'{unknown}' is not a limit of {whom}")));
        }
        Ok([self.limit(known[0])?, self.limit(known[1])?])
    }

    /// A list of strings, or one string with commas.
    pub fn names(&self, name: &str) -> ApiResult<Option<Vec<String>>> {
        let read = |value: &Value| match value {
            Value::String(text) => Some(
                text.split(',').map(str::trim).filter(|part| !part.is_empty()).map(String::from).collect(),
            ),
            _ => (value.as_array()?.iter().filter(|item| *item != ""))
                .map(|item| item.as_str().map(String::from))
                .collect(),
        };
        self.get(name).map(|value| read(value).ok_or_else(|| wrong(name, "a list of strings"))).transpose()
    }

    /// Empty if absent.
    pub fn object(&self, name: &str) -> ApiResult<Fields> {
        self.get(name).map_or(Ok(Self::default()), |value| Self::from_value(name, value.clone()))
    }

    pub fn table(&self, name: &str) -> ApiResult<FieldTable> {
        table_from_json(&self.object(name)?.0)
    }
}
