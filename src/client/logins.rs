//! Slows the logins from an address that keeps getting passwords wrong. It never locks anyone out.

use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};

use foldhash::HashMap;

const FREE_FAILURES: u32 = 20;
const WINDOW_MS: u64 = 60_000;
/// A slowed address gets one answer in this time, however many connections it opens,
const SPACING_MS: u64 = 500;
/// but none waits longer than this, so that the right password still gets in.
const LONGEST_WAIT_MS: u64 = 3000;
const MAX_ADDRESSES: usize = 65_536;

#[derive(Debug, Default)]
struct Record {
    window_ends_ms: u64,
    failures: u32,
    last_answer_ms: u64,
}

/// One for all shards, and one for HTTP. It is locked once for each login.
#[derive(Debug, Default)]
pub struct LoginGuard(Mutex<HashMap<IpAddr, Record>>);

impl LoginGuard {
    /// Notes a login, and says how long its answer must wait. A right one waits too, or the wait would tell.
    pub fn pause_ms(&self, address: IpAddr, is_right: bool, now_ms: u64) -> u64 {
        let mut records = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if is_right && !records.contains_key(&address) {
            return 0;
        }
        if records.len() >= MAX_ADDRESSES {
            records.retain(|_, record| record.failures >= FREE_FAILURES && record.window_ends_ms > now_ms);
            if records.len() >= MAX_ADDRESSES / 2 {
                records.clear();
            }
        }
        let record = records.entry(address).or_default();
        if record.window_ends_ms <= now_ms {
            *record = Record { window_ends_ms: now_ms + WINDOW_MS, ..Record::default() };
        }
        let is_slowed = record.failures >= FREE_FAILURES;
        record.failures = record.failures.saturating_add(u32::from(!is_right));
        if !is_slowed {
            return 0;
        }
        if !is_right {
            record.window_ends_ms = now_ms + WINDOW_MS;
        }
        record.last_answer_ms =
            (record.last_answer_ms.max(now_ms) + SPACING_MS).min(now_ms + LONGEST_WAIT_MS);
        record.last_answer_ms - now_ms
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn twenty_wrong_passwords_slow_one_address_until_it_has_been_quiet_for_a_minute() {
        let (guard, guesser, other) = (LoginGuard::default(), [10, 0, 0, 1].into(), [10, 0, 0, 2].into());
        assert!((0..20).all(|_| guard.pause_ms(guesser, false, 1000) == 0));
        let pauses: Vec<_> = (0..8).map(|attempt| guard.pause_ms(guesser, attempt == 0, 1000)).collect();
        assert_eq!(pauses, [500, 1000, 1500, 2000, 2500, 3000, 3000, 3000]);
        assert_eq!(guard.pause_ms(other, false, 1000), 0);
        assert_eq!(guard.pause_ms(guesser, true, 60_999), 500);
        assert_eq!(guard.pause_ms(guesser, true, 61_000), 0);
    }
}
