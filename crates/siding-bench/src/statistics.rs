//! Rates, quantiles and timing.

use std::time::{Duration, Instant};

use anyhow::Result;

const MEDIAN_SAMPLE_COUNT: usize = 9;

pub fn to_millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

/// Returns `count` per second since `started_at`.
pub fn compute_rate(count: u64, started_at: Instant) -> f64 {
    count as f64 / started_at.elapsed().as_secs_f64()
}

/// Returns the nearest-rank quantile of the non-empty `samples`. `fraction` is from 0 to 1.
pub fn compute_quantile(samples: &[f64], fraction: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() as f64 * fraction).ceil() as usize;
    sorted[rank.max(1) - 1]
}

/// Calls `operation` with each sample index, and returns the median duration in milliseconds.
pub async fn measure_median_millis(mut operation: impl AsyncFnMut(usize) -> Result<()>) -> Result<f64> {
    let mut samples = Vec::new();
    for sample_index in 0..MEDIAN_SAMPLE_COUNT {
        let started_at = Instant::now();
        operation(sample_index).await?;
        samples.push(to_millis(started_at.elapsed()));
    }
    Ok(compute_quantile(&samples, 0.5))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantile_uses_nearest_rank() {
        let samples: Vec<_> = (1..=200).rev().map(f64::from).collect();
        let quantiles = [0.0, 0.5, 0.99, 1.0].map(|fraction| compute_quantile(&samples, fraction));
        assert_eq!(quantiles, [1.0, 100.0, 198.0, 200.0]);
    }
}
