//! The whole topology, or one vhost's, as RabbitMQ's definitions file.

mod export;
mod import;
mod reach;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::sync::Arc;

use axum::http::header;
use axum::response::IntoResponse;
use bytes::Bytes;
use serde_json::json;

pub use self::export::export as export_definitions;
pub use self::import::ImportOptions;
use super::call::{Call, DONE, Reply, off_thread};
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use crate::amqp::Refusal;
use crate::topology::Planner;

const SECTIONS: [&str; 10] = [
    "users",
    "vhosts",
    "permissions",
    "topic_permissions",
    "global_parameters",
    "parameters",
    "policies",
    "queues",
    "exchanges",
    "bindings",
];

/// Imports a file, all or nothing. Returns notices of what was left out or changed.
pub fn import_definitions(
    planner: &mut Planner,
    text: &[u8],
    options: ImportOptions,
) -> Result<Vec<String>, Refusal> {
    let imported = parse(text).and_then(|document| import::import(planner, document, &options));
    imported.map_err(|error| Refusal::precondition(error.reason))
}

fn parse(text: &[u8]) -> ApiResult<Fields> {
    let document = Fields::parse(text)?;
    if !SECTIONS.iter().any(|name| document.0.contains_key(*name)) {
        return Err(ApiError::bad_request(format!(
            "these are no definitions: they have none of {}",
            SECTIONS.join(", ")
        )));
    }
    Ok(document)
}

pub async fn export(call: Arc<Call>) -> ApiResult<Reply> {
    let topology = call.state.control.topology().await.clone();
    let download = call
        .query("download")
        .map(|_| [(header::CONTENT_DISPOSITION, "attachment; filename=definitions.json")]);
    let text = off_thread(move || {
        let vhost = call.optional("vhost").map(|_| call.vhost(&topology)).transpose()?;
        Ok(export_definitions(&topology, vhost))
    });
    Ok(Reply::Raw(([(header::CONTENT_TYPE, "application/json")], download, text.await?).into_response()))
}

pub async fn import(call: Arc<Call>) -> ApiResult<Reply> {
    let text = uploaded_file(&call).await?;
    let document = off_thread(move || parse(&text)).await?;
    let dry_run = call.strict_flag("dry_run")?;
    let options = ImportOptions {
        vhost: call.optional("vhost").map(String::from),
        importer: Some(call.user.name.to_string()),
        skip_unsupported: call.strict_flag("skip_unsupported")?,
        dry_run,
    };
    let notices = call.change(move |planner| import::import(planner, document, &options)).await?;
    if notices.is_empty() && !dry_run {
        DONE
    } else {
        Ok(Reply::Json(json!({ "notices": notices, "dry_run": dry_run })))
    }
}

/// The body, or the `file` field of a form.
async fn uploaded_file(call: &Call) -> ApiResult<Bytes> {
    let Ok(boundary) = multer::parse_boundary(call.header("content-type").unwrap_or("")) else {
        return Ok(call.body.clone());
    };
    let bad_form = |error: multer::Error| ApiError::bad_request(error.to_string());
    let body = futures_lite::stream::once(Ok::<_, Infallible>(call.body.clone()));
    let mut form = multer::Multipart::new(body, boundary);
    while let Some(field) = form.next_field().await.map_err(bad_form)? {
        if field.name() == Some("file") {
            return field.bytes().await.map_err(bad_form);
        }
    }
    Err(ApiError::bad_request("the form has no field named 'file'"))
}
