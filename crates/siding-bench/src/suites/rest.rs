//! Throughput of the simple REST API.

use std::rc::Rc;

use crate::{
    baselines::noop_server,
    load::{http_protocol::HttpProtocol, library::QUEUE_NAME, requests::HttpLoad},
    runner::{LazyResult, Runner},
    server::{ConsolePage, Server},
    store::StoreKind,
};

pub async fn run_cases(runner: &Runner) {
    let load = HttpLoad::new(HttpProtocol::Rest, 1);
    for (store_kind, target_ratio) in [(StoreKind::Memory, 0.85), (StoreKind::Sqlite, 0.6)] {
        let measure_noop = || noop_server::measure_rate(runner, HttpLoad::DEFAULT_SIZE);
        let measure_siding = || load.clone().measure_on_store(runner, store_kind);
        runner
            .define_rate_case(format!("Simple REST, {store_kind}, 64 connections"))
            .target_ratio(target_ratio)
            .run_interleaved(noop_server::BASELINE_NAME, measure_noop, measure_siding)
            .await;
    }

    let server = LazyResult::new(async { Server::start_with_new_store(runner, StoreKind::Sqlite).await.map(Rc::new) });
    let measure_without_console = async || {
        let server = server.get_value().await?;
        load.clone().measure_on_servers(std::slice::from_ref(&*server), runner.get_load_duration()).await
    };
    let refresh_console = async || {
        tokio::time::sleep(runner.get_load_duration() / 2).await;
        server.get_value().await?.fetch_console_page(ConsolePage::Overview, QUEUE_NAME).await
    };
    let measure_with_console = async || {
        let (rate, ()) = tokio::try_join!(measure_without_console(), refresh_console())?;
        Ok(rate)
    };
    runner
        .define_rate_case("Simple REST, SQLite, with the console open")
        .target_ratio(0.98)
        .run_interleaved("console closed", &measure_without_console, measure_with_console)
        .await;
}
