//! Model-based test: random operations on a store and on a reference model must have the same results.
//!
//! The queue rules are implemented twice, in Rust for the memory and SQLite stores and in SQL for Postgres. This test
//! checks both against one specification, [`reference`], under random combinations of settings.
//!
//! `SIDING_TEST_SEEDS=500` runs seeds 0 to 499, and `SIDING_TEST_SEED=17` runs only seed 17.

mod coverage;
mod fairness;
mod generator;
mod reference;
mod simulation;

use self::{coverage::Coverage, simulation::Simulation};
use crate::support::TestContext;

/// Enough seeds to exercise every rule on every store.
const DEFAULT_SEED_COUNT: u64 = 12;

fn read_integer_variable(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} must be a non-negative integer, got {value:?}")))
}

async fn check_store_against_model(context: TestContext) {
    let mut coverage = Coverage::default();
    if let Some(seed) = read_integer_variable("SIDING_TEST_SEED") {
        Simulation::new(context.kind, seed).await.run_steps(&mut coverage).await;
        return;
    }
    let seed_count = read_integer_variable("SIDING_TEST_SEEDS").unwrap_or(0).max(DEFAULT_SEED_COUNT);
    for seed in 0..seed_count {
        Simulation::new(context.kind, seed).await.run_steps(&mut coverage).await;
    }
    println!("{coverage:?}");
    let unexercised_rules = coverage.list_unexercised_rules();
    assert!(unexercised_rules.is_empty(), "{seed_count} seeds never exercised {unexercised_rules:?}");
}

mod store_matches_model {
    on_every_store!(super::check_store_against_model);
}
