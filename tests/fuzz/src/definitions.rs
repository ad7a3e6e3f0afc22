//! Definitions: an import is all or nothing, and what it accepts survives an export and a restart.

use leveret::admin::{ImportOptions, export_definitions, import_definitions};
use leveret::topology::Planner;
use serde_json::{Value, json};

use crate::choices::{Choices, random_seeds};
use crate::{Target, topology};

/// A pattern may compile to 8 MiB, and takes several times that on the way.
pub const TARGET: Target = Target { name: "definitions", check, seeds, memory_bytes: 256 << 20 };

/// One of everything.
pub const DOCUMENT: &str = include_str!("definitions.json");

fn export(planner: &Planner) -> Value {
    serde_json::from_str(&export_definitions(planner.topology(), None)).unwrap()
}

/// An input with an odd first byte is the file itself. Any other is a series of edits to [`DOCUMENT`].
fn check(input: &[u8]) {
    let Some((&mode, rest)) = input.split_first() else { return };
    let text = if mode & 1 == 1 { rest.to_vec() } else { edited(&mut Choices::new(rest)).to_string().into() };
    let options =
        ImportOptions { skip_unsupported: mode & 2 == 0, dry_run: mode > 240, ..Default::default() };
    let mut planner = Planner::new(2);
    let empty = export(&planner);
    if import_definitions(&mut planner, &text, options.clone()).is_err() || options.dry_run {
        return assert!(planner.pending().is_empty() && export(&planner) == empty);
    }
    let mut exported = export(&planner);

    let mut copy = Planner::new(1);
    assert_eq!(
        import_definitions(&mut copy, exported.to_string().as_bytes(), Default::default()),
        Ok(vec![])
    );
    assert_eq!(export(&copy), exported);

    let mut restarted = export(&topology::restore(&topology::records(&planner)).expect("it was just stored"));
    if exported.to_string().contains(r#""durable":false"#) {
        for section in ["queues", "exchanges"] {
            exported[section].as_array_mut().unwrap().retain(|item| item["durable"] == true);
        }
        (exported["bindings"], restarted["bindings"]) = Default::default();
    }
    assert_eq!(restarted, exported);
}

fn edited(choices: &mut Choices) -> Value {
    let mut document: Value = serde_json::from_str(DOCUMENT).unwrap();
    for _ in 0..16 {
        if choices.is_over() {
            break;
        }
        let text = |choices: &mut Choices| String::from_utf8_lossy(choices.bytes(40)).into_owned();
        let new = match choices.below(8) {
            0 | 1 => somewhere(&mut document, choices).clone(),
            2 => json!(choices.number() as i64),
            3 => json!(f64::from_bits(choices.number().swap_bytes())),
            4 => {
                choices.pick(&[json!(null), json!(true), json!(false), json!([]), json!({}), json!(u64::MAX)])
            }
            5 => json!(text(choices).repeat(choices.pick(&[8, 256]))),
            _ => json!(text(choices)),
        };
        match (somewhere(&mut document, choices), choices.one_in(4)) {
            (Value::Array(items), false) => items.push(new),
            (Value::Object(fields), false) => _ = fields.insert(text(choices), new),
            (place, _) => *place = new,
        }
        // Copies of copies would grow without end.
        if document.to_string().len() > 32 << 10 {
            break;
        }
    }
    document
}

/// Mostly a leaf.
fn somewhere<'a>(value: &'a mut Value, choices: &mut Choices) -> &'a mut Value {
    let count = value.as_array().map(Vec::len).or(value.as_object().map(|fields| fields.len())).unwrap_or(0);
    if count == 0 || choices.one_in(8) {
        return value;
    }
    let index = choices.below(count);
    match value {
        Value::Object(fields) => somewhere(fields.values_mut().nth(index).unwrap(), choices),
        list => somewhere(&mut list[index], choices),
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let pattern = r#"{"vhosts":[{"name":"v"}],"queues":[{"vhost":"v","name":"aab"}],
        "policies":[{"vhost":"v","name":"p","pattern":"^(?!x)(a+)\\1[b-c]{1,3}$","definition":{"expires":1}}]}"#;
    let files = [DOCUMENT, pattern, include_str!("../../samples/definitions-rabbitmq-4.2.json")];
    files.map(|file| [b"\x01", file.as_bytes()].concat()).into_iter().chain(random_seeds(40, 12)).collect()
}
