//! The regular expressions of permissions and policies.

use std::sync::Arc;

use fancy_regex::{Regex, RegexBuilder};

use super::limits;
use crate::amqp::Refusal;

/// Matches anywhere in a name unless anchored, as in RabbitMQ.
#[derive(Clone, Debug)]
pub struct Pattern {
    source: Arc<str>,
    matcher: Matcher,
}

/// Nearly all permissions are `.*` or `^$`, and a compiled expression takes kilobytes.
#[derive(Clone, Debug)]
enum Matcher {
    Everything,
    Empty,
    Expression(Arc<Regex>),
}

impl Pattern {
    pub fn new(source: &str) -> Result<Self, Refusal> {
        Self::compile(source, source)
    }

    /// An empty permission grants nothing.
    pub fn permission(source: &str) -> Result<Self, Refusal> {
        Self::compile(source, if source.is_empty() { "^$" } else { source })
    }

    /// A topic permission may name `{username}` and `{vhost}`.
    pub fn topic_permission(source: &str, user: &str, vhost: &str) -> Result<Self, Refusal> {
        let (user, vhost) = (fancy_regex::escape(user), fancy_regex::escape(vhost));
        let expanded = source.replace("{username}", &user).replace("{vhost}", &vhost);
        Ok(Self { source: source.into(), ..Self::permission(&expanded)? })
    }

    fn compile(source: &str, expression: &str) -> Result<Self, Refusal> {
        if expression.len() > limits::PATTERN_BYTES {
            let limit = limits::PATTERN_BYTES;
            return Err(Refusal::precondition(format!("a pattern may be at most {limit} bytes long")));
        }
        let matcher = match expression {
            "" | ".*" | "^.*" => Matcher::Everything,
            "^$" => Matcher::Empty,
            _ => RegexBuilder::new(expression)
                .backtrack_limit(limits::PATTERN_STEPS)
                .build()
                .map(|regex| Matcher::Expression(Arc::new(regex)))
                .map_err(|error| Refusal::precondition(format!("invalid_regexp '{source}': {error}")))?,
        };
        Ok(Self { source: source.into(), matcher })
    }

    pub fn as_str(&self) -> &str {
        &self.source
    }

    pub fn matches(&self, name: &str) -> bool {
        match &self.matcher {
            Matcher::Everything => true,
            Matcher::Empty => name.is_empty(),
            Matcher::Expression(regex) => regex.is_match(name).unwrap_or(false),
        }
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}
