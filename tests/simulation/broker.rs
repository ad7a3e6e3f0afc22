//! A broker with the queues and the client that most tests of time and failure need.

use std::ops::RangeBounds;

use leveret::amqp::{Properties, Value};
use leveret::store::{Disk, Options};

use crate::client::{Arguments, Client, Delivery, table};
use crate::world::World;

pub const TO_DEAD: [(&str, Value); 2] =
    [("x-dead-letter-exchange", Value::String(b"")), ("x-dead-letter-routing-key", Value::String(b"dead"))];
pub const NOTHING: [&str; 0] = [];

/// Two shards, with the queue "work" on one and "dead", which takes its dead letters, on the other.
pub struct Broker {
    pub world: World,
    pub client: Client,
}

pub fn persistent<'a>() -> Properties<'a> {
    Properties { delivery_mode: Some(2), ..Properties::default() }
}

pub fn text(delivery: &Delivery) -> String {
    String::from_utf8_lossy(&delivery.body).trim_end().to_owned()
}

impl Broker {
    pub fn new(work: Arguments) -> Self {
        Self::with_dead(work, &[])
    }

    pub fn with_dead(work: Arguments, dead: Arguments) -> Self {
        let mut world = World::new(0, 2, Options::small());
        let mut client = Client::confirming(&mut world);
        client.declare(&mut world, "work", &[work, &TO_DEAD].concat());
        client.declare(&mut world, "dead", dead);
        client.declare_exchange(
            &mut world,
            "delayed",
            "x-delayed-message",
            &[("x-delayed-type", "direct".into())],
        );
        client.bind(&mut world, "work", "delayed", "work");
        Self { world, client }
    }

    /// Whether it was accepted.
    pub fn publish(&mut self, exchange: &str, key: &str, properties: Properties, body: &str) -> bool {
        self.client.publish(exchange, key, properties, body.as_bytes());
        self.world.settle();
        let [(_, accepted)] = self.client.take_confirms()[..] else { panic!("{body} has no confirm") };
        accepted
    }

    pub fn put(&mut self, body: &str) -> bool {
        self.publish("", "work", persistent(), body)
    }

    pub fn put_expiring(&mut self, body: &str, expiration_ms: u64, priority: u8) {
        let expiration = expiration_ms.to_string();
        let properties =
            Properties { expiration: Some(expiration.as_bytes()), priority: Some(priority), ..persistent() };
        assert!(self.publish("", "work", properties, body));
    }

    pub fn put_with_id(&mut self, body: &str, id: &str) {
        assert!(self.publish(
            "",
            "work",
            Properties { message_id: Some(id.as_bytes()), ..persistent() },
            body
        ));
    }

    /// The message is transient, and its body is its id too.
    pub fn delay(&mut self, body: &str, delay_ms: u64) {
        let headers = table(&[("x-delay", Value::I64(delay_ms as i64))]);
        let (headers, message_id) = (Some(headers.as_table()), Some(body.as_bytes()));
        let properties = Properties { headers, message_id, ..Properties::default() };
        assert!(self.publish("delayed", "work", properties, body));
    }

    pub fn get(&mut self, queue: &str) -> Option<Delivery> {
        self.world.settle();
        self.client.get(&mut self.world, queue)
    }

    pub fn reject_next(&mut self, requeue: bool) -> Delivery {
        let delivery = self.get("work").expect("a message to reject");
        self.client.reject(delivery.tag, requeue);
        self.world.settle();
        delivery
    }

    pub fn drain(&mut self, queue: &str) -> Vec<String> {
        let deliveries =
            std::iter::from_fn(|| self.get(queue).inspect(|delivery| self.client.ack(delivery.tag)));
        deliveries.map(|delivery| text(&delivery)).collect()
    }

    /// Nothing comes for that long, and then in the next millisecond just this.
    #[track_caller]
    pub fn assert_arrives(&mut self, queue: &str, after_ms: u64, bodies: &[&str]) {
        self.world.pass(after_ms);
        assert_eq!(self.drain(queue), NOTHING, "it is early");
        self.world.pass(1);
        assert_eq!(self.drain(queue), bodies);
    }

    pub fn crash(&mut self, down_ms: u64) {
        self.world.kill(true);
        self.world.jump(down_ms);
        self.world.start(3).unwrap();
        self.client = Client::confirming(&mut self.world);
    }

    /// Changes the arguments of "work".
    pub fn set(&mut self, changes: Arguments) {
        self.world.set_arguments("work", &table(changes));
        self.world.settle();
    }

    /// Flips a byte of a stopped broker's, in each segment of these lanes.
    pub fn damage_segments(&mut self, lanes: impl RangeBounds<u32>) {
        let (disk, mut names) = (&self.world.disk, self.world.disk.list().unwrap());
        let lane_of = |name: &str| name.split('-').nth(1)?.parse::<u32>().ok();
        names.retain(|name| {
            name.ends_with(".segment") && lane_of(name).is_some_and(|lane| lanes.contains(&lane))
        });
        assert!(!names.is_empty());
        names.iter().for_each(|name| disk.damage(name, disk.length(name).unwrap() as usize / 4));
    }

    /// Flips a byte of a stopped broker's, wherever a journal has these.
    pub fn damage_journals(&mut self, bytes: &[u8]) {
        let (disk, mut count) = (&self.world.disk, 0);
        for name in disk.list().unwrap().iter().filter(|name| name.ends_with(".journal")) {
            let mut content = vec![0; disk.length(name).unwrap() as usize];
            disk.read(name, 0, &mut content).unwrap();
            for (offset, _) in content.windows(bytes.len()).enumerate().filter(|(_, found)| *found == bytes) {
                disk.damage(name, offset);
                count += 1;
            }
        }
        assert!(count > 0);
    }
}
