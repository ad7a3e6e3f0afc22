//! AMQP tables to JSON and back.

use serde_json::{Map, Value as Json, json};

use super::error::{ApiError, ApiResult};
use crate::amqp::{FieldTable, Table, Value};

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
    let mut entries = Vec::new();
    write_entries(object, &mut entries)?;
    // Parsing applies the limit on nesting that clients' tables meet.
    let table = Table::parse(&entries).map_err(|malformed| ApiError::bad_request(malformed.to_string()))?;
    Ok(table.into())
}

fn write_entries(object: &Map<String, Json>, out: &mut Vec<u8>) -> ApiResult<()> {
    for (name, value) in object {
        let too_long =
            |_| ApiError::bad_request("the name of an argument or header may be at most 255 bytes long");
        out.push(u8::try_from(name.len()).map_err(too_long)?);
        out.extend_from_slice(name.as_bytes());
        write_value(value, out)?;
    }
    Ok(())
}

fn write_value(value: &Json, out: &mut Vec<u8>) -> ApiResult<()> {
    let mut inner = Vec::new();
    let tag = match value {
        Json::Array(items) => {
            items.iter().try_for_each(|item| write_value(item, &mut inner)).map(|()| b'A')?
        }
        Json::Object(object) => write_entries(object, &mut inner).map(|()| b'F')?,
        plain => {
            let value = (plain.as_bool().map(Value::Bool))
                .or(plain.as_i64().map(Value::I64))
                .or(plain.as_f64().map(Value::F64))
                .or(plain.as_str().map(Value::from));
            value.unwrap_or(Value::Void).encode(out);
            return Ok(());
        }
    };
    out.push(tag);
    out.extend_from_slice(&(inner.len() as u32).to_be_bytes());
    out.append(&mut inner);
    Ok(())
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
        for value in [deep, json!({ "n".repeat(256): 1 })] {
            assert!(table_from_json(value.as_object().unwrap()).is_err());
        }
    }
}
