//! AMQP throughput compared with RabbitMQ, and the server's startup cost.

use anyhow::Result;

use crate::{
    load::{
        LoadSize,
        amqp::{AmqpLoad, Broker, Routing},
    },
    report::{Unit, format_count},
    runner::{LazyResult, Runner},
    server::Server,
    statistics::{compute_quantile, to_millis},
    store::StoreKind,
};

/// The highest rate of any of `brokers`.
struct RabbitBaseline {
    name: &'static str,
    brokers: &'static [Broker],
}

const FASTER_QUEUE_TYPE: RabbitBaseline = RabbitBaseline {
    name: "RabbitMQ, faster of classic and quorum",
    brokers: &[Broker::RabbitClassic, Broker::RabbitQuorum],
};
const QUORUM: RabbitBaseline = RabbitBaseline { name: "RabbitMQ quorum", brokers: &[Broker::RabbitQuorum] };
const CLASSIC: RabbitBaseline = RabbitBaseline { name: "RabbitMQ classic", brokers: &[Broker::RabbitClassic] };

#[derive(Clone, Copy)]
struct StartupCost {
    median_millis: f64,
    idle_megabytes: f64,
}

pub async fn run_cases(runner: &Runner) {
    let build_load = |body_bytes, client_count| AmqpLoad::new(LoadSize { body_bytes, client_count, queue_count: 1 });
    let build_multi_queue_load = |queue_count, client_count| {
        AmqpLoad::new(LoadSize { queue_count, ..LoadSize::from_client_count(client_count) })
    };
    let binding_count = runner.select_scale(10_000, 1000);
    let topic_label = format!("{} topic bindings", format_count(binding_count as u64));
    let transient_load = AmqpLoad { is_persistent: false, ..build_load(16, 1000) };
    let multi_publisher_load = AmqpLoad { publisher_count: 100, ..build_multi_queue_load(100, 100) };
    let fanout_load = AmqpLoad { routing: Routing::Fanout, ..build_multi_queue_load(10, 1000) };
    let topic_load = AmqpLoad { routing: Routing::Topic { binding_count }, ..build_multi_queue_load(10, 1000) };
    let cases = [
        ("100 B", StoreKind::Sqlite, AmqpLoad::DEFAULT, FASTER_QUEUE_TYPE, 5.0),
        ("4 KB", StoreKind::Sqlite, build_load(4 << 10, 1000), FASTER_QUEUE_TYPE, 2.0),
        ("256 KB, 16 unconfirmed", StoreKind::Sqlite, build_load(256 << 10, 16), QUORUM, 1.0),
        ("one unconfirmed", StoreKind::Sqlite, AmqpLoad::new(LoadSize::from_client_count(1)), QUORUM, 2.0),
        ("16 B, transient", StoreKind::Memory, transient_load, FASTER_QUEUE_TYPE, 20.0),
        ("100 queues and publishers", StoreKind::Sqlite, multi_publisher_load, CLASSIC, 3.0),
        ("fan-out to 10", StoreKind::Sqlite, fanout_load, CLASSIC, 3.0),
        (&topic_label, StoreKind::Sqlite, topic_load, CLASSIC, 3.0),
    ];
    for (label, store_kind, load, baseline, target_ratio) in cases {
        runner
            .define_rate_case(format!("AMQP, {store_kind}, {label}"))
            .target_ratio(target_ratio)
            .baseline(format!("{}, {label}", baseline.name), measure_highest_rate(runner, load, baseline.brokers))
            .run_once(load.measure_rate(runner, Broker::Siding(store_kind)))
            .await;
    }

    let startup_cost = LazyResult::new(measure_startup_cost(runner));
    runner
        .define_case("Server, start to ready", Unit::Millis)
        .target_value(50.0)
        .run_once(startup_cost.select_field(|cost| cost.median_millis))
        .await;
    runner
        .define_case("Server, idle memory", Unit::Megabytes)
        .target_value(15.0)
        .run_once(startup_cost.select_field(|cost| cost.idle_megabytes))
        .await;
}

async fn measure_highest_rate(runner: &Runner, load: AmqpLoad, brokers: &[Broker]) -> Result<f64> {
    let mut highest_rate = 0.0;
    for broker in brokers {
        highest_rate = load.measure_rate(runner, *broker).await?.max(highest_rate);
    }
    Ok(highest_rate)
}

/// Each server starts on a new SQLite file.
async fn measure_startup_cost(runner: &Runner) -> Result<StartupCost> {
    let mut startup_millis = Vec::new();
    for _ in 0..5 {
        let server = Server::start_with_new_store(runner, StoreKind::Sqlite).await?;
        startup_millis.push(to_millis(server.process.startup_duration));
    }
    let server = Server::start_with_new_store(runner, StoreKind::Sqlite).await?;
    tokio::time::sleep(runner.get_load_duration()).await;
    let idle_megabytes = server.process.read_resource_usage()?.get_memory_megabytes();
    Ok(StartupCost { median_millis: compute_quantile(&startup_millis, 0.5), idle_megabytes })
}
