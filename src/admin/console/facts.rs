//! The API's JSON in words for people. Everything returned is plain text, which the templates escape.

use std::time::{Duration, UNIX_EPOCH};

use bytesize::ByteSize;
use indicatif::HumanCount;
use serde_json::Value;

use super::form::write_value;

/// With commas between the thousands.
pub fn count(number: f64) -> String {
    format!("{}{}", if number <= -1.0 { "-" } else { "" }, HumanCount(number.abs().round() as u64))
}

/// To about three digits.
pub fn short(number: f64) -> String {
    let (scale, suffix) = [(1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|(scale, _)| number >= scale * 0.9995)
        .unwrap_or((1.0, ""));
    let scaled = number / scale;
    let text = format!("{scaled:.*}", if scaled < 10.0 { 2 } else { 1 });
    let text = if scaled >= 100.0 {
        format!("{scaled:.0}")
    } else {
        text.trim_end_matches('0').trim_end_matches('.').into()
    };
    text + suffix
}

pub fn bytes(number: u64) -> String {
    ByteSize(number).display().iec().to_string()
}

/// In its two largest units.
pub fn duration(ms: u64) -> String {
    let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "min"), (1000, "s"), (1, "ms")];
    let first = units.iter().position(|unit| ms >= unit.0).unwrap_or(units.len() - 1);
    let (size, name) = units[first];
    match units.get(first + 1) {
        Some(&(next, next_name)) if next > 1 && ms % size >= next => {
            format!("{} {name} {} {next_name}", ms / size, ms % size / next)
        }
        Some((1, _)) => format!("{} s", short((ms / 100) as f64 / 10.0)),
        _ => format!("{} {name}", ms / size),
    }
}

/// What a queue's argument does, and the unit of its value.
pub const ARGUMENTS: [(&str, &str, &str); 20] = [
    ("x-max-length", "Most messages", ""),
    ("x-max-length-bytes", "Most bytes", "bytes"),
    ("x-overflow", "When full", "drop-head or reject-publish(-dlx)"),
    ("x-message-ttl", "Messages expire after", "ms"),
    ("x-expires", "Deleted when unused for", "ms"),
    ("x-consumer-timeout", "Time to acknowledge", "ms"),
    ("x-max-age", "Keep messages for", "such as 7D or 12h"),
    ("x-dead-letter-exchange", "Dead-letter exchange", "\"\" for the default exchange"),
    ("x-dead-letter-routing-key", "Dead-letter routing key", ""),
    ("x-dead-letter-strategy", "Dead-letter strategy", "at-most-once or at-least-once"),
    ("x-delivery-limit", "Most redeliveries", "-1 for no limit"),
    ("x-delayed-retry-type", "Pause before retrying", "all, failed, returned or disabled"),
    ("x-delayed-retry-min", "Shortest pause", "ms"),
    ("x-delayed-retry-max", "Longest pause", "ms"),
    ("x-delayed-retry-multiplier", "Pause grows by", "a factor"),
    ("x-message-deduplication", "Drop duplicates", "true or false"),
    ("x-cache-ttl", "Remember ids for", "ms"),
    ("x-cache-size", "Most ids remembered", ""),
    ("x-max-priority", "Highest priority", ""),
    ("x-single-active-consumer", "One consumer at a time", ""),
];

pub fn argument(name: impl AsRef<str>) -> (&'static str, &'static str) {
    ARGUMENTS.iter().find(|known| known.0 == name.as_ref()).map_or(("", ""), |known| (known.1, known.2))
}

/// A path is names with dots between them. The empty one is the value itself.
pub trait Facts {
    fn at(&self, path: impl AsRef<str>) -> &Value;

    /// Whether there is anything to tell: not null, false, zero or empty.
    fn has(&self, path: impl AsRef<str>) -> bool {
        match self.at(path) {
            Value::Null => false,
            Value::Bool(flag) => *flag,
            Value::Number(number) => number.as_f64() != Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
        }
    }

    fn is(&self, path: impl AsRef<str>, text: impl AsRef<str>) -> bool {
        self.at(path) == text.as_ref()
    }

