//! The tools for the messages inside the broker. The console and the CLI call these routes.

pub mod errands;
pub mod explain;
pub mod settings;

use super::error::{ApiError, ApiResult};
use super::fields::Fields;

/// Unlike RabbitMQ's routes, these refuse what they do not know: a misspelt filter would match everything.
fn strictly(fields: Fields, known: &[&str]) -> ApiResult<Fields> {
    match fields.0.keys().find(|name| !known.contains(&name.as_str())) {
        Some(name) => Err(ApiError::bad_request(format!("'{name}' is none of {}", known.join(", ")))),
        None => Ok(fields),
    }
}
