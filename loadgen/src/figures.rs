//! Numbers for people, to three significant digits.

pub fn plain(value: f64) -> String {
    let decimals = if value >= 99.95 || value == 0.0 {
        0
    } else if value >= 9.995 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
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
