//! Tests of the AMQP adapter with lapin. Tests with other clients are in `tests/clients`.

use futures_util::StreamExt;
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties, options::*, types::*};
use siding::{Header, Message};

use crate::{server::*, support::*};

async fn open_channel(url: &str) -> (Connection, Channel) {
    let connection = Connection::connect(url, ConnectionProperties::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
    (connection, channel)
}

/// Publishes a persistent message to `orders`, and returns whether the server acknowledged it.
async fn publish_message(channel: &Channel, body: &[u8], properties: BasicProperties) -> bool {
    let sent = channel.basic_publish(
        "".into(),
        "orders".into(),
        BasicPublishOptions::default(),
        body,
        properties.with_delivery_mode(2),
    );
    sent.await.unwrap().await.unwrap().is_ack()
}

async fn start_consumer(channel: &Channel) -> lapin::Consumer {
    channel
        .basic_consume("orders".into(), "".into(), BasicConsumeOptions::default(), FieldTable::default())
        .await
        .unwrap()
}

on_every_server! {
    async fn messages_round_trip_between_amqp_and_native_api(store) {
        let server = Server::start(store).await;
        server.run_cli("queues create shop orders --max-messages 1");
        let (_connection, channel) = open_channel(&server.get_app_variables("shop")["AMQP_URL"]).await;
        let orders = server.open_queue("shop", "orders").await;
        let mut headers = FieldTable::default();
        headers.insert("small".into(), AMQPValue::ShortShortInt(-3));
        let properties = BasicProperties::default().with_headers(headers).with_content_type("text/plain".into());
        assert!(publish_message(&channel, b"from amqp", properties).await);
        assert!(!publish_message(&channel, b"one too many", BasicProperties::default()).await);
        let reserved = reserve_one(&orders).await;
        assert_eq!(reserved.get_header("small"), Some(&Header::Int(-3)));
        assert_eq!(reserved.get_header("content-type"), Some(&"text/plain".into()));
        reserved.delete().await.unwrap();

        orders
            .push(Message::new(vec![7; 300_000]).header("correlation-id", "17").header("rush", true).priority(4))
            .await
            .unwrap();
        let delivery = await_with_timeout(start_consumer(&channel).await.next()).await.unwrap().unwrap();
        let properties = &delivery.properties;
        assert_eq!(delivery.data.len(), 300_000);
        assert_eq!(*properties.priority(), Some(4));
        assert_eq!(properties.correlation_id().as_ref().unwrap().as_str(), "17");
        assert_eq!(properties.headers().as_ref().unwrap().inner().get("rush"), Some(&AMQPValue::Boolean(true)));
        delivery.ack(BasicAckOptions::default()).await.unwrap();
        await_with_timeout(orders.drain()).await.unwrap();
    }
}

#[tokio::test]
async fn connection_close_and_server_stop_count_no_failure() {
    let mut server = Server::start(Store::Sqlite).await;
    server.run_cli("queues create shop orders");
    push_each(&server.open_queue("shop", "orders").await, &["a", "b", "c"]).await;
    for signal in [None, Some("TERM"), Some("KILL")] {
        let (connection, channel) = open_channel(&server.get_app_variables("shop")["AMQP_URL"]).await;
        let mut consumer = start_consumer(&channel).await;
        assert_eq!(await_with_timeout(consumer.by_ref().take(3).count()).await, 3);
        match signal {
            None => connection.close(200, "bye".into()).await.unwrap(),
            Some(signal) => {
                server.stop_process(signal);
                server.start_process(&[]).await;
            }
        }
        let orders = server.open_queue("shop", "orders").await;
        wait_until(async || get_counts(&orders).await == [3, 0, 0, 0]).await;
        assert!(
            orders.browse().await.unwrap().messages.iter().map(|message| message.delivery_state.failures).eq([0, 0, 0]),
            "{signal:?}"
        );
    }
}
