//! The everyday uses, through a client that shares no code with the broker.

use futures_lite::StreamExt;
use lapin::options::*;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Consumer, ExchangeKind};

use crate::SHARD_COUNTS;
use crate::support::{Broker, PATIENCE};

async fn confirming(connection: &lapin::Connection) -> Channel {
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    channel
}

async fn declare(channel: &Channel, queue: &str) -> u32 {
    let options = QueueDeclareOptions { durable: true, ..Default::default() };
    channel.queue_declare(queue.into(), options, Default::default()).await.unwrap().message_count()
}

async fn publish(
    channel: &Channel,
    exchange: &str,
    key: &str,
    body: &[u8],
    with: BasicProperties,
) -> Confirmation {
    let options = BasicPublishOptions { mandatory: true, ..Default::default() };
    channel.basic_publish(exchange.into(), key.into(), options, body, with).await.unwrap().await.unwrap()
}

async fn consume(channel: &Channel, queue: &str) -> Consumer {
    channel.basic_consume(queue.into(), "".into(), Default::default(), Default::default()).await.unwrap()
}

async fn next(consumer: &mut Consumer) -> lapin::message::Delivery {
    tokio::time::timeout(PATIENCE, consumer.next()).await.unwrap().unwrap().unwrap()
}

#[tokio::test]
async fn bodies_of_every_size_arrive_whole_with_their_properties() {
    for broker in SHARD_COUNTS.map(Broker::start) {
        let (sender, receiver) = (broker.lapin().await, broker.lapin().await);
        let (sending, receiving) = (confirming(&sender).await, confirming(&receiver).await);
        declare(&sending, "parcels").await;
        let mut consumer = consume(&receiving, "parcels").await;
        let mut headers = FieldTable::default();
        headers.insert("attempt".into(), AMQPValue::ShortInt(-3));
        let properties = BasicProperties::default().with_headers(headers).with_delivery_mode(2);
        for size in [0, 1, 131_064, 131_065, 16 << 20] {
            let mut body = vec![0; size];
            fastrand::Rng::with_seed(1).fill(&mut body);
            assert_eq!(
                publish(&sending, "", "parcels", &body, properties.clone()).await,
                Confirmation::Ack(None)
            );
            let delivery = next(&mut consumer).await;
            assert!(delivery.data == body, "a body of {size} bytes changed");
            assert_eq!(delivery.properties, properties);
            delivery.ack(Default::default()).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_topic_reaches_the_queues_that_match_and_comes_back_if_there_is_none() {
    for broker in SHARD_COUNTS.map(Broker::start) {
        let connection = broker.lapin().await;
        let channel = confirming(&connection).await;
        channel
            .exchange_declare("events".into(), ExchangeKind::Topic, Default::default(), Default::default())
            .await
            .unwrap();
        let patterns = [("order.*", 2), ("order.#", 3), ("*.paid", 1), ("stock.low", 0)];
        for (pattern, _) in patterns {
            declare(&channel, pattern).await;
            let (queue, key) = (pattern.into(), pattern.into());
            channel
                .queue_bind(queue, "events".into(), key, Default::default(), Default::default())
                .await
                .unwrap();
        }
        for key in ["order.paid", "order.sent", "order.sent.late"] {
            assert_eq!(
                publish(&channel, "events", key, b"", Default::default()).await,
                Confirmation::Ack(None)
            );
        }
        let returned = publish(&channel, "events", "nowhere", b"", Default::default()).await.take_message();
        assert_eq!(returned.unwrap().reply_code, 312);
        for (pattern, count) in patterns {
            assert_eq!(declare(&channel, pattern).await, count, "{pattern}");
        }
    }
}

#[tokio::test]
async fn what_a_lost_worker_held_goes_to_the_next_in_order() {
    for broker in SHARD_COUNTS.map(Broker::start) {
        let connection = broker.lapin().await;
        let channel = confirming(&connection).await;
        declare(&channel, "jobs").await;
        for job in 0..20 {
            publish(&channel, "", "jobs", &[job], Default::default()).await;
        }
        let mut lost = broker.wire();
        lost.consume("jobs", false);
        (0..20).for_each(|job| assert_eq!(lost.delivery(), [job]));
        channel.basic_qos(3, Default::default()).await.unwrap();
        let mut consumer = consume(&channel, "jobs").await;
        drop(lost);
        for job in 0..20 {
            let delivery = next(&mut consumer).await;
            assert_eq!((&delivery.data[..], delivery.redelivered), (&[job][..], true));
            delivery.ack(Default::default()).await.unwrap();
        }
    }
}
