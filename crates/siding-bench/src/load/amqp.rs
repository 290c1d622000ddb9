//! AMQP load: publishers with confirms, and consumers that ack each message. It runs against Siding and RabbitMQ.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use bytes::Buf;
use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};
use url::Url;

use super::{
    LoadSize, TIMER_RESOLUTION,
    amqp_wire::{Field::*, *},
    fixed_rate::SendSchedule,
    run_single_threaded,
};
use crate::{
    runner::{Runner, require_option},
    server::Server,
    statistics::compute_rate,
    store::{StoreKind, generate_unique_name},
};

const PREFETCH_COUNT: u16 = 1000;
const MAX_CONSUMER_CONNECTIONS: usize = 100;
const DURABLE_FLAG: Field<'_> = Octet(0b10);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
/// A publisher flushes at this size, so that large bodies are written while they are still in the CPU cache.
const FLUSH_THRESHOLD_BYTES: usize = 128 << 10;

#[derive(Clone, Copy)]
pub enum Routing {
    /// By queue name, through the default exchange.
    Direct,
    /// A copy of each message to every queue.
    Fanout,
    /// Each message matches exactly one of the bindings.
    Topic { binding_count: usize },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Broker {
    Siding(StoreKind),
    RabbitClassic,
    RabbitQuorum,
}

#[derive(Clone, Copy)]
pub struct AmqpLoad {
    /// `client_count` is the maximum number of unconfirmed messages per publisher.
    pub size: LoadSize,
    pub publisher_count: usize,
    pub routing: Routing,
    pub is_persistent: bool,
    /// Messages per second. `None` publishes as fast as the broker confirms.
    pub offered_rate: Option<f64>,
}

pub struct LoadResult {
    pub deliveries_per_second: f64,
    /// The publish-to-delivery latency of each message. It is empty without an `offered_rate`.
    pub latencies_millis: Vec<f64>,
}

struct Topology {
    /// Empty for the default exchange.
    exchange: String,
    queues: Vec<String>,
    routing_keys: Vec<String>,
    deliveries_per_publish: u64,
}

impl AmqpLoad {
    pub const DEFAULT: Self = Self::new(LoadSize::from_client_count(1000));

    pub const fn new(size: LoadSize) -> Self {
        Self { size, publisher_count: 1, routing: Routing::Direct, is_persistent: true, offered_rate: None }
    }

    /// Returns deliveries per second.
    pub async fn measure_rate(self, runner: &Runner, broker: Broker) -> Result<f64> {
        Ok(self.run_load(runner, broker).await?.deliveries_per_second)
    }

    pub async fn run_load(self, runner: &Runner, broker: Broker) -> Result<LoadResult> {
        let duration = runner.get_load_duration();
        let server = match broker {
            Broker::Siding(store_kind) => Some(Server::start_with_new_store(runner, store_kind).await?),
            Broker::RabbitClassic | Broker::RabbitQuorum => None,
        };
        let url = match &server {
            Some(server) => server.get_amqp_url()?,
            None => require_option(&runner.options.rabbitmq, "--rabbitmq")?.clone(),
        };
        run_single_threaded(async move || self.run_on_new_topology(&url, broker, duration).await).await
    }

    /// Deletes the topology even if the load fails, because a RabbitMQ broker outlives the benchmark.
    async fn run_on_new_topology(self, url: &Url, broker: Broker, duration: Duration) -> Result<LoadResult> {
        let mut admin = Connection::connect_to(url).await?;
        let queue_type = if broker == Broker::RabbitQuorum { "quorum" } else { "classic" };
        let topology = self.declare_topology(&mut admin, queue_type).await?;
        let result = self.publish_and_consume(url, &topology, duration).await;
        let remaining_count = delete_topology(&mut admin, &topology).await?;
        admin.close_gracefully().await?;
        let result = result?;
        // A quorum queue can still count messages that were acked just before their consumer disconnected.
        ensure!(
            remaining_count == 0 || broker == Broker::RabbitQuorum,
            "{remaining_count} messages remain after all deliveries were acked, expected 0"
        );
        Ok(result)
    }