    fn lists(&self, path: impl AsRef<str>, text: impl AsRef<str>) -> bool {
        self.items(path).iter().any(|item| item == text.as_ref())
    }

    fn text(&self, path: impl AsRef<str>) -> String {
        match self.at(path) {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        }
    }

    /// The default exchange has no name to show.
    fn exchange(&self, path: impl AsRef<str>) -> String {
        if self.has(&path) { self.text(path) } else { "(default)".into() }
    }

    /// As one would type it into a field.
    fn typed(&self, path: impl AsRef<str>) -> String {
        Some(self.at(path)).filter(|value| !value.is_null()).map(write_value).unwrap_or_default()
    }

    fn items(&self, path: impl AsRef<str>) -> &[Value] {
        self.at(path).as_array().map_or(&[], Vec::as_slice)
    }

    fn joined(&self, path: impl AsRef<str>) -> String {
        Vec::from_iter(self.items(path).iter().map(|item| item.text(""))).join(", ")
    }

    fn pairs(&self, path: impl AsRef<str>) -> Vec<(&String, String)> {
        self.at(path)
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, value)| (name, write_value(value)))
            .collect()
    }

    fn lines(&self, path: impl AsRef<str>) -> String {
        self.pairs(path).iter().map(|(name, value)| format!("{name}={value}\n")).collect()
    }

    fn number(&self, path: impl AsRef<str>) -> f64 {
        self.at(path).as_f64().unwrap_or(0.0)
    }

    fn count(&self, path: impl AsRef<str>) -> String {
        count(self.number(path))
    }

    /// Such as "1 message" or "2 messages".
    fn counted(&self, path: impl AsRef<str>, noun: impl AsRef<str>) -> String {
        format!("{} {}{}", self.count(&path), noun.as_ref(), if self.number(&path) == 1.0 { "" } else { "s" })
    }

    fn rate(&self, name: impl AsRef<str>) -> String {
        short(self.number(format!("message_stats.{}_details.rate", name.as_ref()))) + "/s"
    }

    fn bytes(&self, path: impl AsRef<str>) -> String {
        bytes(self.number(path) as u64)
    }

    fn duration(&self, path: impl AsRef<str>) -> String {
        duration(self.number(path) as u64)
    }

    /// In UTC. The script shows it in the reader's zone.
    fn time(&self, path: impl AsRef<str>) -> String {
        const LAST_MS: u64 = 253_402_300_799_000;
        let since = Duration::from_millis((self.number(path) as u64).min(LAST_MS));
        humantime::format_rfc3339_seconds(UNIX_EPOCH + since).to_string()
    }

    /// The value of a queue's setting, with its unit.
    fn setting(&self) -> String {
        match (argument(self.text("name")).1, self.at("value").as_u64()) {
            ("ms", Some(ms)) => duration(ms),
            ("bytes", Some(number)) => bytes(number),
            (_, Some(_)) => self.count("value"),
            (_, None) => self.typed("value"),
        }
    }
}

impl Facts for Value {
    fn at(&self, path: impl AsRef<str>) -> &Value {
        path.as_ref().split_terminator('.').fold(self, |value, name| &value[name])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_read_well() {
        assert_eq!([0.0, 999.0, 1000.0, -1234567.0].map(count), ["0", "999", "1,000", "-1,234,567"]);
        assert_eq!(
            [0.0, 0.25, 10.0, 99.99, 100.0, 999.9, 12_340.0, 2e6].map(short),
            ["0", "0.25", "10", "100", "100", "1k", "12.3k", "2M"]
        );
        assert_eq!(
            [0, 999, 1500, 60_000, 61_000, 90_000_000].map(duration),
            ["0 ms", "999 ms", "1.5 s", "1 min", "1 min 1 s", "1 d 1 h"]
        );
        assert_eq!(Value::from(u64::MAX).time(""), "9999-12-31T23:59:59Z");
    }

    #[test]
    fn every_argument_that_can_be_changed_is_described() {
        use crate::topology::{QueueKind, live_arguments};
        for name in
            [QueueKind::Classic, QueueKind::Quorum, QueueKind::Stream].into_iter().flat_map(live_arguments)
        {
            assert_ne!(argument(name).0, "", "{name}");
        }
    }
}
