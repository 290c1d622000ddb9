//! The `/v1` API, the command line, and a server with many queues.

use std::{rc::Rc, time::Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::library::SQLITE_CASE_NAME;
use crate::{
    load::{
        DEFAULT_BODY_BYTES, LoadSize, generate_text,
        http_protocol::HttpProtocol,
        library::{LibraryLoad, QUEUE_NAME, check_message_count, reject_all_messages},
        requests::HttpLoad,
    },
    process::{measure_peak_megabytes, run_command},
    report::{Unit, format_count},
    runner::{LazyResult, Runner},
    server::{ConsolePage, Server},
    statistics::{compute_rate, measure_median_millis},
    store::StoreKind,
};

const QUEUE_COUNT: usize = 10_000;
/// The commands that [`measure_bulk_commands`] runs, in order.
const BULK_COMMANDS: [&str; 4] = ["push --file", "export", "import", "dead replay"];

#[derive(Clone, Default)]
struct BulkCommandResults {
    /// Messages per second for each of [`BULK_COMMANDS`].
    rates: Vec<f64>,
    peak_megabytes: f64,
}

pub async fn run_cases(runner: &Runner) {
    let batch_load = HttpLoad { size: LoadSize::from_client_count(16), ..HttpLoad::new(HttpProtocol::Native, 100) };
    let measure_library = || LibraryLoad::DEFAULT.measure_on_store(runner, StoreKind::Sqlite);
    let measure_api = || batch_load.clone().measure_on_store(runner, StoreKind::Sqlite);
    runner
        .define_rate_case("/v1, SQLite, batches of 100")
        .target_ratio(0.5)
        .run_interleaved(SQLITE_CASE_NAME, measure_library, measure_api)
        .await;
    run_command_line_cases(runner).await;
    run_many_queues_cases(runner).await;
}

async fn run_command_line_cases(runner: &Runner) {
    let message_count = runner.select_scale(1_000_000, 200_000);
    let bulk_results = LazyResult::new(measure_bulk_commands(runner, message_count));
    for (index, command) in BULK_COMMANDS.into_iter().enumerate() {
        runner
            .define_rate_case(format!("siding {command}, {} messages", format_count(message_count)))
            .target_value(100e3)
            .run_once(bulk_results.select_field(|results| results.rates[index]))
            .await;
    }
    // The commands stream their input, so their memory usage should be nearly independent of its size.
    let small_input_megabytes = async { Ok(measure_bulk_commands(runner, message_count / 10).await?.peak_megabytes) };
    runner
        .define_case("siding push, export and import: peak memory", Unit::Megabytes)
        .target_ratio(2.0)
        .baseline("a tenth as many messages", small_input_megabytes)
        .run_once(bulk_results.select_field(|results| results.peak_megabytes))
        .await;
    runner
        .define_case("siding queues create", Unit::Millis)
        .target_value(50.0)
        .run_once(measure_queue_creation_millis(runner))
        .await;
    runner
        .define_case("siding caches create", Unit::Millis)
        .target_value(1000.0)
        .run_once(measure_cache_creation_millis(runner))
        .await;
}

async fn run_many_queues_cases(runner: &Runner) {
    let server = LazyResult::new(start_server_with_many_queues(runner));
    let define_case = |label, unit| runner.define_case(format!("10,000 queues: {label}"), unit);
    define_case("listing", Unit::Millis)
        .target_value(200.0)
        .run_once(async { measure_listing_millis(&*server.get_value().await?).await })
        .await;
    let idle_duration = runner.get_load_duration() * 3;
    define_case("idle server", Unit::PercentOfCore)
        .target_value(1.0)
        .run_once(async { server.get_value().await?.process.measure_idle_cpu_percent(idle_duration).await })
        .await;
    for page in ConsolePage::ALL {
        define_case(page.get_label(), Unit::Millis)
            .target_value(100.0)
            .run_once(async { server.get_value().await?.measure_console_page_millis(page, QUEUE_NAME).await })
            .await;
    }
}

/// Pushes a file to one server and exports it, then imports it to a second server and replays it as dead letters.
async fn measure_bulk_commands(runner: &Runner, message_count: u64) -> Result<BulkCommandResults> {
    let source = Server::start_with_new_store(runner, StoreKind::Sqlite).await?;
    let destination = Server::start_with_new_store(runner, StoreKind::Sqlite).await?;
    let input_path = source.store.directory.path().join("lines.txt").display().to_string();
    let export_path = source.store.directory.path().join("export.jsonl").display().to_string();
    let line = generate_text(DEFAULT_BODY_BYTES) + "\n";
    std::fs::write(&input_path, line.repeat(message_count as usize))?;
    source.connect_library().await?.queue(QUEUE_NAME).await?;

    let mut results = BulkCommandResults::default();
    let mut measure_command = async |server: &Server, arguments: &[&str]| {
        let started_at = Instant::now();
        let peak_megabytes = measure_peak_megabytes(&mut server.build_cli_command(arguments)).await?;
        results.rates.push(compute_rate(message_count, started_at));
        results.peak_megabytes = results.peak_megabytes.max(peak_megabytes);
        let queue = server.connect_library().await?.queue(QUEUE_NAME).await?;
        check_message_count(&queue, message_count).await
    };
    measure_command(&source, &["push", "default", QUEUE_NAME, "--file", &input_path]).await?;
    measure_command(&source, &["export", "--output", &export_path]).await?;
    measure_command(&destination, &["import", &export_path]).await?;
    let imported_queue = destination.connect_library().await?.queue(QUEUE_NAME).await?;
    reject_all_messages(&imported_queue).await?;
    measure_command(&destination, &["dead", "replay", "default", QUEUE_NAME, "--all"]).await?;
    Ok(results)
}

async fn measure_queue_creation_millis(runner: &Runner) -> Result<f64> {
    let server = Server::start_with_new_store(runner, StoreKind::Sqlite).await?;
    let mut queue_names = Vec::new();
    let median_millis = measure_median_millis(async |sample_index| {
        let queue_name = format!("orders{sample_index}");
        run_command(&mut server.build_cli_command(&["queues", "create", "shop", &queue_name])).await?;
        queue_names.push(queue_name);
        Ok(())
    })
    .await?;
    let app = server.connect_library().await?.get_app("shop");
    for queue_name in queue_names {
        app.find_queue(&queue_name).await?;
    }
    Ok(median_millis)
}

async fn measure_cache_creation_millis(runner: &Runner) -> Result<f64> {
    let server = Server::start_with_caches(runner).await?;
    measure_median_millis(async |sample_index| {
        let cache_name = format!("cache{sample_index}");
        run_command(&mut server.build_cli_command(&["caches", "create", "shop", &cache_name, "--memory", "64"]))
            .await?;
        Ok(())
    })
    .await
}

async fn start_server_with_many_queues(runner: &Runner) -> Result<Rc<Server>> {
    let server = Server::start_with_new_store(runner, StoreKind::Sqlite).await?;
    let siding = server.connect_library().await?;
    // Creating a queue also creates its dead-letter queue, which doubles the count.
    let create_queue = |index| siding.queue(&format!("work-{index}")).into_future();
    stream::iter(0..QUEUE_COUNT / 2).map(create_queue).buffer_unordered(32).try_collect::<Vec<_>>().await?;
    Ok(Rc::new(server))
}

async fn measure_listing_millis(server: &Server) -> Result<f64> {
    let client = server.create_admin_client()?;
    measure_median_millis(async |_| {
        let listed_count = client.list_queues(None).await?.len();
        ensure!(listed_count >= QUEUE_COUNT, "the listing has {listed_count} queues, expected at least {QUEUE_COUNT}");
        Ok(())
    })
    .await
}
