//! Reads and compares the values of arguments, with RabbitMQ's error texts.

use std::fmt::Display;

use crate::amqp::{FieldTable, Refusal, Value};

pub(super) fn text<'a>(table: &'a FieldTable, name: &str) -> Option<&'a str> {
    table.get(name)?.as_str()
}

fn inequivalent(name: &str, subject: &dyn Fn() -> String, received: &str, current: &str) -> Refusal {
    let subject = subject();
    Refusal::precondition(format!(
        "inequivalent arg '{name}' for {subject}: received {received} but current is {current}"
    ))
}

pub(super) fn assert_same<T: PartialEq + Display>(
    name: &str,
    current: T,
    received: T,
    subject: &dyn Fn() -> String,
) -> Result<(), Refusal> {
    if current == received {
        return Ok(());
    }
    Err(inequivalent(name, subject, &format!("'{received}'"), &format!("'{current}'")))
}

/// Numbers are the same whatever their width.
pub(super) fn assert_same_argument(
    name: &str,
    current: &FieldTable,
    received: &FieldTable,
    subject: &dyn Fn() -> String,
) -> Result<(), Refusal> {
    let with_type = |value: Option<Value>| match value {
        Some(value) => format!("the value '{}' of type '{}'", show(&value), value.type_name()),
        None => "none".into(),
    };
    match (current.get(name), received.get(name)) {
        (None, None) => Ok(()),
        (Some(current), Some(received)) if same(&current, &received) => Ok(()),
        (Some(current), Some(received)) if show(&current) != show(&received) => {
            assert_same(name, show(&current), show(&received), subject)
        }
        (current, received) => Err(inequivalent(name, subject, &with_type(received), &with_type(current))),
    }
}

fn same(one: &Value, other: &Value) -> bool {
    match (one.as_integer(), other.as_integer(), one.as_float()) {
        (Some(one), Some(other), _) => one == other,
        (_, _, Some(one)) => other.as_float().is_some_and(|other| one as f32 == other as f32),
        _ => one == other,
    }
}

fn show(value: &Value) -> String {
    (value.as_bytes().map(|bytes| String::from_utf8_lossy(bytes).into_owned()))
        .or_else(|| value.as_integer().map(|number| number.to_string()))
        .or_else(|| value.as_float().map(|number| number.to_string()))
        .or_else(|| value.as_bool().map(|flag| flag.to_string()))
        .unwrap_or_else(|| format!("{value:?}"))
}
