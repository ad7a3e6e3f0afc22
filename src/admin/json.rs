//! AMQP tables to JSON and back.

use serde_json::{Map, Value as Json, json};

use super::error::{ApiError, ApiResult};
use crate::amqp::{ArrayWriter, FieldTable, SHORT_STRING_MAX, Table, TableWriter, Value};

pub fn table_to_json(table: Table) -> Json {
    table
        .iter()
        .map(|(name, value)| (String::from_utf8_lossy(name).into_owned(), value_to_json(value)))
        .collect()
}

pub fn value_to_json(value: Value) -> Json {
    match value {
        Value::Bool(flag) => flag.into(),
        Value::String(bytes) | Value::Bytes(bytes) => String::from_utf8_lossy(bytes).into(),
        Value::Timestamp(seconds) => seconds.into(),
        Value::Decimal { scale, value } => json!(f64::from(value) / 10f64.powi(scale.into())),
        Value::Array(array) => array.iter().map(value_to_json).collect(),
        Value::Table(table) => table_to_json(table),
        Value::Void => Json::Null,
        number => number.as_integer().map_or_else(|| json!(number.as_float()), Json::from),
    }
}

pub fn table_from_json(object: &Map<String, Json>) -> ApiResult<FieldTable> {
    if has_long_name(object) {
        return Err(ApiError::bad_request(format!(
            "the name of an argument or header may be at most {SHORT_STRING_MAX} bytes long"
        )));
    }
    let mut entries = Vec::new();
    write_entries(object, &mut TableWriter::new(&mut entries));
    // Parsing applies the limit on nesting that clients' tables meet.
    let table = Table::parse(&entries).map_err(|malformed| ApiError::bad_request(malformed.to_string()))?;
    Ok(table.into())
}

/// The writer would cut it short.
fn has_long_name(object: &Map<String, Json>) -> bool {
    fn within(value: &Json) -> bool {
        value.as_object().is_some_and(has_long_name) || value.as_array().into_iter().flatten().any(within)
    }
    object.iter().any(|(name, value)| name.len() > SHORT_STRING_MAX || within(value))
}

fn write_entries(object: &Map<String, Json>, table: &mut TableWriter) {
    object.iter().for_each(|(name, value)| write_value(value, &mut table.named(name.as_bytes())));
}

fn write_value(value: &Json, out: &mut ArrayWriter) {
    match value {
        Json::Null => out.push(Value::Void),
        Json::Bool(flag) => out.push(Value::Bool(*flag)),
        Json::Number(number) => out
            .push(number.as_i64().map(Value::I64).or(number.as_f64().map(Value::F64)).unwrap_or(Value::Void)),
        Json::String(text) => out.push(text.as_str().into()),
        Json::Array(items) => out.array(|array| items.iter().for_each(|item| write_value(item, array))),
        Json::Object(object) => out.table(|table| write_entries(object, table)),
    };
}

/// What a person means by the value in `name=value`: JSON if it reads as that, and else text.
/// What would not stay as it was typed, such as `1.10` or an id of twenty digits, is text too.
pub fn typed_value(text: &str) -> Json {
    let is_exact = |value: &Json| {
        value
            .as_number()
            .is_none_or(|number| (number.is_i64() || number.is_f64()) && number.to_string() == text)
    };
    serde_json::from_str(text).ok().filter(is_exact).unwrap_or_else(|| text.into())
}

/// Adds the fields of `more` to `object`.
pub fn merged(mut object: Json, more: Json) -> Json {
    if let (Some(fields), Json::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more);
    }
    object
}

/// RabbitMQ leaves many fields out when they have no value.
pub fn without_nulls(mut object: Json) -> Json {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_survives_the_trip_through_a_table() {
        let value =
            json!({ "a": [1, -2.5, { "b": null }], "é": "text", "big": i64::MAX, "flag": true, "none": {} });
        assert_eq!(table_to_json(table_from_json(value.as_object().unwrap()).unwrap().as_table()), value);
    }

    #[test]
    fn what_amqp_cannot_carry_is_refused() {
        let deep = (0..100).fold(json!({}), |inner, _| json!({ "a": inner }));
        for value in [deep, json!({ "n".repeat(256): 1 }), json!({ "a": [{ "n".repeat(256): 1 }] })] {
            assert!(table_from_json(value.as_object().unwrap()).is_err());
        }
    }
}
