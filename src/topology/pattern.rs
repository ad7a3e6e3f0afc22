//! The regular expressions of permissions and policies.

use std::error::Error;
use std::sync::{Arc, OnceLock};

use fancy_regex::{Assertion, Expr, Regex, RegexBuilder};

use super::limits;
use crate::amqp::Refusal;

/// Enough for a pattern such as `^orders\.`.
const FIRST_ROOM: usize = limits::PATTERN_COMPILED_BYTES / 4_usize.pow(6);
/// What any compiled expression takes.
const BASE_WEIGHT: usize = 4096;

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
    Nothing,
    Expression(Arc<Expression>),
}

#[derive(Debug)]
struct Expression {
    regex: Regex,
    backtracks: bool,
    weight: usize,
    /// A copy that gives up on a slow match. The library has no other way to count steps.
    impatient: OnceLock<Regex>,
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

    /// Stands in for a stored pattern that no longer compiles.
    pub fn matching_nothing(source: &str) -> Self {
        Self { source: source.into(), matcher: Matcher::Nothing }
    }

    fn compile(source: &str, expression: &str) -> Result<Self, Refusal> {
        if expression.len() > limits::PATTERN_BYTES {
            let limit = limits::PATTERN_BYTES;
            return Err(Refusal::precondition(format!("a pattern may be at most {limit} bytes long")));
        }
        let matcher = match expression {
            "" | ".*" | "^.*" => Matcher::Everything,
            "^$" => Matcher::Empty,
            _ => build(expression, limits::PATTERN_STEPS)
                .map(|expression| Matcher::Expression(Arc::new(expression)))
                .map_err(|cause| Refusal::precondition(format!("invalid_regexp '{source}': {cause}")))?,
        };
        Ok(Self { source: source.into(), matcher })
    }

    pub fn as_str(&self) -> &str {
        &self.source
    }

    /// About the bytes of memory that it takes.
    pub(super) fn weight(&self) -> usize {
        match &self.matcher {
            Matcher::Expression(expression) => expression.weight,
            _ => 0,
        }
    }

    pub fn matches(&self, name: &str) -> bool {
        self.try_match(name).unwrap_or(false)
    }

    /// Otherwise a match takes time in proportion to the name.
    pub(super) fn backtracks(&self) -> bool {
        matches!(&self.matcher, Matcher::Expression(expression) if expression.backtracks)
    }

    /// `None` if the match is a slow one.
    pub(super) fn try_quickly(&self, name: &str) -> Option<bool> {
        match &self.matcher {
            Matcher::Expression(expression) if expression.backtracks => {
                let again = || build(expression.regex.as_str(), limits::QUICK_PATTERN_STEPS);
                expression
                    .impatient
                    .get_or_init(|| again().expect("it was built before").regex)
                    .is_match(name)
                    .ok()
            }
            _ => self.try_match(name),
        }
    }

    /// `None` past the step limit.
    pub(super) fn try_match(&self, name: &str) -> Option<bool> {
        match &self.matcher {
            Matcher::Everything => Some(true),
            Matcher::Empty => Some(name.is_empty()),
            Matcher::Nothing => Some(false),
            Matcher::Expression(expression) => expression.regex.is_match(name).ok(),
        }
    }
}

fn build(expression: &str, steps: usize) -> Result<Expression, Box<dyn Error>> {
    let (automata, backtracks) = large_automata(&Expr::parse_tree(expression)?.expr)?;
    let mut builder = RegexBuilder::new(expression);
    builder.backtrack_limit(steps).max_prog_size(limits::PATTERN_INSTRUCTIONS);
    // The library tells a size only by refusing to exceed it.
    let mut room = FIRST_ROOM;
    let regex = loop {
        match builder.delegate_size_limit(room / automata).build() {
            Err(_) if room < limits::PATTERN_COMPILED_BYTES => room *= 4,
            built => break built?,
        }
    };
    // Automata run both ways, literals are searched for without them, and what backtracks is held twice.
    let weight =
        if backtracks { 4 * room + 1024 * expression.len() } else { 2 * room + 64 * expression.len() };
    Ok(Expression { regex, backtracks, weight: BASE_WEIGHT + weight, impatient: OnceLock::new() })
}

/// The library limits each automaton, and not their sum. A plain expression is one. One that backtracks is cut
/// into many, and only a class or a counted repeat makes such a piece much larger than its text. Gives their number,
/// and whether it backtracks.
fn large_automata(root: &Expr) -> Result<(usize, bool), String> {
    let (mut classes, mut repeats, mut backtracks, mut waiting) = (0, 0, false, vec![root]);
    while let Some(node) = waiting.pop() {
        match node {
            // They are compiled by copying, which takes exponential room.
            Expr::SubroutineCall(_) | Expr::AstNode(..) => {
                return Err("subroutine calls are not supported".into());
            }
            Expr::Delegate { .. } => classes += 1,
            Expr::Repeat { lo, hi, .. } => repeats += usize::from(*lo > 1 || (2..usize::MAX).contains(hi)),
            Expr::Empty | Expr::Any { .. } | Expr::Literal { .. } => {}
            Expr::Concat(_) | Expr::Alt(_) | Expr::Group(_) => {}
            Expr::Assertion(Assertion::StartText | Assertion::EndText) => {}
            _ => backtracks = true,
        }
        waiting.extend(node.children_iter());
    }
    if classes > limits::PATTERN_CLASSES {
        return Err(format!("a pattern may have at most {} character classes", limits::PATTERN_CLASSES));
    }
    Ok((if backtracks { (classes + repeats).max(1) } else { 1 }, backtracks))
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}
