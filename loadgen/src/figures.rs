//! Numbers for people, to three significant digits.

pub fn plain(value: f64) -> String {
    let scale = match value {
        ..10.0 => 100.0,
        ..100.0 => 10.0,
        _ => 1.0,
    };
    ((value * scale).round() / scale).to_string()
}

fn scaled(value: f64, units: [&str; 3]) -> String {
    let (divisor, unit) = match value {
        ..999.5 => (1.0, units[0]),
        ..999_500.0 => (1e3, units[1]),
        _ => (1e6, units[2]),
    };
    plain(value / divisor) + unit
}

pub fn time(microseconds: f64) -> String {
    scaled(microseconds, [" µs", " ms", " s"])
}

pub fn count(count: f64) -> String {
    scaled(count, ["", "k", "M"])
}

pub fn rate(per_second: f64) -> String {
    count(per_second) + "/s"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_up_moves_to_the_next_unit() {
        assert_eq!([0.0, 7.126, 999.4, 999.6, 99_960.0].map(count), ["0", "7.13", "999", "1k", "100k"]);
        assert_eq!([52.0, 1500.0, 999_700.0].map(time), ["52 µs", "1.5 ms", "1 s"]);
    }
}
