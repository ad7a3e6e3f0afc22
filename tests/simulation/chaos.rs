//! Clients that wait for nothing: any method at any time, damaged bytes, sudden departures.
//!
//! The broker must not panic or spin, and once they are gone it must hold nothing of theirs.

use fastrand::Rng;
use leveret::amqp::{Frame, FrameKind, Method, Properties, Value, write_content};
use leveret::store::Options;

use crate::client::{Client, table};
use crate::crashes::seeds;
use crate::world::World;

const CHANNELS: u16 = 3;
const QUEUES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
const EXCHANGES: [&str; 4] = ["", "", "amq.fanout", "later"];

struct Careless {
    client: Client,
    /// Delivery tags that it may settle, each with its channel.
    tags: Vec<(u16, u64)>,
}

impl Careless {
    fn connect(world: &mut World) -> Self {
        let careless = Self { client: Client::connect(world), tags: Vec::new() };
        (2..=CHANNELS).for_each(|channel| careless.send(channel, Method::ChannelOpen));
        careless
    }

    fn send(&self, channel: u16, method: Method) {
        method.encode(channel, &mut self.client.pipe.borrow_mut().to_broker);
    }

    /// Reopens the channels that the broker closes. False once the connection is lost.
    fn read(&mut self) -> bool {
        let bytes = std::mem::take(&mut self.client.pipe.borrow_mut().to_client);
        let mut rest = &bytes[..];
        while let Some(frame) = Frame::parse(rest, u32::MAX).expect("the broker's frames are sound") {
            rest = &rest[frame.size()..];
            match Method::decode(frame.payload).ok().filter(|_| frame.kind == FrameKind::Method) {
                Some(Method::BasicDeliver { delivery_tag, .. } | Method::BasicGetOk { delivery_tag, .. }) => {
                    self.tags.push((frame.channel, delivery_tag));
                }
                Some(Method::ChannelClose { .. }) => {
                    self.tags.retain(|&(channel, _)| channel != frame.channel);
                    self.send(frame.channel, Method::ChannelCloseOk);
                    self.send(frame.channel, Method::ChannelOpen);
                }
                Some(Method::ConnectionClose { .. } | Method::ConnectionCloseOk) => return false,
                _ => {}
            }
        }
        true
    }

    fn publish(&self, channel: u16, random: &mut Rng) {
        let (exchange, routing_key) = (pick(random, EXCHANGES), pick(random, QUEUES));
        self.send(
            channel,
            Method::BasicPublish { exchange, routing_key, mandatory: random.bool(), immediate: false },
        );
        let headers = table(&[("x-delay", Value::I32(random.i32(0..30)))]);
        let (mut encoded, expiration) =
            (Vec::new(), pick(random, [None, None, Some(&b"0"[..]), Some(b"15")]));
        let (delivery_mode, priority) = (Some(random.u8(1..3)), Some(random.u8(..8)));
        let message_id = Some(pick(random, QUEUES).as_bytes());
        let headers = Some(headers.as_table());
        Properties { delivery_mode, priority, expiration, message_id, headers, ..Properties::default() }
            .encode(&mut encoded);
        let body = vec![0; pick(random, [0, 10, 10, 300, 9000])];
        write_content(&mut self.client.pipe.borrow_mut().to_broker, channel, &encoded, &body, 4096);
    }

    fn settle(&mut self, random: &mut Rng) {
        let Some(index) = random.choice(0..self.tags.len()) else { return };
        let (channel, delivery_tag) = self.tags.swap_remove(index);
        let (multiple, requeue) = (random.u8(..4) == 0, random.bool());
        self.tags.retain(|&(other, tag)| !multiple || other != channel || tag > delivery_tag);
        let settlements = [
            Method::BasicAck { delivery_tag, multiple },
            Method::BasicNack { delivery_tag, multiple, requeue },
        ];
        self.send(channel, pick(random, settlements));
    }

