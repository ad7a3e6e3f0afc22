//! `rabbitmq.conf`: a file gives settings within their limits or a refusal, however its lines are ended.

use std::fs;

use leveret::cli::config::{Config, Flags};
use leveret::control::MemoryLimit;
use tempfile::NamedTempFile;

use crate::Target;

pub const TARGET: Target = Target { name: "configuration", check, seeds, memory_bytes: 4 << 20 };

/// What a variable holds. No message about syntax may show it, and no input spells it by chance.
const PASSWORD: &str = "q7Zk0vXw2LmN9rTb";

thread_local!(static FILE: NamedTempFile = NamedTempFile::new().unwrap());

/// Every setting, as text.
fn load(bytes: &[u8]) -> Result<String, String> {
    let path = FILE.with(|file| file.path().to_owned());
    fs::write(&path, bytes).unwrap();
    let environment = |name: &str| match name {
        "PORT" => Some("5673".into()),
        "SELF" => Some("$(SELF)".into()),
        "RABBITMQ_DEFAULT_PASS" if bytes.contains(&b'!') => Some(PASSWORD.into()),
        _ => None,
    };
    let config = Config::load(&Flags { config: vec![path], ..Flags::default() }, &environment)
        .map_err(|it| it.to_string())?;
    let client = &config.client;
    assert!(
        (8192..=128 << 20).contains(&client.frame_max) && (1..=512 << 20).contains(&client.max_message_size)
    );
    assert!(client.handshake_timeout_ms > 0 && !client.mechanisms.is_empty());
    for limit in [config.memory, config.disk_free] {
        assert!(!matches!(limit, Some(MemoryLimit::Relative(share)) if !(0.0..=1000.0).contains(&share)));
    }
    for tls in config.listeners.iter().filter_map(|listener| listener.tls.as_ref()) {
        assert!(
            !tls.certificate.as_os_str().is_empty() && (tls.authorities.is_some() || !tls.verify_clients)
        );
    }
    Ok(format!("{config:?}"))
}

fn check(input: &[u8]) {
    let outcome = load(input);
    let (Ok(shown) | Err(shown)) = &outcome;
    assert!(!shown.contains(PASSWORD) || String::from_utf8_lossy(input).contains(PASSWORD));
    assert!(outcome.is_ok() || !shown.contains(['\n', '\r']), "{shown:?} is more than a line");
    let Ok(text) = str::from_utf8(input) else { return };
    if text.contains(['\r', '\u{feff}']) {
        return;
    }
    let windows = format!("\u{feff}{}\r\n", text.replace('\n', " \r\n"));
    let saved = match input.len() % 2 {
        0 => windows.into_bytes(),
        _ => windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    };
    // UTF-16 can have the byte of `!` inside another character.
    if saved.contains(&b'!') == input.contains(&b'!') {
        assert_eq!(load(&saved), outcome);
    }
}

/// The sample, and a line for each key that the manual names.
fn seeds() -> Vec<Vec<u8>> {
    let quoted = include_str!("../../../docs/configuration.md").split('`').skip(1).step_by(2);
    let is_key = |text: &&str| text.bytes().all(|byte| byte.is_ascii_lowercase() || b"._*".contains(&byte));
    let values = ["1", "true", "2MiB", "'::1' # note", "$(PORT)"];
    let lines = quoted
        .filter(is_key)
        .flat_map(|key| values.map(|value| format!("{} = {value}", key.replace('*', "1"))));
    let accepted = lines.map(String::into_bytes).filter(|line| load(line).is_ok());
    let others = [include_str!("../../samples/rabbitmq.conf"), "default_user = $(SELF)!", "hartbeat = 1"];
    accepted.chain(others.map(Vec::from)).collect()
}
