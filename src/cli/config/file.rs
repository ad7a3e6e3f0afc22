//! The syntax of `rabbitmq.conf`: one `key = value` to a line.

/// Neither half is ever quoted in a message about syntax, since a broken line may hold a password.
#[derive(Debug, PartialEq)]
pub struct Line {
    pub number: usize,
    pub key: String,
    pub value: String,
}

pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// An error comes with the number of its line.
pub fn parse(text: &str, environment: Environment) -> Result<Vec<Line>, (usize, String)> {
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
        let line = line.trim();
        if !line.is_empty() && !line.starts_with('#') {
            let (key, value) = parse_line(line, environment).map_err(|cause| (number, cause))?;
            lines.push(Line { number, key, value });
        }
    }
    Ok(lines)
}

fn parse_line(line: &str, environment: Environment) -> Result<(String, String), String> {
    if line.starts_with("include ") {
        return Err("`include` is not supported; give --config once for each file".into());
    }
    let is_key =
        |key: &str| !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "_-.\\".contains(c));
    let Some((key, rest)) = line.split_once('=').filter(|(key, _)| is_key(key.trim_end())) else {
        return Err("expected `key = value`".into());
    };
    let is_over = |rest: &str| rest.trim_start().chars().next().is_none_or(|next| next == '#');
    let value = match rest.trim_start().strip_prefix('\'') {
        Some(quoted) => match quoted.split_once('\'') {
            Some((value, after)) if is_over(after) => value,
            _ => return Err("a value that begins with ' must end at the next '".into()),
        },
        None if is_over(rest) => return Err("the value is missing; one with a # in it needs 'quotes'".into()),
        None => rest.split('#').next().unwrap_or_default().trim(),
    };
    Ok((key.trim_end().into(), interpolate(value, environment)?))
}

/// Replaces each `$(NAME)` with that variable.
fn interpolate(mut value: &str, environment: Environment) -> Result<String, String> {
    let mut result = String::new();
    while let Some((before, (name, after))) =
        value.split_once("$(").and_then(|(before, rest)| Some((before, rest.split_once(')')?)))
    {
        result += before;
        result += &environment(name.trim()).ok_or("the variable in $(...) is not set")?;
        value = after;
    }
    Ok(result + value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(line: &str) -> Result<String, String> {
        parse_line(line, &|name| (name == "HOST").then(|| "example".into())).map(|(_, value)| value)
    }

    #[test]
    fn values_read_as_rabbitmq_reads_them() {
        for (line, expected) in [
            ("a=b", "b"),
            ("a\t=\tb c  # note", "b c"),
            ("a = b#c", "b"),
            ("a = 'b#c' # note", "b#c"),
            ("a = \"b\"", "\"b\""),
            ("a = b=c", "b=c"),
            ("a = it's", "it's"),
            ("a = $(HOST)-$(HOST):1", "example-example:1"),
        ] {
            assert_eq!(value(line).as_deref(), Ok(expected), "{line}");
        }
    }

    #[test]
    fn a_broken_line_is_refused_without_being_quoted() {
        for line in
            ["a secret", "a secret=x", "a = #secret", "a = 'secret", "a = 'b'secret'", "a = $(secret)"]
        {
            assert!(!value(line).unwrap_err().contains("secret"), "{line}");
        }
    }
}