    fn act(&mut self, random: &mut Rng, kinds: &[Vec<(&str, Value)>]) {
        let (channel, index, no_wait) =
            (random.u16(1..=CHANNELS), random.usize(..QUEUES.len()), random.bool());
        let (queue, declared) = (QUEUES[index], table(&kinds[index]));
        let (tag, none) = (random.u16(..40).to_string(), Default::default());
        let (rarely, sometimes) = (random.u8(..20) == 0, random.u8(..4) == 0);
        let method = match random.u16(..200) {
            0..70 => return self.publish(channel, random),
            70..110 => return self.settle(random),
            110..135 => Method::QueueDeclare {
                queue,
                passive: false,
                durable: true,
                exclusive: index == 4,
                auto_delete: index == 5,
                no_wait,
                arguments: declared.as_table(),
            },
            135..150 => Method::BasicConsume {
                queue,
                consumer_tag: &tag,
                no_local: false,
                no_ack: sometimes,
                exclusive: rarely,
                no_wait,
                arguments: none,
            },
            150..160 => Method::BasicCancel { consumer_tag: &tag, no_wait },
            160..168 => Method::BasicGet { queue, no_ack: sometimes },
            168..176 => {
                Method::BasicQos { prefetch_size: 0, prefetch_count: random.u16(..5), global: sometimes }
            }
            176..183 => Method::QueueBind {
                queue,
                exchange: pick(random, ["amq.fanout", "later"]),
                routing_key: queue,
                no_wait,
                arguments: none,
            },
            183..185 => Method::QueuePurge { queue, no_wait },
            185..187 => Method::QueueDelete { queue, if_unused: sometimes, if_empty: rarely, no_wait },
            187..194 => pick(
                random,
                [Method::TxSelect, Method::TxCommit, Method::TxRollback, Method::ConfirmSelect { no_wait }],
            ),
            194 => Method::BasicRecover { requeue: true },
            195..198 => {
                self.tags.retain(|&(other, _)| other != channel);
                self.send(
                    channel,
                    Method::ChannelClose { reply_code: 200, reply_text: "", class_id: 0, method_id: 0 },
                );
                Method::ChannelOpen
            }
            198 => {
                return self.send(
                    0,
                    Method::ConnectionClose { reply_code: 200, reply_text: "", class_id: 0, method_id: 0 },
                );
            }
            _ => {
                let unread = &mut self.client.pipe.borrow_mut().to_broker;
                return random.choice(unread.iter_mut()).into_iter().for_each(|byte| *byte = random.u8(..));
            }
        };
        self.send(channel, method);
    }
}

fn pick<T, const N: usize>(random: &mut Rng, choices: [T; N]) -> T {
    random.choice(choices).expect("there are some")
}

/// Each queue keeps its arguments for the whole run, so that most declares succeed.
fn queue_arguments(random: &mut Rng) -> Vec<(&'static str, Value<'static>)> {
    let mut arguments = vec![
        ("x-dead-letter-exchange", "".into()),
        ("x-dead-letter-routing-key", pick(random, QUEUES).into()),
        ("x-dead-letter-strategy", pick(random, ["at-most-once", "at-least-once"]).into()),
    ];
    let optional = [
        ("x-max-length", Value::I32(random.i32(0..5))),
        ("x-overflow", pick(random, ["reject-publish", "reject-publish-dlx"]).into()),
        ("x-message-ttl", Value::I32(random.i32(0..40))),
        ("x-expires", Value::I32(60)),
        ("x-single-active-consumer", Value::Bool(true)),
        ("x-delivery-limit", Value::I32(2)),
        ("x-delayed-retry-min", Value::I32(5)),
        ("x-message-deduplication", Value::Bool(true)),
        pick(random, [("x-max-priority", Value::I32(5)), ("x-queue-type", "quorum".into())]),
    ];
    arguments.extend(optional.into_iter().filter(|_| random.u8(..4) == 0));
    if random.u8(..12) == 0 { vec![("x-queue-type", "stream".into())] } else { arguments }
}

fn run(seed: u64) -> u64 {
    let random = &mut Rng::with_seed(seed);
    let world = &mut World::new(seed, random.u16(1..4), Options::small());
    let kinds: Vec<_> = QUEUES.iter().map(|_| queue_arguments(random)).collect();
    let delayed = [("x-delayed-type", "direct".into())];
    Client::connect(world).declare_exchange(world, "later", "x-delayed-message", &delayed);
    let mut clients: Vec<_> = (0..3).map(|_| Careless::connect(world)).collect();
    for _ in 0..1500 {
        let careless = &mut clients[random.usize(..3)];
        if !careless.read() || random.u8(..100) == 0 {
            *careless = Careless::connect(world);
        }
        (0..random.u8(1..6)).for_each(|_| careless.act(random, &kinds));
        (0..random.u8(..12)).for_each(|_| _ = world.step());
        match random.u8(..100) {
            0..20 => world.jump(random.u64(..6)),
            20 => world.raise_alarm(Some("low on memory")),
            21..30 => world.raise_alarm(None),
            _ => {}
        }
    }
    drop(clients);
    world.raise_alarm(None);
    world.pass(500);
    assert_eq!(world.engines().flat_map(|engine| engine.connections()).count(), 0, "seed {seed}");
    for queue in world.engines().flat_map(|engine| engine.queues()) {
        let depth = queue.depth();
        assert_eq!((depth.consumers, depth.unacknowledged), (0, Default::default()), "seed {seed}");
        assert_eq!(queue.definition().owner, None, "seed {seed}");
    }
    world.engines().flat_map(|engine| engine.queues()).map(|queue| queue.counters().delivered).sum()
}

#[test]
fn careless_clients_leave_nothing_behind() {
    let delivered: u64 = seeds().inspect(|seed| println!("seed {seed}")).map(run).sum();
    assert!(delivered > 0);
}
