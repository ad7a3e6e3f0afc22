//! A client cannot tell where a queue lives: its commands take effect in the order sent.

use leveret::amqp::{Method, Table};

use crate::SHARD_COUNTS;
use crate::support::Broker;
use crate::support::wire::{Wire, declaration};

/// Runs it on enough queues that each shard has some.
fn on_every_shard(check: impl Fn(&Broker, &mut Wire, &str)) {
    for broker in SHARD_COUNTS.map(Broker::start) {
        for queue in (0..9).map(|number| format!("queue-{number}")) {
            let mut client = broker.wire();
            client.declare(&queue);
            check(&broker, &mut client, &queue);
        }
    }
}

fn publish_numbers(client: &mut Wire, queue: &str, count: u32) {
    for number in 0..count {
        client.publish("", queue, &number.to_be_bytes());
    }
}

#[test]
fn a_count_a_get_and_a_purge_see_the_channels_earlier_publishes() {
    on_every_shard(|_, client, queue| {
        assert_eq!(client.publish("", queue, b"one").get(queue).unwrap(), b"one");
        publish_numbers(client, queue, 3000);
        assert_eq!(client.count(queue), 3000);
        client
            .publish("", queue, b"old")
            .send(Method::QueuePurge { queue, no_wait: false })
            .publish("", queue, b"new");
        assert_eq!(client.next(), Method::QueuePurgeOk { message_count: 3001 });
        assert_eq!((client.get(queue).unwrap(), client.get(queue)), (b"new".to_vec(), None));
    });
}

#[test]
fn what_was_published_before_a_cancel_still_goes_to_that_consumer() {
    on_every_shard(|_, client, queue| {
        client.consume(queue, true);
        publish_numbers(client, queue, 50);
        client.send(Method::BasicCancel { consumer_tag: queue, no_wait: false }).publish("", queue, b"late");
        (0..50_u32).for_each(|number| assert_eq!(client.delivery(), number.to_be_bytes()));
        client.expect("basic.cancel-ok");
        assert_eq!(client.count(queue), 1);
    });
}

#[test]
fn by_close_ok_the_channels_messages_are_back_in_their_places() {
    on_every_shard(|broker, client, queue| {
        let mut witness = broker.wire();
        publish_numbers(client, queue, 50);
        client.consume(queue, false);
        (0..50).for_each(|_| drop(client.delivery()));
        client.send(Method::BasicAck { delivery_tag: 1, multiple: false });
        client.send(Method::ChannelClose { reply_code: 200, reply_text: "", class_id: 0, method_id: 0 });
        client.expect("channel.close-ok");
        assert_eq!(witness.count(queue), 49);
        assert_eq!(witness.get(queue).unwrap(), 1_u32.to_be_bytes());
    });
}

#[test]
fn a_change_of_topology_stands_between_the_publishes_around_it() {
    on_every_shard(|_, client, queue| {
        let (exchange, routing_key, arguments) = ("amq.direct", queue, Table::default());
        client.publish("", queue, b"dies with the first queue");
        client.send(Method::QueueDelete { queue, if_unused: false, if_empty: false, no_wait: true });
        client.send(declaration(queue, false, true)).publish(exchange, queue, b"before the binding");
        client.send(Method::QueueBind { queue, exchange, routing_key, no_wait: true, arguments });
        client.publish(exchange, queue, b"bound");
        client.send(Method::QueueUnbind { queue, exchange, routing_key, arguments });
        client.publish(exchange, queue, b"after the binding").expect("queue.unbind-ok");
        assert_eq!((client.get(queue).unwrap(), client.get(queue)), (b"bound".to_vec(), None));
    });
}

#[test]
fn what_is_published_just_before_the_socket_closes_arrives() {
    on_every_shard(|broker, client, queue| {
        let mut hasty = broker.wire();
        publish_numbers(&mut hasty, queue, 2000);
        hasty.flush().unwrap();
        drop(hasty);
        client.consume(queue, true);
        (0..2000_u32).for_each(|number| assert_eq!(client.delivery(), number.to_be_bytes()));
    });
}
