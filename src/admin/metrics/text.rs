//! Prometheus's text format.

use std::fmt::{Display, Write};

pub type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Default)]
pub struct Text {
    pub text: String,
    family: String,
}

impl Text {
    /// Starts a metric. A name that ends in `_total` is a counter, and any other a gauge.
    pub fn family(&mut self, prefix: &str, name: &str, help: &str) -> &mut Self {
        self.family = format!("{prefix}{name}");
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.text, "# TYPE {0} {kind}\n# HELP {0} {help}", self.family);
        self
    }

    pub fn sample(&mut self, labels: Labels, value: impl Display) {
        self.text += &self.family;
        for (index, (name, label)) in labels.iter().enumerate() {
            self.text.extend([if index == 0 { "{" } else { "," }, name, "=\""]);
            for letter in label.chars() {
                match letter {
                    '\\' | '"' => self.text.extend(['\\', letter]),
                    '\n' => self.text += "\\n",
                    _ => self.text.push(letter),
                }
            }
            self.text.push('"');
        }
        let _ = writeln!(self.text, "{} {value}", if labels.is_empty() { "" } else { "}" });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_break_out_of_its_label() {
        let mut text = Text::default();
        text.family("a_", "b_total", "Help").sample(&[("queue", "x\"} 1\n\\"), ("vhost", "/")], 2);
        let sample = r#"a_b_total{queue="x\"} 1\n\\",vhost="/"} 2"#;
        assert_eq!(text.text, format!("# TYPE a_b_total counter\n# HELP a_b_total Help\n{sample}\n"));
    }
}
