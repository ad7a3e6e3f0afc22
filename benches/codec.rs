//! What the codec costs for each message: a publish and an ack coming in, a delivery going out.

use std::hint::black_box;

use divan::Bencher;
use leveret::amqp::{
    Ack, ContentHeader, Frame, Method, Properties, Publish, TableWriter, write_ack, write_content,
    write_deliver,
};

const FRAME_MAX: u32 = 131_072;

fn main() {
    divan::main();
}

/// None at all, or those of an application with this many headers.
fn properties(headers: usize) -> Vec<u8> {
    let (mut entries, mut out) = (Vec::new(), Vec::new());
    let mut writer = TableWriter::new(&mut entries);
    (0..headers).for_each(|index| _ = writer.insert(format!("header-{index}"), "a usual value".into()));
    let usual = Properties {
        content_type: Some(b"application/json"),
        headers: Some(writer.finish()),
        delivery_mode: Some(2),
        message_id: Some(b"7b1e6c0a-52d4-4f0e-9a39-c3f1d8a2e645"),
        timestamp: Some(1_700_000_000),
        ..Properties::default()
    };
    if headers == 0 { Properties::default() } else { usual }.encode(&mut out);
    out
}

fn publish(headers: usize) -> Vec<u8> {
    let mut out = Vec::new();
    Publish { exchange: b"shop", routing_key: b"orders.eu.created", ..Publish::default() }
        .encode(1, &mut out);
    write_content(&mut out, 1, &properties(headers), &[0; 256], FRAME_MAX);
    out
}

#[inline]
fn next_payload<'a>(input: &mut &'a [u8]) -> &'a [u8] {
    let frame = Frame::parse(input, FRAME_MAX).expect("it is sound").expect("it is whole");
    *input = &input[frame.size()..];
    frame.payload
}

#[divan::bench(args = [0, 2, 20])]
fn read_message_with_headers(bencher: Bencher, headers: usize) {
    let bytes = publish(headers);
    bencher.bench_local(|| {
        let input = &mut black_box(&bytes[..]);
        black_box(&Publish::decode(next_payload(input)));
        let header = ContentHeader::decode(next_payload(input)).expect("it is sound");
        black_box(&Properties::decode(header.properties));
        next_payload(input)
    });
}

#[divan::bench]
fn read_publish_as_any_method(bencher: Bencher) {
    let bytes = publish(0);
    bencher.bench_local(|| Method::decode(next_payload(&mut black_box(&bytes))));
}

#[divan::bench]
fn read_ack(bencher: Bencher) {
    let mut bytes = Vec::new();
    write_ack(&mut bytes, 1, 77, false);
    bencher.bench_local(|| Ack::decode(next_payload(&mut black_box(&bytes))));
}

#[divan::bench(args = [16, 256, 1024, 65_536])]
fn write_delivery_of_size(bencher: Bencher, size: usize) {
    let (properties, body, mut out) = (properties(0), vec![0; size], Vec::new());
    bencher.bench_local(|| {
        let [tag, exchange, key] = black_box([&b"consumer-1"[..], b"shop", b"orders.eu.created"]);
        out.clear();
        write_deliver(&mut out, 1, tag, black_box(77), false, exchange, key);
        write_content(black_box(&mut out), 1, &properties, &body, FRAME_MAX);
    });
}