    async fn declare_topology(self, admin: &mut Connection, queue_type: &str) -> Result<Topology> {
        let exchange = generate_unique_name();
        let queues: Vec<_> = (0..self.size.queue_count).map(|index| format!("{exchange}-{index}")).collect();
        for queue in &queues {
            let fields = [RESERVED, ShortString(queue), DURABLE_FLAG, Table(&[("x-queue-type", queue_type)])];
            admin.call_method(QUEUE_DECLARE, &fields).await?;
        }
        let (exchange_type, binding_count, deliveries_per_publish) = match self.routing {
            Routing::Direct => {
                let routing_keys = queues.clone();
                return Ok(Topology { exchange: String::new(), queues, routing_keys, deliveries_per_publish: 1 });
            }
            Routing::Fanout => ("fanout", queues.len(), queues.len() as u64),
            Routing::Topic { binding_count } => ("topic", binding_count, 1),
        };
        let fields = [RESERVED, ShortString(&exchange), ShortString(exchange_type), DURABLE_FLAG, NO_ARGUMENTS];
        admin.call_method(EXCHANGE_DECLARE, &fields).await?;
        let mut routing_keys = Vec::new();
        for (index, queue) in queues.iter().cycle().take(binding_count).enumerate() {
            let pattern = format!("shop.{index}.{}", ["order.paid", "*.paid", "#"][index % 3]);
            let fields =
                [RESERVED, ShortString(queue), ShortString(&exchange), ShortString(&pattern), NO_FLAGS, NO_ARGUMENTS];
            admin.call_method(QUEUE_BIND, &fields).await?;
            routing_keys.push(format!("shop.{index}.order.paid"));
        }
        Ok(Topology { exchange, queues, routing_keys, deliveries_per_publish })
    }

    async fn publish_and_consume(self, url: &Url, topology: &Topology, duration: Duration) -> Result<LoadResult> {
        let mut consumers = Vec::new();
        for queues in topology.queues.chunks(topology.queues.len().div_ceil(MAX_CONSUMER_CONNECTIONS)) {
            consumers.push(connect_consumer(url, queues).await?);
        }
        let mut publishers = Vec::new();
        for _ in 0..self.publisher_count {
            let mut publisher = Connection::connect_to(url).await?;
            publisher.call_method(CONFIRM_SELECT, &[NO_FLAGS]).await?;
            publishers.push(publisher);
        }

        let state = LoadState::new(self, topology, duration);
        let publishing = async {
            let indexed_publishers = publishers.iter_mut().enumerate();
            try_join_all(indexed_publishers.map(|(index, publisher)| state.run_publisher(index, publisher))).await?;
            state.wait_for_deliveries().await;
            anyhow::Ok(())
        };
        let consuming = try_join_all(consumers.iter_mut().map(|consumer| state.run_consumer(consumer)));
        tokio::select! {
            result = publishing => result?,
            Err(error) = consuming => return Err(error),
        }
        let expected = state.expected_delivery_count.get();
        let actual = state.delivery_count.get();
        ensure!(expected > 0, "no messages were published in {duration:?}");
        ensure!(actual == expected, "received {actual} deliveries, expected {expected}");

        // The measurement includes the broker's processing of the last acks, which the close waits for.
        try_join_all(consumers.into_iter().map(Connection::close_gracefully)).await?;
        let deliveries_per_second = compute_rate(actual, state.started_at);
        try_join_all(publishers.into_iter().map(Connection::close_gracefully)).await?;
        Ok(LoadResult { deliveries_per_second, latencies_millis: state.latencies_millis.into_inner() })
    }
}

async fn connect_consumer(url: &Url, queues: &[String]) -> Result<Connection> {
    let mut consumer = Connection::connect_to(url).await?;
    consumer.call_method(BASIC_QOS, &[Long(0), Short(PREFETCH_COUNT), NO_FLAGS]).await?;
    for queue in queues {
        let fields = [RESERVED, ShortString(queue), ShortString(""), NO_FLAGS, NO_ARGUMENTS];
        consumer.call_method(BASIC_CONSUME, &fields).await?;
    }
    Ok(consumer)
}

/// Returns the number of messages that the queues still contained.
async fn delete_topology(admin: &mut Connection, topology: &Topology) -> Result<u32> {
    let mut message_count = 0;
    for queue in &topology.queues {
        let response = admin.call_method(QUEUE_DELETE, &[RESERVED, ShortString(queue), NO_FLAGS]).await?;
        message_count += response.as_slice().try_get_u32()?;
    }
    if !topology.exchange.is_empty() {
        admin.call_method(EXCHANGE_DELETE, &[RESERVED, ShortString(&topology.exchange), NO_FLAGS]).await?;
    }
    Ok(message_count)
}

/// The state that the publishers and consumers of one load share. They all run on one thread.
struct LoadState {
    load: AmqpLoad,
    /// An encoded `basic.publish` frame for each routing key.
    publish_frames: Vec<Vec<u8>>,
    content_frames: ContentFrames,
    deliveries_per_publish: u64,
    started_at: Instant,
    duration: Duration,
    schedule: Option<SendSchedule>,
    expected_delivery_count: Cell<u64>,
    delivery_count: Cell<u64>,
    latencies_millis: RefCell<Vec<f64>>,
}

impl LoadState {
    fn new(load: AmqpLoad, topology: &Topology, duration: Duration) -> Self {
        let encode_publish = |routing_key: &String| {
            let mut frame = Vec::new();
            let fields = [RESERVED, ShortString(&topology.exchange), ShortString(routing_key), NO_FLAGS];
            encode_method_frame(&mut frame, BASIC_PUBLISH, &fields);
            frame
        };
        let mut body = vec![0; load.size.body_bytes];
        fastrand::Rng::with_seed(0).fill(&mut body);
        Self {
            load,
            publish_frames: topology.routing_keys.iter().map(encode_publish).collect(),
            content_frames: ContentFrames::new(&body, load.is_persistent),
            deliveries_per_publish: topology.deliveries_per_publish,
            started_at: Instant::now(),
            duration,
            schedule: load.offered_rate.map(SendSchedule::new),
            expected_delivery_count: Cell::new(0),
            delivery_count: Cell::new(0),
            latencies_millis: RefCell::default(),
        }
    }

