//! A query or a form, and the JSON that its fields stand for.
//!
//! A field whose name starts with a dot is a path into the JSON, such as `.filter.body`. An empty one is left
//! out, unless its name ends in a kind:
//!
//! | Kind | Meaning |
//! | --- | --- |
//! | `:text` | Text, also when empty |
//! | `:value` | A number, `true` or other JSON if it is written as one, or else text |
//! | `:setting` | The same, and `null` when empty |
//! | `:pairs` | A `name=value` on each line |
//! | `:list` | One item of a list |

use serde_json::{Map, Value};

use crate::admin::error::{ApiError, ApiResult};
use crate::admin::json::typed_value;

const DEPTH_MAX: usize = 4;

#[derive(Clone, Default)]
pub struct Parameters(pub Vec<(String, String)>);

impl Parameters {
    pub fn parse(encoded: &[u8]) -> Self {
        Self(form_urlencoded::parse(encoded).into_owned().collect())
    }

    /// The first of that name. Empty if there is none.
    pub fn get(&self, name: &str) -> &str {
        self.0.iter().find(|pair| pair.0 == name).map_or("", |pair| &pair.1)
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.0.retain(|pair| pair.0 != name);
        self.0.push((name.into(), value.into()));
        self
    }

    pub fn to_json(&self) -> ApiResult<Value> {
        let mut json = Value::Object(Map::new());
        for (name, text) in &self.0 {
            let Some(path) = name.strip_prefix('.') else { continue };
            let (path, kind) = path.split_once(':').unwrap_or((path, ""));
            if text.is_empty() && !matches!(kind, "text" | "setting" | "list") {
                continue;
            }
            let clash =
                || ApiError::bad_request(format!("'{path}' is given twice, or does not fit the form"));
            let mut place = &mut json;
            for (depth, part) in path.split('.').enumerate() {
                if depth == DEPTH_MAX || !(place.is_object() || place.is_null()) {
                    return Err(clash());
                }
                place = &mut place[part];
            }
            match (kind, place) {
                ("pairs", place) if place.is_object() || place.is_null() => add_pairs(text, place)?,
                ("list", Value::Array(items)) => items.push(text.as_str().into()),
                ("list", place @ Value::Null) => *place = vec![text.as_str()].into(),
                ("setting", Value::Null) if text.trim().is_empty() => {}
                ("value" | "setting", place @ Value::Null) => *place = read_value(text),
                ("" | "text", place @ Value::Null) => *place = text.as_str().into(),
                _ => return Err(clash()),
            }
        }
        Ok(json)
    }
}

fn add_pairs(lines: &str, object: &mut Value) -> ApiResult<()> {
    for line in lines.lines().filter(|line| !line.trim().is_empty()) {
        let (name, value) = (line.split_once('=')).ok_or_else(|| {
            ApiError::bad_request(format!("Write '{line}' as name=value, one on each line."))
        })?;
        if !std::mem::replace(&mut object[name.trim()], read_value(value)).is_null() {
            return Err(ApiError::bad_request(format!("'{}' is given twice.", name.trim())));
        }
    }
    Ok(())
}

fn read_value(text: &str) -> Value {
    typed_value(text.trim())
}

/// As one would type it into a field.
pub fn write_value(value: &Value) -> String {
    match value.as_str() {
        Some(text) if !text.is_empty() && !text.contains(char::is_control) && read_value(text) == *value => {
            text.into()
        }
        _ => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn json_of(form: &str) -> ApiResult<Value> {
        Parameters::parse(form.as_bytes()).to_json()
    }

    #[test]
    fn fields_become_json() {
        let form = "queue=q&.a.b=1&.a.none=&.a:pairs=c = 2%0D%0A%0Ad=x=y&.e:text=&.f:value=true&.g:setting=&.h:list=i&.h:list=j";
        let expected =
            json!({ "a": { "b": "1", "c": 2, "d": "x=y" }, "e": "", "f": true, "g": null, "h": ["i", "j"] });
        assert_eq!(json_of(form).unwrap(), expected);
    }

    #[test]
    fn fields_that_clash_are_refused() {
        for form in [
            ".a=1&.a=2",
            ".a=1&.a.b=2",
            ".a=1&.a:pairs=b=2",
            ".a.b=1&.a:pairs=b=2",
            ".a:pairs=b",
            ".a.b.c.d.e=1",
        ] {
            assert!(json_of(form).is_err(), "{form}");
        }
    }

    #[test]
    fn a_value_is_read_back_as_it_was_written() {
        for value in json!(["", "12", 12, 1.5, "1e5", " a", "a\nb", "true", true, "\"", ["a"], "日本"])
            .as_array()
            .unwrap()
        {
            assert_eq!(read_value(&write_value(value)), *value);
        }
        assert_eq!(read_value("1e5"), "1e5");
    }
}
