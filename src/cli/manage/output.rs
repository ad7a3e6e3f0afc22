//! Shows the API's answers to people. Names are other people's text, so none reaches a terminal raw.

use console::{Alignment, measure_text_width, pad_str};
use serde_json::Value;

/// A heading, and the JSON pointer to its value.
pub type Column = (&'static str, &'static str);

pub fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if c.is_control() || reorders(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}

pub fn cell(value: Option<&Value>) -> String {
    match value {
        None | Some(Value::Null) => "-".into(),
        Some(Value::String(text)) if text.is_empty() => "\"\"".into(),
        Some(Value::String(text)) => printable(text),
        Some(Value::Array(items)) if items.is_empty() => "-".into(),
        Some(Value::Array(items)) => items.iter().map(|item| cell(Some(item))).collect::<Vec<_>>().join(","),
        Some(Value::Object(fields)) if fields.is_empty() => "-".into(),
        Some(Value::Object(fields)) => {
            let field = |(name, value): (&String, _)| format!("{}={}", printable(name), cell(Some(value)));
            fields.iter().map(field).collect::<Vec<_>>().join(" ")
        }
        Some(other) => other.to_string(),
    }
}

pub fn table(items: &[Value], columns: &[Column]) -> String {
    let headings = columns.iter().map(|(heading, _)| heading.to_uppercase()).collect();
    let row = |item: &Value| columns.iter().map(|(_, pointer)| cell(item.pointer(pointer))).collect();
    let numeric =
        |(_, pointer): &Column| items.iter().any(|item| item.pointer(pointer).is_some_and(Value::is_number));
    let rows: Vec<Vec<String>> = [headings].into_iter().chain(items.iter().map(row)).collect();
    align(&rows, &columns.iter().map(numeric).collect::<Vec<_>>())
}

pub fn pairs(pairs: impl IntoIterator<Item = (String, String)>) -> String {
    align(&pairs.into_iter().map(|(name, value)| vec![name, value]).collect::<Vec<_>>(), &[false, false])
}

fn align(rows: &[Vec<String>], numeric: &[bool]) -> String {
    let width = |column: usize| rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0);
    let widths: Vec<_> = (0..numeric.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let side = |column| if numeric[column] { Alignment::Right } else { Alignment::Left };
        let cells: Vec<_> =
            (0..row.len()).map(|at: usize| pad_str(&row[at], widths[at], side(at), None)).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn columns_line_up_and_control_characters_are_shown() {
        let items = [json!({"name": "注文", "count": 1200}), json!({"name": "a\u{1b}\n", "count": 3})];
        let expected = "NAME       COUNT\n注文        1200\na\\u{1b}\\n      3\n";
        assert_eq!(table(&items, &[("name", "/name"), ("count", "/count")]), expected);
    }
}