    fn get_backlog(&self) -> u64 {
        self.expected_delivery_count.get().saturating_sub(self.delivery_count.get())
    }

    /// Waits until the backlog is empty, or for [`DRAIN_TIMEOUT`].
    async fn wait_for_deliveries(&self) {
        let started_at = Instant::now();
        while self.get_backlog() > 0 && started_at.elapsed() < DRAIN_TIMEOUT {
            sleep(TIMER_RESOLUTION).await;
        }
    }

    /// Publishes until `duration` has elapsed and every publish is confirmed. The confirm window, the backlog limit
    /// and the schedule each limit how many messages may have been published.
    async fn run_publisher(&self, publisher_index: usize, connection: &mut Connection) -> Result<()> {
        let AmqpLoad { size, publisher_count, .. } = self.load;
        let mut routing_key_index = publisher_index;
        let mut published_count = 0;
        let mut confirms = ConfirmTracker::default();
        loop {
            let is_finished = self.started_at.elapsed() >= self.duration;
            if is_finished && confirms.count_confirmed() == published_count {
                return Ok(());
            }
            let window_end = confirms.count_confirmed() + size.client_count as u64;
            let publish_limit = match self.schedule {
                _ if is_finished || self.get_backlog() > size.get_max_backlog() => published_count,
                Some(schedule) => schedule.count_due_messages().min(window_end),
                None => window_end,
            };
            while published_count < publish_limit {
                published_count += 1;
                self.buffer_publish(&mut connection.write_buffer, routing_key_index, published_count);
                routing_key_index += publisher_count;
                if connection.write_buffer.len() > FLUSH_THRESHOLD_BYTES {
                    connection.flush_writes().await?;
                }
            }
            connection.flush_writes().await?;

            // With a full window, only a confirm allows another publish. Otherwise the other limits must be polled.
            if published_count == window_end {
                connection.fill_buffer().await?;
            } else if let Ok(result) = timeout(TIMER_RESOLUTION, connection.fill_buffer()).await {
                result?;
            }
            confirms.parse_confirms(connection)?;
        }
    }

