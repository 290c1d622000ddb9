//! The throughput of each queue feature, relative to a plain queue on the same store.

use std::time::Duration;

use anyhow::Result;
use siding::{Siding, Timing};

use super::MIN_RATIO_TO_PLAIN;
use crate::{
    load::{feature::QueueFeature, library::LibraryLoad},
    runner::{Case, Runner},
    store::StoreKind,
};

const FEATURE_TARGET_RATIOS: [(QueueFeature, f64); 7] = [
    (QueueFeature::FairGroups, 0.5),
    (QueueFeature::OrderedGroups, 0.5),
    (QueueFeature::GroupInFlightLimit, MIN_RATIO_TO_PLAIN),
    (QueueFeature::UniqueKeys, MIN_RATIO_TO_PLAIN),
    (QueueFeature::InFlightLimit, MIN_RATIO_TO_PLAIN),
    (QueueFeature::RateLimit, MIN_RATIO_TO_PLAIN),
    (QueueFeature::TraceContext, MIN_RATIO_TO_PLAIN),
];
/// A ratio of 1, minus the variation between two runs of the same load.
const NO_REGRESSION_RATIO: f64 = 0.9;

pub async fn run_cases(runner: &Runner) {
    for store_kind in StoreKind::ALL {
        let measure_alone = || LibraryLoad::ALTERNATING.measure_on_store(runner, store_kind);
        let measure_with_other_queues =
            || store_kind.run_on_new_store(runner, async |siding| measure_with_feature_queues(runner, siding).await);
        runner
            .define_rate_case(format!("Library, {store_kind}, plain, while other queues use every feature"))
            .target_ratio(NO_REGRESSION_RATIO)
            .run_interleaved(format!("{store_kind}, plain"), measure_alone, measure_with_other_queues)
            .await;
        for (feature, target_ratio) in FEATURE_TARGET_RATIOS {
            run_feature_case(runner, store_kind, feature, target_ratio).await;
        }
    }
}

pub async fn run_feature_case(runner: &Runner, store_kind: StoreKind, feature: QueueFeature, target_ratio: f64) {
    let load = LibraryLoad { feature, ..LibraryLoad::ALTERNATING };
    define_case_with_plain_baseline(runner, store_kind, feature.get_label())
        .target_ratio(target_ratio)
        .run_once(load.measure_on_store(runner, store_kind))
        .await;
}

pub fn define_case_with_plain_baseline<'a>(runner: &'a Runner, store_kind: StoreKind, label: &str) -> Case<'a> {
    runner
        .define_rate_case(format!("Library, {store_kind}, {label}"))
        .baseline(format!("{store_kind}, plain"), LibraryLoad::ALTERNATING.measure_on_store(runner, store_kind))
}

/// Returns the cycles per second of a plain queue, in a store that also has a backlog and a schedule for each feature.
async fn measure_with_feature_queues(runner: &Runner, siding: &Siding) -> Result<f64> {
    for (index, (feature, _)) in FEATURE_TARGET_RATIOS.into_iter().enumerate() {
        let queue = feature.configure_queue(siding.queue(&format!("feature-{index}"))).await?;
        queue.push_all((0..1000).map(|number| feature.decorate_message("waiting".into(), number))).await?;
        queue.schedule(queue.get_name(), Timing::every(Duration::from_secs(1)), "tick").await?;
    }
    LibraryLoad::ALTERNATING.measure_rate(siding, runner.get_load_duration()).await
}