    fn buffer_publish(&self, buffer: &mut Vec<u8>, routing_key_index: usize, message_number: u64) {
        buffer.extend_from_slice(&self.publish_frames[routing_key_index % self.publish_frames.len()]);
        let body_offset = buffer.len() + self.content_frames.body_offset;
        buffer.extend_from_slice(&self.content_frames.bytes);
        SendSchedule::write_message_number(&mut buffer[body_offset..], message_number);
        self.expected_delivery_count.update(|count| count + self.deliveries_per_publish);
    }

    /// Acks each delivery after its last body frame. It returns only on an error.
    async fn run_consumer(&self, connection: &mut Connection) -> Result<()> {
        let mut delivery_tag = 0;
        let mut received_body_bytes = 0;
        loop {
            connection.fill_buffer().await?;
            let mut acked_count = 0;
            while let Some(frame) = connection.parse_frame()? {
                match frame {
                    Frame::Method(BASIC_DELIVER, mut fields) => {
                        let _consumer_tag = read_short_string(&mut fields)?;
                        delivery_tag = fields.try_get_u64()?;
                        received_body_bytes = 0;
                    }
                    Frame::Body(chunk) => {
                        if received_body_bytes == 0
                            && let Some(schedule) = self.schedule
                        {
                            self.latencies_millis.borrow_mut().push(schedule.compute_latency_millis(chunk));
                        }
                        received_body_bytes += chunk.len();
                        if received_body_bytes == self.load.size.body_bytes {
                            connection.buffer_method(BASIC_ACK, &[LongLong(delivery_tag), NO_FLAGS]);
                            acked_count += 1;
                        }
                    }
                    _ => {}
                }
            }
            connection.flush_writes().await?;
            self.delivery_count.update(|count| count + acked_count);
        }
    }
}

/// The set of confirmed delivery tags. A broker can confirm publishes out of order.
#[derive(Default)]
struct ConfirmTracker {
    /// Every tag up to and including this one is confirmed.
    contiguous_end: u64,
    out_of_order_tags: BTreeSet<u64>,
}

impl ConfirmTracker {
    fn parse_confirms(&mut self, connection: &mut Connection) -> Result<()> {
        while let Some(frame) = connection.parse_frame()? {
            match frame {
                Frame::Method(BASIC_ACK, mut fields) => {
                    let delivery_tag = fields.try_get_u64()?;
                    let is_multiple = fields.try_get_u8()? == 1;
                    self.record_confirm(delivery_tag, is_multiple);
                }
                Frame::Method(method, _) => {
                    bail!("a publisher received method {}.{}, expected basic.ack", method >> 16, method as u16)
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn record_confirm(&mut self, delivery_tag: u64, is_multiple: bool) {
        if is_multiple || delivery_tag == self.contiguous_end + 1 {
            self.contiguous_end = self.contiguous_end.max(delivery_tag);
        } else {
            self.out_of_order_tags.insert(delivery_tag);
        }
        // Merges the tags that the contiguous range now covers or adjoins.
        while let Some(&lowest_tag) = self.out_of_order_tags.first()
            && lowest_tag <= self.contiguous_end + 1
        {
            self.contiguous_end = self.contiguous_end.max(lowest_tag);
            self.out_of_order_tags.remove(&lowest_tag);
        }
    }

    fn count_confirmed(&self) -> u64 {
        self.contiguous_end + self.out_of_order_tags.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn out_of_order_confirms_are_counted_once() {
        let mut confirms = ConfirmTracker::default();
        let counts = [(3, false), (1, false), (7, false), (5, true), (6, false)].map(|(delivery_tag, is_multiple)| {
            confirms.record_confirm(delivery_tag, is_multiple);
            confirms.count_confirmed()
        });
        assert_eq!(counts, [1, 2, 3, 6, 7]);
    }
}
